"""A view as HTML, for notebooks. Its size and its cost don't grow with the data, and all stored text is escaped.

The thumbnails of arrays need nothing but numpy, and those of image files use Pillow if it is there.
"""

import base64
import html
import io
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import SnapshotError, escaped
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import fixed_bytes
from snapshot_io._columns.dtypes import Array
from snapshot_io._display.preview import HEADINGS, first_elements, has_no_index, listed_fields, shortened, table_row
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import ListType, OpaqueType, RecordType, TensorType
from snapshot_io._schema.kinds.tensor import preview_array
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.snapshot import Snapshot, format_bytes
from snapshot_io._views.view import View

_ROWS = 5
_COLUMNS = 20
_LISTED_FIELDS = 60
_ITEMS = 4  # Of one list.
_VALUES_IN_A_CELL = 16
_CHARACTERS = 160
_BYTES = 20
_NOTE_CHARACTERS = 500
_MAX_READ_BYTES = 64 * MIB

# No colour is fixed, so that the notebook's own theme shows through.
_CELL = "text-align:left;vertical-align:top;padding:4px 10px;border-bottom:1px solid rgba(128,128,128,.3)"
_VALUE = "max-width:28em;overflow-wrap:break-word"
_FAINT = "opacity:.65;font-weight:normal"
_SIDE = 96

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels.
_SMALLEST_SIDE = 8
_MOST_ELONGATED = 8
# What one display may use in all.
_MAX_URL_BYTES = 768 * KIB
_MAX_DECODED_PIXELS = 40_000_000
# Without Pillow a file can't be made smaller, so it is shown only if it is small already.
_MAX_EMBEDDED_BYTES = 256 * KIB


def html_of(view: View) -> str:
    parts = []
    for section in (_summary, _elements_table, _details):
        try:
            parts.append(section(view))
        except (SnapshotError, OSError, ValueError) as error:
            parts.append(_note(f"{type(error).__name__}: {error}"))
    # The classes keep MathJax from typesetting stored text that has dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(text: object, length: int = _CHARACTERS) -> str:
    return html.escape(shortened(escaped(str(text)[: length + 1]), length))


def _faint(text: object) -> str:
    return f'<span style="{_FAINT}">{_text(text)}</span>'


def _note(text: str) -> str:
    return f'<div style="margin:4px 0;{_FAINT}">{_text(text, _NOTE_CHARACTERS)}</div>'


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f'<table style="border-collapse:collapse"><thead>{row("th", headings)}</thead><tbody>{body}</tbody></table>'
    return f'<div style="overflow-x:auto;margin:4px 0">{table}</div>'


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _summary(view: View) -> str:
    table = view.table
    if view.is_as_written and table.stated_length is None and not isinstance(table, ComposedTable):
        facts = "in TensorFlow's format, with no stored count"
    elif view.is_whole_table and not isinstance(table, ComposedTable):
        info = table.info()
        facts = f"of {_counted(view.length(), 'element')}, {info.format}, {format_bytes(info.stored_bytes)}"
    else:
        facts = f"view of {_counted(view.length(), 'element')}"
    return f"<div><b>Snapshot</b> {_text(facts)} {_faint(table.name)}</div>"


def _details(view: View) -> str:
    described = listed_fields(view.projection.outline.spec)
    parts = [_table(HEADINGS, (map(_text, table_row(entry)) for _, entry in described[:_LISTED_FIELDS]))]
    if len(described) > _LISTED_FIELDS:
        parts.append(_note(f"and {len(described) - _LISTED_FIELDS:,} more"))
    title = _counted(len(described), "field")
    if metadata := Snapshot(view).metadata:
        parts.append(_note(f"metadata: {metadata}"))
        title += " and metadata"
    return f'<details><summary style="cursor:pointer">{title}</summary>{"".join(parts)}</details>'


def _heading(path: nests.Path, field: FieldType) -> str:
    _, kind, dtype, shape = table_row(listed_fields(field.spec)[0][1])
    words = [str(kind).removesuffix("tensor"), dtype, shape or ""]
    return f"{_text(nests.path_name(path) or '(value)', 60)}<br>{_faint(' '.join(filter(None, map(str, words))))}"


