"""A user's transform: its calls on the elements of a pass, and the batching of what it returns."""

import array
import copy
import dataclasses
import hashlib
import operator
import sys
import threading
from collections import UserDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns.batches import take_rows
from snapshot_io._columns.containers import Ragged, Sparse
from snapshot_io._columns.nests import Path, as_mapping, is_namedtuple
from snapshot_io._ingest.collation import Originals, collate
from snapshot_io._order.base import Order
from snapshot_io._schema.field_type import FieldType
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View

Transform = Callable[[Any, np.random.Generator], Any]

_LOCATED_AT_A_TIME = 4096
_WATCHED_RESULTS = 16
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, *np.sctypeDict.values()} - {np.void})
_BUFFERS = (bytearray, array.array, deque, set, Ragged, Sparse)
_SIGNS_OF_ARRAYS = ("__array__", "__array_interface__", "tocoo")  # The last is of a sparse one from scipy.


def each_located(order: Order) -> Iterator[int]:
    for start in range(0, order.length, _LOCATED_AT_A_TIME):
        yield from order.locate(np.arange(start, min(start + _LOCATED_AT_A_TIME, order.length))).tolist()


class _Seed(ISpawnableSeedSequence):
    """The seed of one element's generator. Numpy's SeedSequence takes longer to make than many a transform to run."""

    def __init__(self, name: bytes) -> None:
        self._name = name
        self._children = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        size = np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self._name).digest(n_words * size), f"<u{size}").astype(dtype)

    def spawn(self, n_children: int) -> list["_Seed"]:
        self._children += n_children
        return [_Seed(b"%s %d" % (self._name, n)) for n in range(self._children - n_children, self._children)]


class TransformedPass:
    """The calls of a transform in one pass. `key` stands for the seed and the epoch. Positions are those in `view`."""

    def __init__(self, view: View, transform: Transform, hints: Mapping[Path, FieldType], key: int) -> None:
        self._view = view
        self._transform = transform
        self._hints = hints
        self._key = key
        self._has_ended = threading.Event()
        self._watched: list[tuple[Any, Any]] | None = None  # The first results, each with its copy.

    def element(self, element: Any, position: int) -> Any:
        """What the transform returns, with a copy of whatever it could write to again."""
        contents: dict[int, Any] = {}
        _note_contents([element], contents)
        # PCG64 is named, because numpy may change its default.
        rng = np.random.Generator(np.random.PCG64(_Seed(b"%d %d" % (self._key, position))))  # type: ignore[arg-type]
        try:
            result = self._transform(element, rng)
        except Exception as error:
            raise _with_position(error, position) from error
        if result is None and element is not None:
            raise TypeError(
                f"The transform returned None for the element at position {position}. It must return the element to "
                "batch. To leave elements out, pass a view without them, such as snap[mask]."
            )
        copied = _copied(result, contents, MAX_DEPTH)
        if self._watched is not None:
            self._watched.append((result, copied))
        return copied

    def batches(
        self, elements: Iterator[Any], positions: Iterator[int], sizes: Iterable[int], threads: int
    ) -> Generator[Any, None, None]:
        """Each batch is made by one of the threads.

        Threads would overwrite each other's results in a buffer that the transform reuses, before any could be copied.
        So the first few results are made one by one, and if a call changes an earlier one, all the others are too.
        """
        tasks = (partial(self._batch, list(islice(elements, size)), list(islice(positions, size))) for size in sizes)
        if threads > 1:
            self._watched = []
            while len(self._watched) < _WATCHED_RESULTS and (task := next(tasks, None)):
                yield _unless_error(task())
            if not all(starmap(_is_unchanged, self._watched)):
                threads = 1
            self._watched = None
        with closing(run_ahead(tasks, threads)) as batches:
            try:
                yield from map(_unless_error, batches)
            finally:
                self._has_ended.set()

    def _batch(self, elements: list[Any], positions: list[int]) -> Any:
        """An error is returned, so that the other threads can be told to stop before they are waited for."""
        try:
            if elements:
                return self._collated(elements, positions)
            # Only a real result shows what fields an empty batch must have.
            return take_rows(self._collated([Snapshot(self._view)[0]], [0]), slice(0))
        except Exception as error:
            return error

    def _collated(self, elements: list[Any], positions: Sequence[int]) -> Any:
        originals = Originals(self._view.projection.schema, elements)
        results = []
        for element, position in zip(elements, positions, strict=True):
            if self._has_ended.is_set():
                return None
            results.append(self.element(element, position))
        return collate(
            results, self._hints, originals, lambda row: f"What the transform returned for position {positions[row]}"
        )


