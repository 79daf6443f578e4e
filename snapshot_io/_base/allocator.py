"""Memory for a stream of large arrays, which would otherwise each be faulted in anew or pile up in the C library."""

import math
import mmap
import weakref
from typing import Any, TypeAlias

import numpy as np

from snapshot_io._base.limits import KIB, MIB

Array: TypeAlias = "np.ndarray[Any, Any]"

_LEAST_BYTES = 256 * KIB  # As gather.c has it.
_MAX_SPARE_BUFFERS = 16


def keep_freed_buffers(size: int = 8 * MIB) -> None:
    """Call this before a stream of buffers of up to `size` bytes that other libraries allocate.

    glibc keeps as much freed memory as twice the largest block that it has unmapped, up to 64 MiB. So it is shown one
    such block, which is never touched. Any program that has dropped a large array is in that state already.
    """
    np.empty(size, np.uint8)


def mapped_zeros(count: int, dtype: "type[np.generic]") -> Array:
    """For a large table that any thread may make now and then. Its memory goes back to the system, not to a thread."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


class Recycler:
    """A pool of memory for large arrays.

    While any `with` block of it is open, an array's memory goes to a later one once nothing refers to it.
    glibc keeps what is freed for the thread that allocated it, so each thread would come to hold the peak of all.
    There is no lock, since an array can be freed anywhere, even inside these methods.
    """

    def __init__(self) -> None:
        self._open_blocks: list[None] = []
        self._spare: dict[int, Array] = {}  # By their ids, the oldest first.

    def __enter__(self) -> None:
        self._open_blocks.append(None)

    def __exit__(self, *exception: object) -> None:
        self._open_blocks.pop()
        if not self._open_blocks:
            self._spare.clear()

    def empty(self, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or not self._open_blocks or dtype.hasobject:
            return np.empty(shape, dtype)
        buffer = self._buffer_for(size)
        # With a memoryview between them, numpy makes every view of the loan refer to the loan and not to the buffer.
        loan: Array = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(loan, self._take_back, buffer).atexit = False
        return loan.view(dtype).reshape(shape)

    def _buffer_for(self, size: int) -> Array:
        alike: list[Array] = [buffer for buffer in self._spare.copy().values() if size // 2 <= len(buffer) <= 2 * size]
        # The newest first, since the processor may still have it in its cache.
        for buffer in reversed(alike):
            if len(buffer) >= size and self._spare.pop(id(buffer), None) is not None:
                return buffer
        if alike:
            self._spare.pop(id(alike[0]), None)  # The new one takes its place.
        # The next array may be a little larger, and memory that isn't written to costs nothing.
        return np.empty(size + size // 8, np.uint8)

    def _take_back(self, buffer: Array) -> None:
        if self._open_blocks:
            self._spare[id(buffer)] = buffer
        for key in list(self._spare.copy())[:-_MAX_SPARE_BUFFERS]:
            self._spare.pop(key, None)


RECYCLER = Recycler()
