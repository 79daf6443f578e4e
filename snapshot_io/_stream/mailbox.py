"""What a stream and its copies in a loader's workers tell each other, also while those workers are running.

A process can't tell at birth whether it is a loader's worker, or a rank that a launcher has started with a dataset that
was already made. So every child shares the mailbox at first, and a rank takes one of its own when it first uses it.
"""

import json
import os
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from snapshot_io._stream.bookmarks import State
from snapshot_io._stream.shared_memory import SharedSlot
from snapshot_io._types.dtypes import INT64, Array

# The memory holds these numbers, then a receipt for each worker, and then the message.
_EPOCH, _EPOCH_WAS_SET, _EPOCH_IN_WORKERS, _MESSAGE_NUMBER, _MESSAGE_LENGTH, _FIRST_RECEIPT = range(6)
_MAX_WORKERS = 1024
_MESSAGE_START = (_FIRST_RECEIPT + _MAX_WORKERS) * INT64.itemsize
_NO_EPOCH = -1


class Mailbox:
    def __init__(self, is_worker: Callable[[], bool]) -> None:
        self._is_worker = is_worker
        self._slot = SharedSlot()
        self._process: int | None = os.getpid()  # The one that the slot was made for.
        self._inherited = b""  # The content when this process began. Its parent may have changed that since.
        self._numbers[_EPOCH_IN_WORKERS] = _NO_EPOCH
        _mailboxes.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {"is_worker": self._is_worker, "content": self._content()}
        return state if get_spawning_popen() is None else state | {"slot": self._slot}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._is_worker, self._inherited = state["is_worker"], state["content"]
        if "slot" in state:
            self._slot, self._process = state["slot"], None
        else:
            self._take_own_slot()
        _mailboxes.add(self)

    def prepare_for_fork(self) -> None:
        self._inherited = self._content()

    def _content(self) -> bytes:
        return bytes(self._memory[: _MESSAGE_START + int(self._numbers[_MESSAGE_LENGTH])]).rstrip(b"\0")

    def _take_own_slot(self) -> None:
        self._slot, self._process = SharedSlot(), os.getpid()
        self._slot.memory[: len(self._inherited)] = self._inherited

    @property
    def _memory(self) -> memoryview:
        if self._process != os.getpid() and not self._is_worker():
            self._take_own_slot()
        return self._slot.memory

    @property
    def _numbers(self) -> Array:
        return np.frombuffer(self._memory[:_MESSAGE_START], INT64)

    @property
    def epoch(self) -> int:
        return int(self._numbers[_EPOCH])

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._numbers[_EPOCH] = epoch

    @property
    def epoch_was_set(self) -> bool:
        """Whether `set_epoch` has ever been called."""
        return bool(self._numbers[_EPOCH_WAS_SET])

    @epoch_was_set.setter
    def epoch_was_set(self, was_set: bool) -> None:
        self._numbers[_EPOCH_WAS_SET] = was_set

    @property
    def workers_have_begun(self) -> bool:
        """Whether the latest pass over the present epoch was made by workers."""
        return int(self._numbers[_EPOCH_IN_WORKERS]) == self.epoch

    @workers_have_begun.setter
    def workers_have_begun(self, begun: bool) -> None:
        self._numbers[_EPOCH_IN_WORKERS] = self.epoch if begun else _NO_EPOCH

    def post(self, state: State | None) -> None:
        """Leave a state for the next pass, or with None take back the one that is there."""
        message = json.dumps(state, separators=(",", ":")).encode()
        room = self._memory[_MESSAGE_START:]
        if len(message) > len(room):
            raise ValueError("This epoch has been divided anew too often. Start the next one.")
        room[: len(message)] = message
        self._numbers[_MESSAGE_LENGTH] = len(message)
        self._numbers[_MESSAGE_NUMBER] += 1

    def unread(self, worker: int) -> State | None:
        """The posted state, unless a worker of this number has marked it as read."""
        if self._numbers[_FIRST_RECEIPT + worker] == self._numbers[_MESSAGE_NUMBER]:
            return None
        length = int(self._numbers[_MESSAGE_LENGTH])
        state: State | None = json.loads(bytes(self._memory[_MESSAGE_START : _MESSAGE_START + length]))
        return state

    def mark_read(self, worker: int, workers: int) -> None:
        # Also for the numbers that only a later loader, with more workers, would have.
        self._numbers[_FIRST_RECEIPT + worker :: workers] = self._numbers[_MESSAGE_NUMBER]


_mailboxes: "weakref.WeakSet[Mailbox]" = weakref.WeakSet()


def _before_fork() -> None:
    for mailbox in list(_mailboxes):
        mailbox.prepare_for_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
