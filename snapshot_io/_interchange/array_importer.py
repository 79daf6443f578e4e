"""The importers of numpy's .npy and .npz files and of safetensors, which read each array from front to back."""

import json
import math
import posixpath
import re
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from snapshot_io._base.errors import Problem
from snapshot_io._base.limits import MAX_ELEMENT_BYTES, MIB
from snapshot_io._catalog.discovery import ending_of
from snapshot_io._columns import dtypes
from snapshot_io._columns.dtypes import Array, DType
from snapshot_io._ingest.arrays import ArrayRows
from snapshot_io._interchange.importer import Importer, Pieces, Section, SourceBatch
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import without_split_words

_MOST_HEADER_BYTES = 100_000_000  # The limit of safetensors' own reader.
_SAFETENSORS_DTYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}  # fmt: skip


class _StreamedArray:
    """An array in C order whose bytes are the rest of a stream. Slices of it have to be taken in order."""

    def __init__(self, file: SourceFile, name: str, stream: IO[bytes], shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self._file, self._stream = file, stream
        self._place = name and f"the array {name!r}"
        self._row = 0
        self._row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        if min(self.shape, default=0) < 0:
            raise file.damaged(self._place, f"its shape {self.shape} is negative")
        if self._row_bytes > MAX_ELEMENT_BYTES:
            raise file.unsupported(self._place, "each row is over the limit of 16 GiB for an element", "Reshape it.")

    def __getitem__(self, rows: slice) -> Array:
        if rows.start > self._row and self._stream.seekable():
            self._stream.seek((rows.start - self._row) * self._row_bytes, 1)
            self._row = rows.start
        while self._row < rows.start:
            self._read(min(rows.start - self._row, MIB // max(1, self._row_bytes) + 1))
        return self._read(rows.stop - rows.start)

    def _read(self, count: int) -> Array:
        data = self._stream.read(count * self._row_bytes)
        if len(data) < count * self._row_bytes:
            reason = f"it is cut short in row {self._row + len(data) // self._row_bytes:,} of {self.shape[0]:,}"
            raise self._file.damaged(self._place, reason)
        self._row += count
        if self._row == self.shape[0] and self._stream.read(1):
            raise self._file.damaged(self._place, "there is more after its array", "Keep one array to a file.")
        return np.ndarray((count, *self.shape[1:]), self.dtype, data)


class _ArrayImporter(Importer):
    """The base of the importers of arrays. A group of files holds arrays that lie side by side."""

    @abstractmethod
    def arrays(self, files: Sequence[SourceFile], stack: ExitStack) -> Any:
        """One array or a dict of them. `stack` closes what they read from."""

    def groups(self) -> list[list[SourceFile]]:
        return [[file] for file in self.files]

    def pieces(self, skip: int) -> Pieces:
        return self._pieces(self.groups(), skip)

    def sections(self, size: int) -> list[Section]:
        return [Section(sum(f.size for f in files), partial(self._pieces, [files], 0)) for files in self.groups()]

    def _pieces(self, groups: list[list[SourceFile]], skip: int) -> Pieces:
        for files in groups:
            with ExitStack() as stack:
                rows, row = ArrayRows(self.arrays(files, stack), files[0].name), skip
                for batch, size in rows.batches(skip):
                    yield SourceBatch(batch, files[0], partial(_place, row), size)
                    row += size
            skip = max(0, skip - len(rows))


def _place(first: int, row: int) -> str:
    return f"row {first + row}"


class NumpyImporter(_ArrayImporter):
    """The importer of .npy and .npz files. The array in x.npy is named "x" only beside one of another name."""

    def groups(self) -> list[list[SourceFile]]:
        names = {file: _field_and_part(file) for file in self.files if ending_of(file.base_name) == "npy"}
        if len(names) < len(self.files) or len(fields := {field for field, _ in names.values()}) < 2:
            return super().groups()
        parts = defaultdict(list)
        for file, (_, part) in names.items():
            parts[part].append(file)
        for files in parts.values():
            if "" in fields or sorted(names[file][0] for file in files) != sorted(fields):
                other = next((file for file in names if names[file][0] != names[files[0]][0]), files[0])
                what = (
                    f"It isn't clear whether {files[0].name} and {other.name} are parts of one array or different "
                    "fields."
                )
                advice = "Name parts like x-0.npy and x-1.npy, and give each part all its fields, such as y-0.npy."
                raise ValueError(Problem(what, advice))
        return list(parts.values())

    def arrays(self, files: Sequence[SourceFile], stack: ExitStack) -> Any:
        if len(files) > 1:
            return {_field_and_part(file)[0]: self.arrays([file], stack) for file in files}
        (file,) = files
        if file.read(0, 2) != b"PK":
            return _npy(file, "", stack.enter_context(file.open_through(file.compression())), stack)
        stack.enter_context(_reporting_zip_damage(file))
        arrays = {}
        archive = zipfile.ZipFile(stack.enter_context(file.open()))
        for member in archive.infolist():
            # A remote file reads ahead, so its arrays can't take turns on one stream.
            own = archive if file.local_path else zipfile.ZipFile(stack.enter_context(file.open()))
            name = member.filename.removesuffix(".npy")
            arrays[name] = _npy(file, name, stack.enter_context(own.open(member)), stack)
        return arrays


def _field_and_part(file: SourceFile) -> tuple[str, tuple[Any, ...]]:
    """For x_train-3.npy, "x" and what it shares with y_train-3.npy."""
    stem = file.base_name[: file.base_name.lower().rindex(".npy")]
    field = "_".join(word for word in re.findall(r"[^\W\d_]+", without_split_words(stem)) if word != "of")
    return field, (posixpath.dirname(file.plain_name), file.split, *re.findall(r"\d+", stem))


@contextmanager
def _reporting_zip_damage(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise file.damaged("", f"it is damaged, or is no .npz file ({error})") from None


def _npy(file: SourceFile, name: str, stream: IO[bytes], stack: ExitStack) -> Any:
    place, npy = name and f"the array {name!r}", np.lib.format
    try:
        version = npy.read_magic(stream)
        if version[0] > 2:
            advice = 'Load it with np.load(path, mmap_mode="r"), and pass it to `write`.'
            raise file.unsupported(place, f"it has version {version[0]} of numpy's format", advice)
        shape, is_fortran, dtype = (npy.read_array_header_1_0, npy.read_array_header_2_0)[version[0] > 1](stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise file.damaged(place, f"it is damaged, or is no array of numpy's ({reason})") from None
    if dtype.hasobject:
        advice = "If you trust the file, load it with np.load(path, allow_pickle=True), and pass that to `write`."
        raise file.unsupported(place, "it holds pickled objects, and nothing is unpickled", advice)
    array = _StreamedArray(file, name, stream, shape, dtype)
    if not is_fortran or not (size := math.prod(shape) * dtype.itemsize):
        return array
    # Each row is spread over the whole file, which has to be at hand.
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy, MIB)
    if copy.tell() != size:
        raise file.damaged(place, f"it has {copy.tell():,} bytes, and its shape needs {size:,}")
    copy.flush()
    return np.memmap(copy, dtype, "r", shape=shape, order="F")


class SafetensorsImporter(_ArrayImporter):
    """The importer of safetensors files. Their own library can't read a URL, or give numpy a bfloat16."""

    def arrays(self, files: Sequence[SourceFile], stack: ExitStack) -> Any:
        (file,) = files
        (size,) = struct.unpack("<Q", file.read(0, 8).ljust(8, b"\xff"))
        if size > min(file.size - 8, _MOST_HEADER_BYTES):
            raise file.damaged("", "it is cut short, or is no safetensors file")
        try:
            header = json.loads(file.read(8, size))
            arrays = {
                name: _Tensor(file, name, 8 + size, one) for name, one in header.items() if name != "__metadata__"
            }
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise file.damaged("", f"its header is not that of safetensors ({error!r:.200})") from None
        if (end := max((array.end for array in arrays.values()), default=8 + size)) != file.size:
            raise file.damaged("", f"it has {file.size:,} bytes, and its header says {end:,}")
        return arrays


class _Tensor:
    """One array of a safetensors file, whose data starts at `origin`. It holds no handle, as there may be thousands."""

    def __init__(self, file: SourceFile, name: str, origin: int, entry: dict[str, Any]) -> None:
        place, kind = f"the array {name!r}", entry["dtype"]
        if kind not in _SAFETENSORS_DTYPES:
            raise file.unsupported(place, f"its dtype {kind!r:.50} can't be stored", "Save it in another.")
        self.shape, self.dtype = tuple(map(int, entry["shape"])), dtypes.from_name(_SAFETENSORS_DTYPES[kind])
        start, stop = map(int, entry["data_offsets"])
        if min((start, *self.shape)) < 0 or stop - start != math.prod(self.shape) * self.dtype.itemsize:
            raise file.damaged(place, f"its offsets don't fit its shape {self.shape}")
        self._file, self._start, self.end = file, origin + start, origin + stop

    def __getitem__(self, rows: slice) -> Array:
        count, row_bytes = rows.stop - rows.start, self.dtype.itemsize * math.prod(self.shape[1:])
        data = self._file.read(self._start + rows.start * row_bytes, count * row_bytes)
        if len(data) < count * row_bytes:
            raise self._file.changed()
        return np.ndarray((count, *self.shape[1:]), self.dtype, data)
