"""A picture's file as the pixels that a person would see. The cap is checked before any is decoded."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from backends.errors import WorkerError

_FORMATS: Final = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Scaling a thinner picture to a model's size can leave it no rows at all.
_MAX_ASPECT: Final = 200
_SIDEWAYS: Final = (5, 6, 7, 8)

# The operator's cap replaces the library's own.
Image.MAX_IMAGE_PIXELS = None


def upright_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    with _opened(data, max_pixels) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return image.size[::-1] if is_sideways else image.size


def upright_rgb(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame, turned as the camera held it, with white behind anything transparent."""
    with _opened(data, max_pixels) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            # Converting 16-bit grey would clip it, not scale it.
            image = image.point(lambda value: value * (1 / 257)).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_size(*image.size, max_pixels)
            yield image
    except UnidentifiedImageError:
        raise refusal("A picture is not a PNG, JPEG, WebP, GIF or BMP file", "Send one of those") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise refusal(f"A picture's file is damaged or cut off ({error})", "Send the whole file") from None


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise refusal(
            f"A picture is {width} x {height}, or {width * height} pixels, and the limit is {max_pixels}",
            "Scale it down, or raise MAX_IMAGE_PIXELS",
        )
    if max(width, height) > _MAX_ASPECT * min(width, height):
        cause = f"A picture is {width} x {height}: one side is over {_MAX_ASPECT} times the other"
        raise refusal(cause, "Crop it")


def refusal(cause: str, remedy: str) -> WorkerError:
    return WorkerError("invalid_request", cause, remedy, "messages")
