"""The channel between an EpochEngine and its copies in a loader's workers, and the shared memory under it.

The memory is a table with a row for each recent pass. Each process writes only rows of its own, so there is no lock.

The workers of one loader must agree on the pass that came before theirs, however they are timed. For their first pass,
the main process notes the latest one whenever it starts a child, and all the workers take the note of worker 0. For
their later passes, they read the rows.

A new process can't tell whether it is a loader's worker, or a rank that a launcher has started with a dataset that was
already made. So every child shares the memory at first, and a rank takes memory of its own when it first uses it.
"""

import json
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._loader.state import Extent, Member, Pass, State

_SLOT_BYTES = 88 * 1024
# An arena holds two descriptors, so many slots share one. Only the pages that are written to take up memory.
_SLOTS_PER_ARENA = 256


class _SlotAllocator:
    """The source of shared slots. It gives each out once, since a child may use one that this process has let go of."""

    def __init__(self) -> None:
        self._current: tuple[weakref.ref[Arena], Iterator[int], int] | None = None

    def take(self) -> tuple[Arena, int]:
        if self._current is not None:
            reference, unused, process = self._current
            arena, offset = reference(), next(unused, None)
            # After a fork, the unused slots are the parent's.
            if arena is not None and offset is not None and process == os.getpid():
                return arena, offset
        arena = Arena(_SLOTS_PER_ARENA * _SLOT_BYTES)
        self._current = weakref.ref(arena), iter(range(_SLOT_BYTES, arena.size, _SLOT_BYTES)), os.getpid()
        return arena, 0


_slots = _SlotAllocator()


class _SharedSlot:
    """A piece of shared memory, zeros at first. A child process gets the same memory, and no other process can."""

    def __init__(self) -> None:
        self._arena, self._offset = _slots.take()

    @property
    def memory(self) -> memoryview:
        return memoryview(self._arena.buffer)[self._offset : self._offset + _SLOT_BYTES]


class _Row(NamedTuple):
    """A row of the shared table: a pass, and whose it is."""

    serial: int = 0  # Later passes have higher ones. An empty row has 0.
    loader_id: int = 0  # The child_id of its loader's worker 0, or 0 for the main process.
    pass_number: int = 0  # How many passes that loader's workers had made before.
    record: Pass = Pass()


class _ChildStart(NamedTuple):
    """The note that a process makes as it starts a child: a number for the child, and the latest pass at that time."""

    child_id: int
    latest: _Row


# The memory holds the length of the state, the rows, and the state. _Row 0 is the main process's. A worker uses two in
# turn, so that a slower one can still read how far the last pass got.
_MAX_WORKERS = 1024
_ROW_PAIRS = 128
_SHAPE = (1 + 2 * _ROW_PAIRS, 3 + len(Pass._fields))
_STATE_START = (1 + _SHAPE[0] * _SHAPE[1]) * INT64.itemsize
# A choice raises the serial to a multiple of this, so that it outranks the passes that workers are about to record.
_CHOICE_STEP = 2**32


