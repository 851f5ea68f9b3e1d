"""Passes an uploaded recording to a worker."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import FormData, UploadFile

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import run_request
from gateway.api.http.context import RequestContext
from gateway.api.http.form import SEND_A_FORM, saving_upload
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import Reply

# A gRPC message is copied several times on each side, so a larger file is passed by its path.
MAX_INLINE_BYTES = 4 * 1024**2


def uploaded_file(form: FormData) -> UploadFile:
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise YardError("invalid_request", "The request has no uploaded file", SEND_A_FORM, param="file")
    if not upload.size:
        raise YardError("invalid_request", "The uploaded file is empty", SEND_A_FORM, param="file")
    return upload


@asynccontextmanager
async def run_on_upload(
    context: RequestContext, model: Model, job: pb.Transcribe, upload: UploadFile
) -> AsyncIterator[Reply]:
    """`run_request`, with the recording added. It is sent inline to a cluster, which cannot see our files."""
    request = pb.Request(transcribe=job)
    with tempfile.NamedTemporaryFile(prefix="llamayard-upload-") as file:
        if (upload.size or 0) <= MAX_INLINE_BYTES or context.services.settings.ray_address:
            request.transcribe.audio = await upload.read()
        else:
            request.transcribe.audio_path = file.name
            with saving_upload():
                while block := await upload.read(MAX_INLINE_BYTES):
                    await asyncio.to_thread(file.write, block)
                file.flush()
        await upload.close()
        async with run_request(context, model, request) as reply:
            yield reply
