"""Pictures in a request, as the bytes of their files. The worker decodes them and caps their pixels."""

import base64
import re
import uuid
from typing import Final
from urllib.parse import unquote

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import MAX_PICTURES, invalid
from gateway.settings import Settings

_DATA_URL: Final = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL: Final = re.compile(r"https?://", re.IGNORECASE)
_TO_STANDARD_BASE64: Final = bytes.maketrans(b"-_", b"+/")


class Pictures:
    """Reads one request's pictures, whose total size may not exceed UPLOAD_LIMIT."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._count = 0
        # Image URLs, keyed by the placeholder bytes that `fetch` replaces with the image.
        self._unfetched: dict[bytes, str] = {}
        self._remaining_bytes = settings.upload_limit_bytes

    def from_base64(self, text: str, param: str) -> pb.Part:
        if header := _DATA_URL.match(text):
            text = unquote(text[header.end() :])
        # Encoders differ in line breaks, alphabet and padding.
        digits = text.encode().translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
        try:
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except ValueError:
            raise invalid(
                f"{param} is not valid base64", "Encode the picture's file again", param=param
            ) from None
        return self._part(data, param)

    def from_url(self, url: str, param: str) -> pb.Part:
        if _DATA_URL.match(url):
            return self.from_base64(url, param)
        remedy = "Send the picture as data:image/png;base64,..."
        if not _WEB_URL.match(url):
            raise invalid(f"{param} is not a base64 data: URL", remedy, param=param)
        if not self._settings.allow_image_urls:
            cause = f"{param} is a web address, and this server fetches no pictures"
            raise invalid(cause, f"{remedy}, or start the server with ALLOW_IMAGE_URLS", param=param)
        placeholder = uuid.uuid4().bytes
        self._unfetched[placeholder] = url
        return self._part(placeholder, param)

    async def fetch(self, chat: pb.Chat) -> None:
        """Download the images that were given by URL, and put them in the chat."""
        if not self._unfetched:
            return
        from gateway.net.fetch import fetch_bytes

        for part in (part for message in chat.messages for part in message.parts):
            if url := self._unfetched.get(part.image):
                part.image = await fetch_bytes(url, self._settings, max(self._remaining_bytes, 1))
                self._remaining_bytes -= len(part.image)

    def _part(self, data: bytes, param: str) -> pb.Part:
        self._count += 1
        self._remaining_bytes -= len(data)
        if not data:
            raise invalid(f"{param} is empty", "Send the picture's file", param=param)
        if self._count > MAX_PICTURES:
            raise invalid(f"The request has more than {MAX_PICTURES} pictures", "Send fewer", param=param)
        return pb.Part(image=data)
