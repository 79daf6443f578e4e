"""Small pieces of memory that a process shares with those that it forks or spawns."""

import os
import weakref
from collections.abc import Iterator
from multiprocessing.heap import Arena

SLOT_BYTES = 88 * 1024

# An arena holds two descriptors, so many slots share one. Only the pages that are written to take up memory.
_SLOTS_PER_ARENA = 256


class _Slots:
    """Hands out each slot once, because a child process may still use one that this process has let go of."""

    def __init__(self) -> None:
        self._current: tuple[weakref.ref[Arena], Iterator[int], int] | None = None

    def take(self) -> tuple[Arena, int]:
        if self._current is not None:
            reference, unused, process = self._current
            arena, offset = reference(), next(unused, None)
            # After a fork, the unused slots are the parent's.
            if arena is not None and offset is not None and process == os.getpid():
                return arena, offset
        arena = Arena(_SLOTS_PER_ARENA * SLOT_BYTES)
        self._current = weakref.ref(arena), iter(range(SLOT_BYTES, arena.size, SLOT_BYTES)), os.getpid()
        return arena, 0


_slots = _Slots()


class SharedSlot:
    """SLOT_BYTES of zeros. A child process gets the same memory, and it can't be pickled for anyone else."""

    def __init__(self) -> None:
        self._arena, self._offset = _slots.take()

    @property
    def memory(self) -> memoryview:
        return memoryview(self._arena.buffer)[self._offset : self._offset + SLOT_BYTES]
