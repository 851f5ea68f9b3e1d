"""What a chat holds besides text: pictures, files, and the notes that replace what a model cannot use."""

import base64
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final
from urllib.parse import unquote

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import MAX_PICTURES, invalid
from gateway.api.http.body import MAX_UNKNOWN_FIELDS
from gateway.settings import Settings

DATA_URL: Final = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL: Final = re.compile(r"https?://", re.IGNORECASE)
_INDEX: Final = re.compile(r"\[\d+]")
_TO_STANDARD_BASE64: Final = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, slots=True)
class _Picture:
    param: str
    # Gives the bytes of its file, or the web address to fetch them from.
    read: Callable[[], bytes | str]
    is_forbidden: bool = False


class Attachments:
    """One request's. A picture is a placeholder until `load`, which knows where in the chat it stands."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pictures: dict[bytes, _Picture] = {}
        self._unfetched: list[tuple[pb.Part, str]] = []
        # Together, the pictures may not exceed UPLOAD_LIMIT.
        self._remaining_bytes = settings.upload_limit_bytes
        self.ignored: list[str] = []

    def ignore(self, param: str) -> None:
        name = _INDEX.sub("[]", param)
        if name not in self.ignored and len(self.ignored) < MAX_UNKNOWN_FIELDS:
            self.ignored.append(name)

    def omit(self, what: str, param: str) -> pb.Part:
        """The note is the same on every turn, so that the prompt stays cached."""
        self.ignore(param)
        return pb.Part(text=f"[{what} was left out here, because you cannot read it.]")

    def from_base64(self, text: str, param: str) -> pb.Part:
        return self._placeholder(_Picture(param, partial(_decode, text, param)))

    def from_url(self, url: str, param: str) -> pb.Part:
        if DATA_URL.match(url):
            return self.from_base64(url, param)
        is_forbidden = bool(_WEB_URL.match(url)) and not self._settings.allow_image_urls
        return self._placeholder(_Picture(param, partial(self._address, url, param), is_forbidden))

    def from_file(self, name: str, encoded: str, param: str) -> pb.Part:
        """A text file becomes its text. `encoded` is empty for a file that the vendor keeps."""
        if encoded.startswith("data:image/"):
            return self.from_url(encoded, param)
        text = _plain_text(encoded)
        if text is None:
            return self.omit(f"The file {name[:200]}" if name else "A file", param)
        return pb.Part(text="\n".join(filter(None, (name, text))) + "\n")

    def load(self, chat: pb.Chat, *, can_see: bool) -> None:
        """Decode the pictures. An unusable one is an error in the question, and a note anywhere else."""
        # An agent sends a refused message again with each later one, so an error would end its session.
        is_blind_agent = bool(chat.tools) and not can_see
        question, count = None if is_blind_agent else _question_index(chat.messages), 0
        for index, message in enumerate(chat.messages):
            for part in (part for part in message.parts if part.HasField("image")):
                picture = self._pictures.get(part.image) or _Picture("input", partial(bytes, part.image))
                if index != question and (picture.is_forbidden or not can_see):
                    part.CopyFrom(self.omit("A picture", picture.param))
                    continue
                if (count := count + 1) > MAX_PICTURES:
                    cause = f"The request has more than {MAX_PICTURES} pictures"
                    raise invalid(cause, "Send fewer", param=picture.param)
                if isinstance(source := picture.read(), str):
                    self._unfetched.append((part, source))
                else:
                    part.image = source
                    self._remaining_bytes -= len(source)
        self._pictures.clear()

    async def fetch(self) -> None:
        """Download the pictures that were given by URL, and put them in the chat."""
        if not self._unfetched:
            return
        from gateway.net.fetch import fetch_bytes

        for part, url in self._unfetched:
            part.image = await fetch_bytes(url, self._settings, max(self._remaining_bytes, 1))
            self._remaining_bytes -= len(part.image)

    def _placeholder(self, picture: _Picture) -> pb.Part:
        self._pictures[key := uuid.uuid4().bytes] = picture
        return pb.Part(image=key)

    def _address(self, url: str, param: str) -> str:
        remedy = "Send the picture as data:image/png;base64,..."
        if not _WEB_URL.match(url):
            raise invalid(f"{param} is not a base64 data: URL", remedy, param=param)
        if not self._settings.allow_image_urls:
            cause = f"{param} is a web address, and this server fetches no pictures"
            raise invalid(cause, f"{remedy}, or start the server with ALLOW_IMAGE_URLS", param=param)
        return url


def _question_index(messages: Sequence[pb.Message]) -> int | None:
    """The user's newest message, unless the model has acted on it or it carries a tool's result."""
    # The last message may be the start of the answer, so an assistant's text there does not count.
    spoken = [index for index, message in enumerate(messages) if message.role not in ("system", "developer")]
    if spoken and messages[spoken[-1]].role == "assistant":
        spoken.pop()
    # Where a tool's message holds only text, agents put its pictures in a user's message after it.
    if not spoken or any(messages[index].role == "tool" for index in spoken[-2:]):
        return None
    return spoken[-1]


def _from_base64(text: str) -> bytes:
    if header := DATA_URL.match(text):
        text = unquote(text[header.end() :])
    # Encoders differ in line breaks, alphabet and padding.
    digits = text.encode().translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)


def _decode(text: str, param: str) -> bytes:
    try:
        data = _from_base64(text)
    except ValueError:
        raise invalid(
            f"{param} is not valid base64", "Encode the picture's file again", param=param
        ) from None
    if not data:
        raise invalid(f"{param} is empty", "Send the picture's file", param=param)
    return data


def _plain_text(encoded: str) -> str | None:
    try:
        text = _from_base64(encoded).decode("utf-8-sig")
    except ValueError:
        return None
    return None if not text or text.startswith("%PDF-") or "\0" in text else text
