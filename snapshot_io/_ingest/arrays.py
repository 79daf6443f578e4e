"""The rows of equally long arrays, which may lie on disk: numpy's, h5py's, zarr's, torch's, xarray's and their like.

Each array is read in slabs that end where its own chunks do, so that no chunk is decoded twice. A batch is a part of
each array's current slab.
"""

import math
import mmap
import sys
from bisect import bisect_left
from collections.abc import Generator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from snapshot_io._arrow.origins import LEAST_ROW_BYTES
from snapshot_io._base.errors import Problem, SpecError, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import GIB, MAX_DEPTH, MAX_SLAB_BYTES, MIB
from snapshot_io._columns import nests
from snapshot_io._columns.libraries import is_from, refuse_repeated_names

BATCH_BYTES = MIB // 2  # With larger ones, the C library holds ever more memory between them.
_SAMPLED_ROWS = 64
_LISTED = 20
_ONLY_ARRAYS = 'Pass the arrays that belong together to `write`, as in sio.write("data.snap", {"x": xs, "y": ys}).'


def is_like_a_dict(value: Any) -> bool:
    """Stores and groups of arrays often have a Mapping's methods without being one. So has a Series, an array."""
    has_methods = all(
        callable(getattr(type(value), name, None)) for name in ("keys", "__contains__", "__getitem__", "__iter__")
    )
    is_dict = isinstance(value, Mapping) or (has_methods and not hasattr(value, "__array__"))
    return (is_dict or is_from("zarr", value, "Group")) and not is_from("scipy.sparse", value, "sparray", "spmatrix")


def has_array_rows(value: Any) -> bool:
    """Whether `ArrayRows` is the way to a value's rows. An ordinary array in memory can just be iterated."""
    if is_like_a_dict(value):
        return True
    if isinstance(value, np.ndarray):
        return bool(value.ndim) and (bool(value.dtype.names) or isinstance(value, np.memmap))
    return hasattr(type(value), "chunks") and bool(getattr(value, "shape", ())) and hasattr(value, "dtype")


def as_fields(array: Any) -> Any:
    """A structured array as a dict of its fields, and anything else as it is."""
    if not isinstance(array, np.ndarray) or not array.dtype.names:
        return array
    return {name: as_fields(array[name]) for name in array.dtype.names}