def _unless_error(batch: Any) -> Any:
    if isinstance(batch, Exception):
        raise batch
    return batch


def _note_contents(container: Any, contents: dict[int, Any]) -> None:
    """Note all that is in a container, by identity."""
    for item in container.values() if type(container) is dict else container:
        contents[id(item)] = item
        if type(item) is not np.ndarray and isinstance(item, (dict, list, tuple)):
            _note_contents(item, contents)


def _copied(value: Any, contents: Mapping[int, Any], depth: int) -> Any:
    """A copy of a result. The element's `contents` are not the transform's to reuse, and stay the very same objects."""
    kind = type(value)
    if kind in _IMMUTABLE or not depth:
        return value
    if kind is np.ndarray or (kind is not dict and not _is_container(value)):
        return value if id(value) in contents else _copy_of_leaf(value, contents, depth)
    items = value if isinstance(value, (list, tuple)) else value.values()
    copies = [item if type(item) in _IMMUTABLE else _copied(item, contents, depth - 1) for item in items]
    if id(value) in contents and all(map(operator.is_, items, copies)):
        return value
    if items is value:
        return copies if isinstance(value, list) else kind(*copies) if is_namedtuple(value) else tuple(copies)
    copied = dict(zip(value, copies, strict=True))
    if kind is dict or not isinstance(value, dict | UserDict):
        return copied
    value = copy.copy(value)  # A collate function may need the class, as of a tokenizer's output.
    value.update(copied)
    return value


def _is_container(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, Mapping) and as_mapping(value) is not None)


def _copy_of_leaf(value: Any, contents: Mapping[int, Any], depth: int) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy("K")
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, memoryview):
        return np.array(value).data
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _copied(getattr(value, field.name), contents, depth - 1))
        return value
    if isinstance(value, _BUFFERS) or any(hasattr(value, name) for name in _SIGNS_OF_ARRAYS):
        with suppress(TypeError):  # An array that is a handle to a file can't be copied, and is no buffer.
            return copy.deepcopy(value)
    return value


def _is_unchanged(value: Any, copied: Any) -> bool:
    """Whether a result still holds what its copy does. In doubt it doesn't, which costs only the threads."""
    if value is copied:
        return True
    if (record := as_mapping(value)) is not None:
        return _is_unchanged(list(record.items()), list((as_mapping(copied) or {}).items()))
    if isinstance(value, list | tuple):
        return len(value) == len(copied) and all(map(_is_unchanged, value, copied))
    try:
        if isinstance(value, Ragged | Sparse):
            return bool(value == copied)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return bool(torch.equal(value, copied))
        if hasattr(value, "tocoo"):
            return not (value != copied).nnz
        now, then = np.asarray(value), np.asarray(copied)
        return now.tobytes() == then.tobytes() or bool(np.array_equal(now, then))
    except (TypeError, ValueError, RuntimeError):
        return False


def _with_position(error: Exception, position: int) -> Exception:
    """An error of the same class, so that it is caught as the original would be, or else a RuntimeError."""
    message = f"The transform failed on the element at position {position}: {type(error).__name__}: {error}"
    # A StopIteration would end a loop in silence.
    if not isinstance(error, StopIteration):
        try:
            located = type(error)(message)
            if f"position {position}" in str(located):
                return located
        except Exception:
            pass  # The class takes other arguments.
    return RuntimeError(message)
