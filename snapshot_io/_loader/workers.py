"""The channel between a stream and its copies in a loader's workers, and the shared memory under it.

Each process writes only rows of its own, so there is no lock. The workers of one loader, its crew, must agree on the
pass that came before theirs, however they are timed. For their first pass, the main process notes the latest one
whenever it starts a child, and all the workers take the note of worker 0. For their later passes, they read the rows.

A process can't tell at birth whether it is a loader's worker, or a rank that a launcher has started with a dataset that
was already made. So every child shares the mailbox at first, and a rank takes one of its own when it first uses it.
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
from snapshot_io._loader.state import Extent, Pass, Place, State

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


class Row(NamedTuple):
    """A pass, and whose it is."""

    serial: int = 0  # Later passes have higher ones. An empty row has 0.
    crew: int = 0  # The ticket of its worker 0, or 0 for the main process.
    turn: int = 0  # How many passes the crew had made before.
    record: Pass = Pass()


class _Birth(NamedTuple):
    """The start of a child process."""

    ticket: int
    latest: Row


# The memory holds the length of the state, the rows, and the state. Row 0 is the main process's. A worker uses two in
# turn, so that a slower one can still read how far the last pass got.
_MAX_WORKERS = 1024
_ROW_PAIRS = 128
_SHAPE = (1 + 2 * _ROW_PAIRS, 3 + len(Pass._fields))
_STATE_START = (1 + _SHAPE[0] * _SHAPE[1]) * INT64.itemsize
_CHOICE = 2**32  # A choice outranks the passes that workers are only about to record.


class WorkerChannel:
    """`worker` says which of a loader's workers the calling process is, if any."""

    _slot: SharedSlot

    def __init__(self, worker: Callable[[], Place | None]) -> None:
        self._set_up(worker, b"", ())
        self._take_own_slot()

    def _set_up(self, worker: Callable[[], Place | None], inherited: bytes, elders: Sequence[_Birth]) -> None:
        self.worker = worker
        self._inherited = inherited  # The content when this process began. Its parent may have changed that since.
        self._elders = elders  # The births up to this process's own.
        self._children = threading.local()  # A loader starts its workers one after another, on one thread.
        self._tickets = 0
        self._own: Row | None = None  # A worker's latest pass or choice.
        self._own_state: State | None = None
        self._turn = 0
        _mailboxes.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {"worker": self.worker, "content": self._content()}
        return state if get_spawning_popen() is None else state | {"slot": self._slot, "elders": self._note_birth()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["worker"], state["content"], state.get("elders", ()))
        if "slot" in state:
            self._slot, self._process = state["slot"], 0
            self._tickets = self._elders[-1].ticket
        else:
            self._take_own_slot()

    def before_fork(self) -> None:
        self._inherited = self._content()
        self._note_birth()

    def after_fork(self) -> None:
        self._elders = vars(self._children).pop("births", ())

    def _note_birth(self) -> Sequence[_Birth]:
        births: deque[_Birth] = vars(self._children).setdefault("births", deque(maxlen=_MAX_WORKERS))
        latest = _latest_of(self._rows())
        self._tickets += 1
        births.append(_Birth(self._tickets, births[-1].latest if births and births[-1].latest == latest else latest))
        return births

    def _content(self) -> bytes:
        return bytes(self._memory[: _STATE_START + int(self._numbers[0])]).rstrip(b"\0")

    def _take_own_slot(self) -> None:
        self._slot, self._process = SharedSlot(), os.getpid()  # The process that the slot was made for.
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

    def _rows(self) -> list[Row]:
        shared = self._table
        while not np.array_equal(table := shared.copy(), shared):
            pass  # Another process has just written a row.
        return [_row_of(numbers) for numbers in table[table[:, 0] != 0].tolist()]

    def _write(self, index: int, row: Row) -> None:
        numbers = self._table[index]
        numbers[0] = 0
        numbers[1:] = row.crew, row.turn, *row.record
        numbers[0] = row.serial

    def _birth_of_crew(self, worker: Place) -> _Birth:
        if len(self._elders) > worker.number:
            return self._elders[-1 - worker.number]
        return _Birth(-1, _latest_of(self._rows()))  # The stream was made or copied in the worker.

    def latest(self) -> Row:
        """The last pass that was begun or chosen."""
        worker = self.worker()
        if worker is None:
            return _latest_of(self._rows())
        crew, at_birth = self._birth_of_crew(worker)
        if self._own is None:
            return at_birth
        if self._own.turn == self._turn:
            return self._own
        rows = self._rows()
        # What was chosen after a quicker worker had begun this pass is for the next one.
        begun = [row.serial for row in rows if (row.crew, row.turn) == (crew, self._turn)]
        others = [row for row in rows if row.crew != crew and all(row.serial < serial for serial in begun)]
        return _latest_of([self._own, *(row for row in rows if row[:3] == self._own[:3]), *others])

    @property
    def latest_in_main(self) -> Pass:
        return _row_of(self._table[0].tolist()).record

    @property
    def has_begun_in_worker(self) -> bool:
        """Whether this process is a worker that has made a pass before."""
        return self._turn > 0

    @property
    def state(self) -> State:
        """The one from which a pass with `is_loaded` begins."""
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
            self._own, self._own_state = Row(serial, 0, self._turn, start), state or self._own_state
            return
        if state is not None:
            message, room = json.dumps(state, separators=(",", ":")).encode(), self._memory[_STATE_START:]
            if len(message) > len(room):
                raise ValueError("This epoch has been divided anew too often. Start the next one.")
            room[: len(message)] = message
            self._numbers[0] = len(message)
        self._write(0, Row((serial // _CHOICE + 1) * _CHOICE, 0, 0, start))

    def begin(self, after: Row, start: Pass) -> Callable[[Extent], None]:
        """Record a pass that follows the latest one. The function that is returned says how far it has got."""
        index, row = 0, Row(after.serial + 1, 0, 0, start)
        if (worker := self.worker()) is not None:
            crew = self._birth_of_crew(worker).ticket
            index = 1 + 2 * ((crew + worker.number) % _ROW_PAIRS) + self._turn % 2
            record = start._replace(is_loaded=start.is_loaded and not self.state_is_own)
            row = self._own = Row(row.serial, crew, self._turn, record)
            self._own_state, self._turn = None, self._turn + 1
        self._write(index, row)

        def reach(extent: Extent) -> None:
            numbers = self._table[index]
            if numbers[0] == row.serial:
                numbers[-1] = max(numbers[-1], extent)

        return reach


def _row_of(numbers: list[Any]) -> Row:
    serial, crew, turn, *record = numbers
    return Row(serial, crew, turn, Pass(*record))


def _latest_of(rows: Sequence[Row]) -> Row:
    """The first row with the highest serial, and the furthest extent of that pass."""
    latest = max(rows, key=lambda row: row.serial, default=Row())
    extent = max((row.record.extent for row in rows if row.serial == latest.serial), default=Extent.UNUSED)
    return latest._replace(record=latest.record._replace(extent=extent))


_mailboxes: "weakref.WeakSet[WorkerChannel]" = weakref.WeakSet()


def _before_fork() -> None:
    for mailbox in list(_mailboxes):
        mailbox.before_fork()


def _after_fork() -> None:
    for mailbox in list(_mailboxes):
        mailbox.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
