"""Small pictures of stored images, as data URLs. Arrays need nothing but numpy, and files use Pillow if it is there."""

import base64
import io
import struct
import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.limits import KIB
from snapshot_io._columns import dtypes
from snapshot_io._columns.dtypes import Array

SIDE = 96

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels.
_SMALLEST_SIDE = 8
_MOST_ELONGATED = 8
# What one display may use in all.
_MAX_URL_BYTES = 768 * KIB
_MAX_DECODED_PIXELS = 40_000_000
# Without Pillow a file can't be made smaller, so it is shown only if it is small already.
_MAX_EMBEDDED_BYTES = 256 * KIB


class Thumbnail(NamedTuple):
    """A small picture, as a data URL."""

    url: str
    is_enlarged: bool = False


def file_format(data: bytes) -> str | None:
    """Only these two are ever shown. SVG could hold scripts."""
    return "PNG" if data.startswith(_PNG) else "JPEG" if data.startswith(_JPEG) else None


def as_picture(array: Array) -> "Array | None":
    """The array with the axes height, width and channel, if it has the shape and dtype of an image."""
    is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if not is_float and array.dtype.name not in ("bool", "uint8", "uint16"):
        return None
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3:
        return None
    if array.shape[2] not in _PNG_COLOUR_TYPES:
        array = array.transpose(1, 2, 0)
    short, long = sorted(array.shape[:2])
    is_image = array.shape[2] in _PNG_COLOUR_TYPES and short >= _SMALLEST_SIDE and long <= _MOST_ELONGATED * short
    return array if is_image else None


class Thumbnails:
    """The maker of the thumbnails of one display, which gives None once those have cost enough."""

    def __init__(self) -> None:
        self.lacks_pillow = False  # Whether a file was met that Pillow would have shown better.
        self._bytes_left = _MAX_URL_BYTES
        self._pixels_left = _MAX_DECODED_PIXELS

    def of_array(self, array: Array) -> Thumbnail | None:
        picture = as_picture(array)
        if picture is None or self._bytes_left <= 0:
            return None
        pixels = _shrunk(picture)
        low, high = pixels.min(), pixels.max()
        # A matrix of other floats is more likely features or weights.
        is_fractional = picture.dtype.kind not in "bu"
        if not np.isfinite([low, high]).all() or (is_fractional and array.ndim == 2 and not 0 <= low <= high <= 1):
            return None
        if picture.dtype != np.uint8 or (picture.shape[2] == 1 and low < high):
            # Stretched, so that masks of a few classes and normalised colours can be seen.
            black, white = min(low, 0), max(high, 1)
            pixels = (pixels - black) / (white - black) * 255
        return self._embedded("PNG", _png(pixels.round().astype(np.uint8)), max(picture.shape[:2]))

    def of_file(self, data: bytes) -> Thumbnail | None:
        format = file_format(data)
        if format is None or self._bytes_left <= 0:
            return None
        try:
            from PIL import Image
        except ImportError:
            self.lacks_pillow = True
            return self._embedded(format, data, SIDE) if len(data) <= _MAX_EMBEDDED_BYTES else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._of_image(Image.open(io.BytesIO(data), formats=[format]), format)
        except Exception:  # Pillow has no one class for a damaged file.
            return None

    def _of_image(self, image: Any, format: str) -> Thumbnail | None:
        from PIL import ImageOps

        side, pixels = max(image.size), image.width * image.height
        # A JPEG is decoded at an eighth of its size, which is far less work.
        cost = pixels // 8 if format == "JPEG" else pixels
        if cost > self._pixels_left:
            return None
        self._pixels_left -= cost
        image.draft("RGB", (SIDE, SIDE))
        if image.mode.startswith("I"):  # Converting would clip 16-bit greys to white.
            return self.of_array(np.asarray(image).astype(np.uint16))
        image = ImageOps.exif_transpose(image).convert("RGB" if format == "JPEG" else "RGBA")
        image.thumbnail((SIDE, SIDE))
        image.info.clear()
        small = io.BytesIO()
        image.save(small, format)
        return self._embedded(format, small.getvalue(), side)

    def _embedded(self, format: str, data: bytes, side: int) -> Thumbnail:
        url = f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"
        self._bytes_left -= len(url)
        return Thumbnail(url, is_enlarged=side < SIDE)


def _shrunk(picture: Array) -> Array:
    """As floats, with at most SIDE pixels a side. Each is the mean of four samples, whatever the picture's size."""
    scale = SIDE / max(picture.shape[:2])
    if scale >= 1:
        return _as_floats(picture)
    rows, columns = (np.linspace(0, n - 1, 2 * round(n * scale)).astype(int) for n in picture.shape[:2])
    samples = _as_floats(picture[rows[:, None], columns]).reshape(len(rows) // 2, 2, len(columns) // 2, 2, -1)
    with np.errstate(all="ignore"):
        return np.asarray(samples.mean(axis=(1, 3)))


def _as_floats(array: Array) -> Array:
    """Values past the range of float32 become infinite, so that nothing overflows later."""
    with np.errstate(all="ignore"):
        return dtypes.in_numpy_dtype(array).astype(np.float32).astype(np.float64)


def _png(pixels: Array) -> bytes:
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # A row starts with its filter, and 0 is none.
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    return _PNG + b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