class ArrayRows:
    """The rows of one array, or of a dict of them. `source` names that for messages."""

    def __init__(self, arrays: Any, source: str = "") -> None:
        self._prefix = source and f"{source}: "
        try:
            self._nest = _as_nest(arrays, 0)
            self._arrays = dict(nests.leaves(self._nest))
        except TypeMismatch as error:
            raise SpecError(f"{self._prefix}The arrays, {nests.field_name(error.path)}: {error}.") from None
        lengths = {path: self._length_of(path, array) for path, array in self._arrays.items()}
        if len(set(lengths.values())) != 1:
            listed = [f"{nests.path_name(path)!r} has {length:,}" for path, length in lengths.items()]
            if len(listed) > _LISTED:
                listed = list(dict(zip(lengths.values(), listed, strict=True)).values())[:_LISTED]
            found = (
                f"The arrays differ in their number of rows: {', '.join(listed)}." if listed else "It has no arrays."
            )
            raise SpecError(Problem(self._prefix + found, _ONLY_ARRAYS))
        self._length = next(iter(lengths.values()))

    def _length_of(self, path: nests.Path, array: Any) -> int:
        name = f"{self._prefix}The {nests.field_name(path) if path else 'array'}"
        shape = getattr(array, "shape", None)
        if shape is None and hasattr(array, "__len__") and hasattr(array, "__getitem__"):
            shape = None if isinstance(array, str | bytes) else (len(array),)
        if is_from("datasets", array, "Dataset", "IterableDataset"):
            raise TypeError(f"{name} is a whole dataset. Pass one split, or pass them all to `convert`.")
        if not shape:
            advice = f"{_ONLY_ARRAYS} To write a dict as one element, put it in a list."
            error = SpecError if self._prefix else TypeError
            raise error(Problem(f"{name} is a single value, and has no rows.", advice))
        size = _row_bytes(array) * max(np.diff(_chunk_bounds(array)[:2]), default=0)
        if size > MAX_SLAB_BYTES:
            what = (
                f"{name} has chunks so long that {size / GIB:,.1f} GiB have to be decoded to get one row, which is "
                f"over the limit of {MAX_SLAB_BYTES // GIB} GiB."
            )
            raise UnsupportedError(Problem(what, "Rechunk it, or if it fits in memory, pass array[:]."))
        return int(shape[0])

    def __len__(self) -> int:
        return self._length

    def batches(self, start: int = 0) -> Generator[tuple[Any, int], None, None]:
        """Batches from a row on, each with its number of rows."""
        slabs = [_Slabs(array) for array in self._arrays.values()]
        while start < self._length:
            row_bytes = sum(slab.row_bytes or BATCH_BYTES for slab in slabs)
            wanted = min(start + max(1, BATCH_BYTES // max(LEAST_ROW_BYTES, row_bytes)), self._length)
            stop = min(wanted, *(slab.reach(start, wanted) for slab in slabs))
            yield nests.fill(self._nest, [as_fields(slab.rows(start, stop)) for slab in slabs]), stop - start
            start = stop


class _Slabs:
    """A reader of one array from front to back. `row_bytes` is 0 until a slab has shown the size of its objects."""

    def __init__(self, array: Any) -> None:
        self.row_bytes = _row_bytes(array)
        self._array, self._bounds = array, _chunk_bounds(array)
        self._slab: Any = None
        self._start = self._stop = 0

    def reach(self, start: int, wanted: int) -> int:
        """Have the slab with the row `start`, and say where it ends."""
        if start >= self._stop:
            self._slab = None
            self._start, self._stop = start, self._bounds[bisect_left(self._bounds, wanted)] if self._bounds else wanted
            self._slab = _loaded(_rows(self._array, start, self._stop))
            self.row_bytes = _row_bytes(self._slab) or _measured_row_bytes(self._slab)
        return self._stop

    def rows(self, start: int, stop: int) -> Any:
        is_whole = (start, stop) == (self._start, self._stop)
        return self._slab if is_whole else _rows(self._slab, start - self._start, stop - self._start)


def _as_nest(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:  # A group of HDF5 can hold itself.
        raise nests.too_deep()
    if is_from("xarray", value, "Dataset"):
        return _variables_of(value)
    if is_like_a_dict(value):
        return {key: _as_nest(value[key], depth + 1) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, tuple):
        return nests.rebuild(value, {k: _as_nest(v, depth + 1) for k, v in (nests.children(value) or {}).items()})
    return value


def _variables_of(dataset: Any) -> dict[str, Any]:
    """Along the first axis of the largest. A coordinate or a scalar that lacks it is the same in every row."""
    largest = max(dataset.data_vars.values(), key=lambda variable: variable.ndim, default=None)
    if largest is None or not largest.ndim:
        return {}
    axis, variables = largest.dims[0], {}
    refuse_repeated_names(list(map(str, dataset.variables)))
    for name in [*dataset.data_vars, *dataset.coords]:
        variable = dataset.variables[name]
        if axis in variable.dims:
            variables[str(name)] = variable if variable.dims[0] == axis else variable.transpose(axis, ...)
        elif variable.ndim and name in dataset.data_vars:
            raise TypeMismatch(
                f"it has the sizes {dict(variable.sizes)}, but the rows are the {len(largest):,} along {axis!r}. Leave "
                "it out with drop_vars, or repeat it in every row with set_coords",
                (str(name),),
            )
        else:
            variables[str(name)] = np.broadcast_to(variable.to_numpy(), (len(largest), *variable.shape))
    return variables


def _chunk_bounds(array: Any) -> Sequence[int]:
    """The rows at which chunks start, and one at or past the end. It is empty for an array that has no chunks."""
    chunks = getattr(array, "chunks", None)
    if chunks is None and is_from("xarray", array, "DataArray", "Variable"):
        chunks = [array.encoding.get("preferred_chunks", {}).get(array.dims[0])]
    first = chunks[0] if isinstance(chunks, tuple | list) and chunks else None
    if isinstance(first, tuple):  # Dask lists the size of each.
        return list(accumulate(first, initial=0))
    return range(0, array.shape[0] + first, first) if isinstance(first, int) and first else ()


def _row_bytes(array: Any) -> int:
    """0 if the dtype doesn't tell."""
    dtype = getattr(array, "dtype", None)
    if getattr(dtype, "hasobject", False) or not hasattr(array, "shape"):
        return 0
    return int(getattr(dtype, "itemsize", 0) * math.prod(array.shape[1:]))


def _measured_row_bytes(slab: Any) -> int:
    count = slab.shape[0] if hasattr(slab, "shape") else len(slab)
    if isinstance(slab, np.ndarray | list):
        rows = slab[:: count // _SAMPLED_ROWS + 1]
        items = rows.flat if isinstance(rows, np.ndarray) else rows
        return max(1, int(sum(getattr(item, "nbytes", 0) or sys.getsizeof(item) for item in items)) // len(rows))
    return max(LEAST_ROW_BYTES, int(getattr(slab, "nbytes", 0)) // count)


def _rows(array: Any, start: int, stop: int) -> Any:
    return getattr(array, "iloc", array)[start:stop]


def _loaded(slab: Any) -> Any:
    if hasattr(slab, "compute"):  # Dask's and xarray's slices are lazy.
        return slab.compute()
    if not isinstance(slab, np.memmap):
        return list(slab) if isinstance(slab, range) else slab
    copy, mapping = np.array(slab, order="C"), slab.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # Pages that were read would count as this process's memory. In the mode "c" they hold the user's changes.
    if isinstance(mapping, mmap.mmap) and slab.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy
