"""A view's batches, epoch after epoch, divided among ranks and workers, and resumable with any number of either.

Theory of operation
===================

An epoch's order depends only on the view, the seed and the epoch's number. So a state needs no list of elements: it
says how the order was divided and how many steps were taken, and epochs.py works out what is left.

    step   One batch on every rank.
    pass   One iteration: a whole epoch, or the rest of one.
    lane   One worker's part of an epoch. Worker 2 has the same lane on every rank, and each rank takes a share of it.
           Ranks go in step, so one count of steps says what is left of a lane on all of them.
    leg    Work on a lane with one number of ranks and one batch size. If either changes, the rest of the lane is
           shared out anew, and a new leg begins.
    stage  Work with one number of workers. If that changes, the rests of all the lanes are joined and cut into new
           lanes. That takes the bookmark of every lane, while a new leg takes only its own.

Each worker is a process with a copy of the stream, and counts only its own lane. Workers read ahead, so only their
loader knows which batches were used, and it keeps each worker's state as of that batch. The copies share a Mailbox,
which holds the epoch and at most one posted state.

    event                  effect
    set_epoch(other)       The mailbox gets the epoch, and a posted state is taken back.
    set_epoch(same)        A posted state stays.
    load, main process     The state must have every lane. It is posted, and each worker picks its lane from it.
    load, in a worker      The state is that worker's own, and stays in its copy.
    a pass begins          It goes on from the worker's own state, or else from the posted one, or else from the start
                           of the mailbox's epoch. A state serves for one pass.

Two rules settle who chooses the epoch:

- A stateful loader hands a state over only when a pass begins, which is after the training loop's `set_epoch`. So a
  state is ignored if `set_epoch` has just chosen a later epoch.
- Some training loops count epochs but never call `set_epoch`. Their count comes with each pass, and stands in for
  `set_epoch` until that is first called. A state of an earlier epoch than the count is ignored here too.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._arguments import integer
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffles import shuffled
from snapshot_io._stream.bookmarks import Bookmark, State, read_states
from snapshot_io._stream.epochs import Epoch, Lane, Share, steps_for
from snapshot_io._stream.mailbox import Mailbox
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import View

_SAMPLED_POSITIONS = 64


class Place(NamedTuple):
    """Which one of how many: a rank among the ranks, or a worker among a loader's workers."""

    number: int
    total: int


ALONE = Place(0, 1)


def given_rank(rank: int | None, world_size: int | None) -> Place | None:
    """The place that a user's two arguments name, if they were given."""
    if (rank is None) != (world_size is None):
        raise ValueError("Give both rank and world_size, or neither")
    if world_size is None:
        return None
    world_size = integer("world_size", world_size, 1)
    return Place(integer("rank", rank, 0, world_size - 1), world_size)


