import io
import random
import struct
import zlib

import pytest
from PIL import ExifTags, Image

from backends.errors import WorkerError
from backends.llama.vision.pixels import upright_rgb, upright_size

CAP = 10_000


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_each_format_gives_its_pixels(format):
    image = upright_rgb(saved(Image.new("RGB", (30, 20), (200, 40, 0)), format), CAP)
    assert image.size == (30, 20)
    assert image.getpixel((5, 5)) == pytest.approx((200, 40, 0), abs=4)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 255), "PNG", (0, 0, 0)),
        ("I;16", 257 * 100, "PNG", (100, 100, 100)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
    ],
)
def test_other_modes_look_as_in_a_viewer(mode, colour, format, seen):
    image = upright_rgb(saved(Image.new(mode, (8, 8), colour), format), CAP)
    assert image.getpixel((0, 0)) == pytest.approx(seen, abs=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_taken_sideways_is_turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(Image.new("RGB", (30, 20)), format, exif=exif)
    assert upright_size(data, CAP) == upright_rgb(data, CAP).size == (20, 30)


@pytest.mark.parametrize("read", [upright_size, upright_rgb])
def test_the_cap_is_checked_on_the_header_alone(read):
    data = saved(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    with pytest.raises(WorkerError, match=r"60000 x 60000.*10000.*MAX_IMAGE_PIXELS"):
        read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], CAP)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<svg/>", "not a PNG"),
        (saved(Image.new("RGB", (8, 8)), "TIFF"), "not a PNG"),
        (saved(Image.effect_noise((64, 64), 50))[:-500], "damaged or cut off"),
        (saved(Image.new("RGB", (1, 900))), "over 200 times"),
    ],
    ids=["text", "tiff", "cut", "thin"],
)
def test_what_is_no_usable_picture_is_refused(data, words):
    with pytest.raises(WorkerError, match=words):
        upright_rgb(data, CAP)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_read_or_refused(format):
    exif, chance = Image.Exif(), random.Random(0)
    exif[ExifTags.Base.Orientation] = 6
    whole = saved(Image.linear_gradient("L").resize((24, 16)).convert("RGB"), format, exif=exif)
    for _ in range(200):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            assert upright_rgb(bytes(data), CAP).size == upright_size(bytes(data), CAP)
        except WorkerError as error:
            assert error.code == "invalid_request"