class WorkerChannel:
    """The record of passes, and the loaded state, that the main process and a loader's workers share.

    `worker` says which of a loader's workers the calling process is, if any.
    """

    _slot: _SharedSlot

    def __init__(self, worker: Callable[[], Member | None]) -> None:
        self._set_up(worker, b"", ())
        self._take_own_slot()

    def _set_up(self, worker: Callable[[], Member | None], inherited: bytes, starts: Sequence[_ChildStart]) -> None:
        self.worker = worker
        self._inherited = inherited  # The content when this process began. Its parent may have changed that since.
        self._starts = starts  # Those of the parent's children, up to this process's own.
        self._children = threading.local()  # A loader starts its workers one after another, on one thread.
        self._last_child_id = 0
        self._own: _Row | None = None  # A worker's latest pass or choice.
        self._own_state: State | None = None
        self._passes_begun = 0
        _channels.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {"worker": self.worker, "content": self._content()}
        return state if get_spawning_popen() is None else state | {"slot": self._slot, "starts": self._note_child()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["worker"], state["content"], state.get("starts", ()))
        if "slot" in state:
            self._slot, self._process = state["slot"], 0
            self._last_child_id = self._starts[-1].child_id
        else:
            self._take_own_slot()

    def before_fork(self) -> None:
        self._inherited = self._content()
        self._note_child()

    def after_fork(self) -> None:
        self._starts = vars(self._children).pop("starts", ())

    def _note_child(self) -> Sequence[_ChildStart]:
        starts: deque[_ChildStart] = vars(self._children).setdefault("starts", deque(maxlen=_MAX_WORKERS))
        latest = _latest_of(self._rows())
        self._last_child_id += 1
        if starts and starts[-1].latest == latest:
            latest = starts[-1].latest  # Equal notes share one object, which keeps a pickle of them small.
        starts.append(_ChildStart(self._last_child_id, latest))
        return starts

    def _content(self) -> bytes:
        return bytes(self._memory[: _STATE_START + int(self._numbers[0])]).rstrip(b"\0")

    def _take_own_slot(self) -> None:
        self._slot, self._process = _SharedSlot(), os.getpid()  # The process that the slot was made for.
        self._slot.memory[: len(self._inherited)] = self._inherited

    @property
    def _memory(self) -> memoryview:
        if self._process != os.getpid() and self.worker() is None:
            self._take_own_slot()
        return self._slot.memory

    @property
    def _numbers(self) -> Array:
        return np.frombuffer(self._memory[:_STATE_START], INT64)

    @property
    def _table(self) -> Array:
        return self._numbers[1:].reshape(_SHAPE)

    def _rows(self) -> list[_Row]:
        shared = self._table
        while not np.array_equal(table := shared.copy(), shared):
            pass  # Another process has just written a row.
        return [_row_of(numbers) for numbers in table[table[:, 0] != 0].tolist()]

    def _write(self, index: int, row: _Row) -> None:
        numbers = self._table[index]
        numbers[0] = 0
        numbers[1:] = row.loader_id, row.pass_number, *row.record
        numbers[0] = row.serial

    def _start_of_worker_0(self, worker: Member) -> _ChildStart:
        if len(self._starts) > worker.number:
            return self._starts[-1 - worker.number]
        return _ChildStart(-1, _latest_of(self._rows()))  # The engine was made or copied in the worker.

    def latest(self) -> _Row:
        """The last pass that was begun or chosen."""
        worker = self.worker()
        if worker is None:
            return _latest_of(self._rows())
        loader_id, at_start = self._start_of_worker_0(worker)
        if self._own is None:
            return at_start
        if self._own.pass_number == self._passes_begun:
            return self._own
        rows = self._rows()
        # What was chosen after a quicker worker had begun this pass is for the next one.
        begun = [row.serial for row in rows if (row.loader_id, row.pass_number) == (loader_id, self._passes_begun)]
        others = [row for row in rows if row.loader_id != loader_id and all(row.serial < serial for serial in begun)]
        return _latest_of([self._own, *(row for row in rows if row[:3] == self._own[:3]), *others])

    @property
    def latest_in_main(self) -> Pass:
        return _row_of(self._table[0].tolist()).record

    @property
    def has_begun_in_worker(self) -> bool:
        """Whether this process is a worker that has made a pass before."""
        return self._passes_begun > 0

    @property
    def state(self) -> State:
        """The state from which a pass with `is_loaded` begins."""
        length = int(self._numbers[0])
        state: State = self._own_state or json.loads(bytes(self._memory[_STATE_START : _STATE_START + length]))
        return state

    @property
    def state_is_own(self) -> bool:
        """Whether this process is a worker that has loaded the state itself."""
        return self._own_state is not None

    def choose(self, start: Pass, state: State | None = None) -> None:
        """Say where the next pass begins. A worker chooses only for itself."""
        serial = self.latest().serial
        if self.worker() is not None:
            self._own, self._own_state = _Row(serial, 0, self._passes_begun, start), state or self._own_state
            return
        if state is not None:
            message, room = json.dumps(state, separators=(",", ":")).encode(), self._memory[_STATE_START:]
            if len(message) > len(room):
                raise ValueError("This epoch has been divided anew too often. Start the next one.")
            room[: len(message)] = message
            self._numbers[0] = len(message)
        self._write(0, _Row((serial // _CHOICE_STEP + 1) * _CHOICE_STEP, 0, 0, start))

    def begin(self, after: _Row, start: Pass) -> Callable[[Extent], None]:
        """Record a pass that follows the latest one. The function that is returned says how far it has got."""
        index, row = 0, _Row(after.serial + 1, 0, 0, start)
        if (worker := self.worker()) is not None:
            loader_id = self._start_of_worker_0(worker).child_id
            index = 1 + 2 * ((loader_id + worker.number) % _ROW_PAIRS) + self._passes_begun % 2
            record = start._replace(is_loaded=start.is_loaded and not self.state_is_own)
            row = self._own = _Row(row.serial, loader_id, self._passes_begun, record)
            self._own_state, self._passes_begun = None, self._passes_begun + 1
        self._write(index, row)

        def reach(extent: Extent) -> None:
            numbers = self._table[index]
            if numbers[0] == row.serial:
                numbers[-1] = max(numbers[-1], extent)

        return reach


def _row_of(numbers: list[Any]) -> _Row:
    serial, loader_id, pass_number, *record = numbers
    return _Row(serial, loader_id, pass_number, Pass(*record))


def _latest_of(rows: Sequence[_Row]) -> _Row:
    """The first row with the highest serial, and the furthest extent of that pass."""
    latest = max(rows, key=lambda row: row.serial, default=_Row())
    extent = max((row.record.extent for row in rows if row.serial == latest.serial), default=Extent.UNUSED)
    return latest._replace(record=latest.record._replace(extent=extent))


_channels: "weakref.WeakSet[WorkerChannel]" = weakref.WeakSet()


def _before_fork() -> None:
    for channel in list(_channels):
        channel.before_fork()


def _after_fork() -> None:
    for channel in list(_channels):
        channel.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