class Stream:
    def __init__(
        self, snap: Snapshot, batch_size: int, *, shuffle: bool, seed: int, drop_remainder: bool, window_bytes: int
    ) -> None:
        if not isinstance(snap, Snapshot):
            raise TypeError(f"snap must be a Snapshot, from snapshot_io.open(), not {type(snap).__name__}")
        self.batch_size = integer("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)
        self._view = view_of(snap)
        self._seed = integer("seed", seed)
        self._drop_remainder = bool(drop_remainder)
        self._window_bytes = integer("window_bytes", window_bytes, 1)
        self._identity = {
            "snapshot": _view_key(self._view),
            "shuffle": int(self.shuffle),
            "seed": self._seed,
            "drop_remainder": int(self._drop_remainder),
            "window_bytes": self._window_bytes,
        }
        self._mailbox = Mailbox()
        self._bookmark = Bookmark(0)
        self._loaded_in_worker: Bookmark | None = None
        self._set_since_last_pass = False

    def steps_per_epoch(self, ranks: int) -> int:
        return steps_for(self._view.length(), ranks, self.batch_size, self._drop_remainder).length

    @property
    def epoch(self) -> int:
        return self._mailbox.epoch

    @property
    def epoch_was_set(self) -> bool:
        return self._mailbox.epoch_was_set

    @property
    def workers_have_begun(self) -> bool:
        """If so, the state in the main process says nothing about the present pass."""
        return self._mailbox.workers_have_begun

    @property
    def is_about_to_resume(self) -> bool:
        """Whether the main process has loaded a state from within an epoch, and no pass has used it yet."""
        posted = self._mailbox.unread(0)
        return posted is not None and bool(self.read([posted]).lanes)

    def set_epoch(self, epoch: int) -> None:
        epoch = integer("epoch", epoch, 0)
        if epoch != self._mailbox.epoch:
            self._mailbox.epoch = epoch
            self._mailbox.post(None)
            self._bookmark = Bookmark(epoch)
        self._mailbox.epoch_was_set = True
        self._set_since_last_pass = True

    def state(self) -> State:
        """How far this copy of the stream has got."""
        return self._bookmark.to_state(self._identity)

    def read(self, states: Sequence[State]) -> Bookmark:
        """What the states of one or more workers say, or ValueError if they aren't this stream's."""
        return read_states(states, self._identity)

    def load(self, states: Sequence[State]) -> None:
        """In the main process, let the next pass go on from the states of all the workers."""
        bookmark = self.read(states)
        just_set = self._set_since_last_pass and not self._mailbox.workers_have_begun
        if just_set and self._mailbox.epoch > bookmark.epoch:
            return
        if not bookmark.has_every_lane:
            raise ValueError(f"This is the state of one worker of {bookmark.workers}. Pass the whole loader's state.")
        self._mailbox.post(bookmark.to_state(self._identity))
        self._mailbox.epoch = bookmark.epoch
        self._mailbox.workers_have_begun = False
        self._bookmark = bookmark

    def load_in_worker(self, states: Sequence[State]) -> None:
        """Let this worker's next pass go on from its own state."""
        bookmark = self.read(states)
        if self._mailbox.epoch_was_set and self._mailbox.epoch > bookmark.epoch:
            return
        self._mailbox.epoch = bookmark.epoch
        self._bookmark = self._loaded_in_worker = bookmark

    def begin_pass(
        self, rank: Place, worker: Place | None = None, counted_epoch: int | None = None
    ) -> Generator[Any, None, None]:
        """The numpy batches of one worker of one rank. `worker` is None in the main process.

        `counted_epoch` is the epoch according to a training loop that doesn't call `set_epoch`.
        """
        number, workers = worker or ALONE
        start = self._start_for(number, counted_epoch)
        if start.epoch != self._mailbox.epoch and counted_epoch is not None and not self._mailbox.epoch_was_set:
            self._mailbox.epoch = start.epoch
        self._mailbox.mark_read(number, workers)
        self._mailbox.workers_have_begun = worker is not None
        self._loaded_in_worker = None
        self._set_since_last_pass = False
        self._bookmark = start.for_worker(number, workers, rank.total, self.batch_size)
        ((lane, legs),) = self._bookmark.lanes.items()
        share = self._rest_of_epoch(self._bookmark).share(workers, lane, legs, rank.number)
        return _counted(self._batches(share, legs[-1].steps_done), legs)

    def _start_for(self, worker: int, counted_epoch: int | None) -> Bookmark:
        loaded = self._loaded_in_worker
        if loaded is None and (posted := self._mailbox.unread(worker)) is not None:
            loaded = self.read([posted])
        if counted_epoch is None or self._mailbox.epoch_was_set:
            return loaded or Bookmark(self._mailbox.epoch)
        if loaded is not None and loaded.epoch >= counted_epoch:
            return loaded
        return Bookmark(counted_epoch)

    def _rest_of_epoch(self, bookmark: Bookmark) -> Epoch:
        order = self._view.order
        if self.shuffle:
            order = shuffled(order, derive_key(self._seed, "epoch", bookmark.epoch), self._window_bytes)
        return Epoch(order, self._drop_remainder, bookmark.stages)

    def _batches(self, share: Share, steps_done: int) -> Generator[Any, None, None]:
        steps = share.steps
        yield from self._view.in_order(share.between(steps_done, steps.full)).batches(steps.size)
        for step in range(max(steps_done, steps.full), steps.length):
            yield self._view.in_order(share.between(step, step + 1)).one_batch()


def _counted(batches: Generator[Any, None, None], legs: Lane) -> Generator[Any, None, None]:
    """The batches, each counted in the last leg as it is handed out."""
    with closing(batches):
        for batch in batches:
            legs[-1] = legs[-1]._replace(steps_done=legs[-1].steps_done + 1)
            yield batch


def _view_key(view: View) -> int:
    """A number that tells views apart, and fits in an int64."""
    order = view.order
    positions = np.linspace(0, order.length - 1, min(order.length, _SAMPLED_POSITIONS)).astype(np.int64)
    return derive_key(view.table.fingerprint, order.length, order.locate(positions).tolist()) >> 1