def _elements_table(view: View) -> str:
    fields = [(path, field) for path, field in view.projection.outline.root.leaves_as_written() if field.is_leaf]
    shown = [(path, field) for path, field in fields if not isinstance(field, OpaqueType)][:_COLUMNS]
    if not shown:
        return ""
    flat = view.projected(view.projection.flattened({str(number): path for number, (path, _) in enumerate(shown)}))
    rows, notes, thumbnails = [], [], _Thumbnails()
    try:
        size = _element_bytes(flat)
        if size > _MAX_READ_BYTES:
            notes.append(f"An element has about {format_bytes(size)}, so none was read for this table.")
        for row, element in enumerate(_read(flat, min(_ROWS, int(_MAX_READ_BYTES // max(1, size))))):
            cells = (_Cell(thumbnails).of(field, element, str(n)) for n, (_, field) in enumerate(shown))
            rows.append([_faint(row), *cells])
    except (SnapshotError, OSError) as error:
        notes.append(f"Element {len(rows)} can't be read. {error}")
    if thumbnails.lacks_pillow:
        notes.append("Without Pillow, only a few small image files are shown. Install it to see the others.")
    if len(shown) < len(fields):
        notes.append(f"This shows {len(shown)} of {len(fields):,} fields. Use select() to see others.")
    return _table(["", *(_heading(*pair) for pair in shown)], rows) + "".join(map(_note, notes))


def _element_bytes(view: View) -> float:
    """About what reading one element takes, as far as that is known without reading."""
    sizes = [fixed_bytes(column) for column in view.projection.outline.columns]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if not has_no_index(view):
        return view.table.placement().element_bytes
    return view.table.info().stored_bytes / view.table.stated_length if view.table.stated_length else 0


def _read(view: View, count: int) -> Iterator[Any]:
    """One by one where that is possible, since iterating over a shuffle reads a whole window."""
    if has_no_index(view):
        return first_elements(View(view.projection, threads=1), count)
    return map(Snapshot(view).__getitem__, range(min(count, view.length())))


class _Thumbnail(NamedTuple):
    """A small picture, as a data URL."""

    url: str
    is_enlarged: bool = False


def _file_format(data: bytes) -> str | None:
    """Only these two are ever shown. SVG could hold scripts."""
    return "PNG" if data.startswith(_PNG) else "JPEG" if data.startswith(_JPEG) else None


def _as_picture(array: Array) -> "Array | None":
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


class _Thumbnails:
    """The maker of the thumbnails of one display, which gives None once those have cost enough."""

    def __init__(self) -> None:
        self.lacks_pillow = False  # Whether a file was met that Pillow would have shown better.
        self._bytes_left = _MAX_URL_BYTES
        self._pixels_left = _MAX_DECODED_PIXELS

    def of_array(self, array: Array) -> _Thumbnail | None:
        picture = _as_picture(array)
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

    def of_file(self, data: bytes) -> _Thumbnail | None:
        format = _file_format(data)
        if format is None or self._bytes_left <= 0:
            return None
        try:
            from PIL import Image
        except ImportError:
            self.lacks_pillow = True
            return self._embedded(format, data, _SIDE) if len(data) <= _MAX_EMBEDDED_BYTES else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._of_image(Image.open(io.BytesIO(data), formats=[format]), format)
        except Exception:  # Pillow has no one class for a damaged file.
            return None

    def _of_image(self, image: Any, format: str) -> _Thumbnail | None:
        from PIL import ImageOps

        side, pixels = max(image.size), image.width * image.height
        # A JPEG is decoded at an eighth of its size, which is far less work.
        cost = pixels // 8 if format == "JPEG" else pixels
        if cost > self._pixels_left:
            return None
        self._pixels_left -= cost
        image.draft("RGB", (_SIDE, _SIDE))
        if image.mode.startswith("I"):  # Converting would clip 16-bit greys to white.
            return self.of_array(np.asarray(image).astype(np.uint16))
        image = ImageOps.exif_transpose(image).convert("RGB" if format == "JPEG" else "RGBA")
        image.thumbnail((_SIDE, _SIDE))
        image.info.clear()
        small = io.BytesIO()
        image.save(small, format)
        return self._embedded(format, small.getvalue(), side)

    def _embedded(self, format: str, data: bytes, side: int) -> _Thumbnail:
        url = f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"
        self._bytes_left -= len(url)
        return _Thumbnail(url, is_enlarged=side < _SIDE)


def _shrunk(picture: Array) -> Array:
    """As floats, with at most _SIDE pixels a side. Each is the mean of four samples, whatever the picture's size."""
    scale = _SIDE / max(picture.shape[:2])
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


class _Cell:
    """One cell of the table, which shows a field's value up to a number of the values inside it."""

    def __init__(self, thumbnails: _Thumbnails) -> None:
        self._thumbnails = thumbnails
        self._values_left = _VALUES_IN_A_CELL

    def of(self, field: FieldType, element: dict[str, Any], key: str) -> str:
        return f'<div style="{_VALUE}">{self._value(field, element[key])}</div>' if key in element else ""

    def _value(self, field: FieldType, value: Any) -> str:
        field = field.without_gaps()
        self._values_left -= 1
        if value is None:
            return _faint(None)
        if isinstance(field, RecordType):
            members = nests.checked_children(value).items()
            shown = (f"{_faint(f'{key}:')} {self._value(field.members[key], member)}" for key, member in members)
            return self._joined(shown, len(members), _VALUES_IN_A_CELL, " &nbsp;")
        if isinstance(field, ListType) and not all(isinstance(item, np.generic | None) for item in value[:_ITEMS]):
            return self._items(field.inner, value)
        if isinstance(field, TensorType):
            return self._tensor(field, value)
        return _text("[]" if isinstance(field, ListType) and not value else field.preview(value))

    def _tensor(self, field: FieldType, value: Any) -> str:
        if isinstance(value, str):
            return _text(value)
        if isinstance(value, bytes) and (format := _file_format(value)):
            return _figure(self._thumbnails.of_file(value), f"{format}, {format_bytes(len(value))}")
        if isinstance(value, bytes):
            return _text(preview_array(value[:_BYTES])) + (
                _faint(f" {format_bytes(len(value))}") * (len(value) > _BYTES)
            )
        if isinstance(value, np.ndarray) and value.size and value.ndim:
            if thumbnail := self._thumbnails.of_array(value):
                return _figure(thumbnail, " × ".join(map(str, value.shape)))
            if _holds_images(value):
                return self._items(field, value)
        return _text(field.preview(value))

    def _items(self, field: FieldType, items: Sequence[Any] | Any) -> str:
        return self._joined((self._value(field, item) for item in items), len(items), _ITEMS, "<br>")

    def _joined(self, parts: Iterator[str], count: int, most: int, separator: str) -> str:
        shown: list[str] = []
        while len(shown) < min(count, most) and self._values_left > 0:
            shown.append(next(parts))
        if all(part.startswith("<figure") or part == _faint(None) for part in shown):
            separator = " "
        if len(shown) < count:
            shown.append(_faint(f"and {count - len(shown):,} more"))
        return separator.join(shown)


def _holds_images(array: Any) -> bool:
    """Whether an array is a list of image files, or of images of one size."""
    first = array[0]
    if isinstance(first, bytes):
        return _file_format(first) is not None
    return bool(array.ndim == 4 or (array.ndim == 3 and array.dtype == np.uint8)) and _as_picture(first) is not None


def _figure(thumbnail: _Thumbnail | None, caption: str) -> str:
    if thumbnail is None:
        return _faint(caption)
    # A very small image is enlarged, with sharp pixels.
    size = "height:64px;image-rendering:pixelated" if thumbnail.is_enlarged else f"max-height:{_SIDE}px"
    style = f"display:block;{size};max-width:{_SIDE}px;object-fit:contain;outline:1px solid rgba(128,128,128,.3)"
    return (
        '<figure style="display:inline-block;vertical-align:top;margin:0 4px 2px 0">'
        f'<img src="{thumbnail.url}" alt="" style="{style}"><small>{_faint(caption)}</small></figure>'
    )
