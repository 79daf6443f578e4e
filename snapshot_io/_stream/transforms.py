"""Running a user's transform on the elements of a pass, and batching what it returns."""

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from snapshot_io._threads import run_ahead
from snapshot_io._types.batches import take_rows
from snapshot_io._types.collating import collate
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.nests import Path
from snapshot_io._types.originals import Originals
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View

Transform = Callable[[Any, np.random.Generator], Any]


class _Seed(ISpawnableSeedSequence):
    """Numpy's own SeedSequence takes longer to make than many a transform takes to run."""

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
    """`key` stands for the seed and the epoch. Positions are those in `view`."""

    def __init__(self, view: View, transform: Transform, hints: Mapping[Path, FieldType], key: int) -> None:
        self._view = view
        self._transform = transform
        self._hints = hints
        self._key = key
        self._has_ended = threading.Event()

    def element(self, element: Any, position: int) -> Any:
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
        return result

    def batches(
        self, elements: Iterator[Any], positions: Iterator[int], sizes: Iterable[int], threads: int
    ) -> Generator[Any, None, None]:
        """Each batch is made by one of the threads."""
        tasks = (partial(self._batch, list(islice(elements, size)), list(islice(positions, size))) for size in sizes)
        with closing(run_ahead(tasks, threads)) as batches:
            try:
                for batch in batches:
                    if isinstance(batch, Exception):
                        raise batch
                    yield batch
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
