"""Image generation, and the folder of generated images."""

import asyncio
import base64
import hashlib
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model, run_request
from gateway.api.common.wire import json_response
from gateway.api.http.blank import NOT_BLANK
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import json_array
from gateway.api.http.routing import Router
from gateway.errors import YardError, save_failed
from gateway.files import write_atomically
from gateway.keys.caller import ANONYMOUS, Caller
from gateway.settings import Settings

router = Router()

MIN_SIDE, MAX_SIDE = 16, 2048
MAX_PROMPT_CHARACTERS = 4000
MAX_KEPT_IMAGES = 1000
MAX_KEPT_BYTES = 1024**3
# Only files named like this are served or deleted, whatever else shares the folder.
_NAME = re.compile(r"img-(?P<random>[0-9a-f]{32})(?P<owner>-[0-9a-f]{16})?\.png")


class ImageBody(Body):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), NOT_BLANK]
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    size: str = "512x512"
    n: int = Field(1, ge=1, le=10)
    # Zero selects the model's default number of steps, as in LocalAI.
    step: int = Field(0, ge=0, le=150)
    seed: int = Field(-1, ge=-1, lt=2**62)
    response_format: Literal["url", "b64_json"] = "url"
    output_format: Literal["png"] = "png"
    stream: Literal[False] = False
    file: Any = None
    files: Any = None
    ref_images: Any = None

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        if size in ("", "auto"):
            return "512x512"
        sides = re.fullmatch(r"\s*([0-9]{1,5})\s*[xX×]\s*([0-9]{1,5})\s*", size)
        if not sides or not all(MIN_SIDE <= int(side) <= MAX_SIDE for side in sides.groups()):
            raise ValueError(f"it must be WIDTHxHEIGHT, each from {MIN_SIDE} to {MAX_SIDE}")
        return "x".join(str(int(side)) for side in sides.groups())

    @field_validator("file", "files", "ref_images")
    @classmethod
    def _refuse_pictures(cls, pictures: object) -> None:
        if pictures:
            raise ValueError("pictures are drawn from text only, not from other pictures")


@router.post("/v1/images/generations", "/images/generations", body=ImageBody)
async def generations(context: RequestContext) -> Response:
    """Draw pictures from a prompt."""
    body = await context.parse(ImageBody)
    model = await resolve_model(context, body.model, "image")
    async with run_request(context, model, pb.Request(draw=_job(body))) as reply:
        images = [event.image async for event in reply]
    data: object
    if body.response_format == "b64_json":
        data = json_array(images, lambda image: {"b64_json": base64.b64encode(image).decode()}, 1)
    else:
        # Where no key is required, clients fetch the link without one.
        owner = context.caller if context.services.keys.requires_key else ANONYMOUS
        names = await asyncio.to_thread(store, _folder(context.services.settings), images, owner=owner)
        data = [{"url": f"{context.request.base_url}generated-images/{name}"} for name in names]
    answer = {"created": int(time.time()), "data": data, "size": body.size, "output_format": "png"}
    return json_response({**answer, "llamayard": reply.receipt(body.unknown())})


@router.get("/generated-images/{name}")
async def generated_image(context: RequestContext) -> Response:
    """Fetch a picture that was drawn earlier, with the key that drew it."""
    name = context.request.path_params["name"]
    parts = _NAME.fullmatch(name)
    if parts and (not parts["owner"] or name == _name(parts["random"], context.caller)):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            image = await asyncio.to_thread((_folder(context.services.settings) / name).read_bytes)
            return Response(image, media_type="image/png", headers={"cache-control": "private"})
    remedy = "Send the key that drew it. Old images are deleted; draw it again"
    raise YardError("not_found", "There is no such image", remedy)


def _name(random: str, owner: Caller) -> str:
    """The name records its owner, without showing it. An image that was drawn with no key has none."""
    mark = hashlib.sha256(f"{random} {owner.name}".encode()).hexdigest()[:16]
    return f"img-{random}-{mark}.png" if owner.scope else f"img-{random}.png"


def _job(body: ImageBody) -> pb.Draw:
    # LocalAI writes `wanted|unwanted` in one field.
    wanted, _, unwanted = body.prompt.partition("|")
    if body.negative_prompt is not None:
        wanted, unwanted = body.prompt, body.negative_prompt
    width, height = map(int, body.size.split("x"))
    return pb.Draw(
        prompt=wanted,
        negative_prompt=unwanted,
        width=width,
        height=height,
        n=body.n,
        steps=body.step or None,
        seed=body.seed if body.seed >= 0 else None,
    )


def _folder(settings: Settings) -> Path:
    return settings.image_path or settings.state_path / "images"


def store(
    folder: Path,
    images: list[bytes],
    max_images: int = MAX_KEPT_IMAGES,
    max_bytes: int = MAX_KEPT_BYTES,
    owner: Caller = ANONYMOUS,
) -> list[str]:
    """Save under names that cannot be guessed. The oldest images are deleted to stay within the limits."""
    names = [_name(secrets.token_hex(16), owner) for _ in images]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _trim(folder, max_images - len(images), max_bytes - sum(map(len, images)))
        for name, image in zip(names, images, strict=True):
            write_atomically(folder / name, image)
    except OSError as error:
        remedy = "Set IMAGE_PATH to a folder with room that the server may write, or ask for b64_json"
        raise save_failed(error, "image", folder, remedy) from None
    return names


def _trim(folder: Path, max_images: int, max_bytes: int) -> None:
    found = []
    for path in folder.iterdir():
        # Another request may be trimming too.
        with suppress(FileNotFoundError):
            if _NAME.fullmatch(path.name):
                facts = path.stat()
                found.append((facts.st_mtime_ns, facts.st_size, path))
    total_bytes = 0
    for count, (_, size_bytes, path) in enumerate(sorted(found, reverse=True), start=1):
        total_bytes += size_bytes
        if count > max_images or total_bytes > max_bytes:
            path.unlink(missing_ok=True)
