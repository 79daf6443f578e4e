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

A windowed shuffle gives each lane and share one piece of the order (epochs.py), and a uniform one deals its steps out
in turn (turns.py). A transform needs each element's position in the view, so the same arithmetic runs a second time, on
positions (positions.py).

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

import copy
import inspect
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._arguments import integer
from snapshot_io._order.base import Order
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffles import DEFAULT_WINDOW_BYTES, Uniform, shuffled
from snapshot_io._stream.bookmarks import Bookmark, Identity, State, read_states
from snapshot_io._stream.epochs import InPieces, Lane, Leg, Share
from snapshot_io._stream.mailbox import Mailbox
from snapshot_io._stream.positions import Positions, each_located
from snapshot_io._stream.transforms import Transform, TransformedPass
from snapshot_io._stream.turns import InTurns
from snapshot_io._types.hints import checked_hints
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import View

_NO_SHUFFLE, _IN_WINDOWS, _UNIFORM = range(3)  # As a state saves them.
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


def _never() -> bool:
    return False


class Stream:
    """Loader explains the arguments. `is_worker` says whether the calling process is a loader's worker."""

    def __init__(
        self,
        snap: Snapshot,
        batch_size: int | None,
        *,
        shuffle: bool | str,
        seed: int,
        drop_remainder: bool,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
        segment_bytes: int | None = None,
        transform: Transform | None = None,
        hints: Mapping[Any, Any] | None = None,
        threads: int | None = None,
        is_worker: Callable[[], bool] = _never,
    ) -> None:
        if not isinstance(snap, Snapshot):
            raise TypeError(f"snap must be a Snapshot, from snapshot_io.open(), not {type(snap).__name__}")
        self.view = view = view_of(snap)
        if threads is not None:
            self.view = View(view.projection, integer("threads", threads, 1), view.order)
        self.yields_elements = batch_size is None
        self.batch_size = 1 if batch_size is None else integer("batch_size", batch_size, 1)
        self.shuffle = _shuffle_named(shuffle)
        self.transform = _checked_transform(transform)
        self._hints = checked_hints(hints)
        if self._hints and (transform is None or batch_size is None):
            raise ValueError("hints say how to batch what a transform returns, so they need transform and batch_size")
        self._seed = integer("seed", seed)
        self._division = (InTurns if self.shuffle == _UNIFORM else InPieces)(bool(drop_remainder))
        self._window_bytes = integer("window_bytes", window_bytes, 1)
        self._segment_bytes = None if segment_bytes is None else integer("segment_bytes", segment_bytes, 1)
        self._identity: Identity = {
            "snapshot": _view_key(view),
            "shuffle": self.shuffle,
            "seed": self._seed,
            "drop_remainder": int(bool(drop_remainder)),
            "window_bytes": self._window_bytes,
            "segment_bytes": self._segment_bytes,
        }
        self._mailbox = Mailbox(is_worker)
        self._bookmark = Bookmark(0)
        self._loaded_in_worker: Bookmark | None = None
        self._set_since_last_pass = False
        self._steps_in_last_leg: int | None = None
        if self.shuffle == _IN_WINDOWS and isinstance(view.order, Uniform):
            warnings.warn(
                "shuffle=True mixes within windows, and replaces this view's uniform shuffle. For a uniform order "
                'that is new in each epoch, pass shuffle="uniform".',
                stacklevel=3,
            )

    def independent_copy(self) -> "Stream":
        """One that shares only the view and the transform."""
        return copy.deepcopy(self, {id(self.view): self.view, id(self.transform): self.transform})

    def length(self, rank: Place) -> int:
        """The batches, or the single elements, that a rank gets in a whole epoch."""
        steps = self._division.batches(self.view.length(), Leg(rank.total, self.batch_size, 0), rank.number)
        return steps.elements_in(steps.length) if self.yields_elements else steps.length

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

    @property
    def pass_is_complete(self) -> bool:
        """Whether the latest pass has handed out its last batch."""
        (legs,) = self._bookmark.lanes.values()
        return legs[-1].steps_done == self._steps_in_last_leg

    def set_epoch(self, epoch: int) -> None:
        epoch = integer("epoch", epoch, 0)
        if epoch != self._mailbox.epoch:
            self._mailbox.epoch = epoch
            self._mailbox.post(None)
            self._bookmark = Bookmark(epoch)
        self._mailbox.epoch_was_set = True
        self._set_since_last_pass = True

    def forget_pass(self) -> None:
        """Let the state stand for the start of the epoch, where the next pass begins."""
        self._bookmark = Bookmark(self.epoch)

    def state(self) -> State:
        """How far this copy of the stream has got."""
        return self._bookmark.to_state(self._identity)

    def read(self, states: Sequence[State]) -> Bookmark:
        """What the states of one or more workers say, or ValueError if they aren't this stream's."""
        return read_states(states, self._identity)

    def load(self, states: Sequence[State], whatever_the_epoch: bool = False) -> None:
        """In the main process, let the next pass go on from the states of all the workers."""
        bookmark = self.read(states)
        just_set = self._set_since_last_pass and not self._mailbox.workers_have_begun
        if just_set and self._mailbox.epoch > bookmark.epoch and not whatever_the_epoch:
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
        self, rank: Place, worker: Place | None = None, counted_epoch: int | None = None, on_threads: bool = False
    ) -> Generator[Any, None, None]:
        """The numpy batches of one worker of one rank. `worker` is None in the main process.

        `counted_epoch` is the epoch according to a training loop that doesn't call `set_epoch`. `on_threads` lets a
        transform run ahead on the view's threads, for a caller that has no workers.
        """
        number, workers = worker or ALONE
        start = self._start_for(number, counted_epoch)
        if start.epoch != self._mailbox.epoch and counted_epoch is not None and not self._mailbox.epoch_was_set:
            self._mailbox.epoch = start.epoch
        self._mailbox.mark_read(number, workers)
        self._mailbox.workers_have_begun = worker is not None
        self._loaded_in_worker = None
        self._set_since_last_pass = False
        # A uniform epoch's steps are cut from all that is left, so a step of another size needs new lanes.
        keep_lanes = self.shuffle != _UNIFORM or start.has_only_steps_of(rank.total * self.batch_size)
        self._bookmark = bookmark = start.for_worker(number, workers, rank.total, self.batch_size, keep_lanes)
        (legs,) = bookmark.lanes.values()
        share = self._share(self.view.order, bookmark, rank)
        self._steps_in_last_leg = share.steps.length
        done = legs[-1].steps_done
        if done > share.steps.length:
            raise ValueError(f"This state counts {done} steps of {share.steps.length}. Load it as it was saved.")
        if self.transform is not None:
            positions = self._share(Positions(self.view.order), bookmark, rank).rest(done)
            threads = self.view.threads if on_threads else 1
            items = self._transformed(self.transform, share, done, positions, bookmark.epoch, threads)
        elif self.yields_elements:
            items = self._elements(share.rest(done))
        else:
            items = self._batches(share, done)
        return _counted(items, legs)

    def _start_for(self, worker: int, counted_epoch: int | None) -> Bookmark:
        loaded = self._loaded_in_worker
        if loaded is None and (posted := self._mailbox.unread(worker)) is not None:
            loaded = self.read([posted])
        if counted_epoch is None or self._mailbox.epoch_was_set:
            return loaded or Bookmark(self._mailbox.epoch)
        if loaded is not None and loaded.epoch >= counted_epoch:
            return loaded
        return Bookmark(counted_epoch)

    def _share(self, order: Order, bookmark: Bookmark, rank: Place) -> Share:
        key = derive_key(self._seed, "epoch", bookmark.epoch)
        if self.shuffle == _UNIFORM:
            order = Uniform(order, key)
        elif self.shuffle == _IN_WINDOWS:
            order = shuffled(order, key, self._window_bytes, self._segment_bytes)
        ((lane, legs),) = bookmark.lanes.items()
        return self._division.share(order, bookmark.stages, bookmark.workers, lane, legs, rank.number)

    def _elements(self, order: Order) -> Generator[Any, None, None]:
        yield from self.view.in_order(order).elements()

    def _transformed(
        self, transform: Transform, share: Share, steps_done: int, positions: Order, epoch: int, threads: int
    ) -> Generator[Any, None, None]:
        work = TransformedPass(self.view, transform, self._hints, derive_key(self._seed, "transform", epoch))
        with closing(self._elements(share.rest(steps_done))) as elements:
            if self.yields_elements:
                yield from map(work.element, elements, each_located(positions))
            else:
                yield from work.batches(elements, each_located(positions), share.steps.sizes(steps_done), threads)

    def _batches(self, share: Share, steps_done: int) -> Generator[Any, None, None]:
        steps = share.steps
        yield from self.view.in_order(share.between(steps_done, steps.full)).batches(steps.size)
        for step in range(max(steps_done, steps.full), steps.length):
            yield self.view.in_order(share.between(step, step + 1)).one_batch()


def _counted(batches: Generator[Any, None, None], legs: Lane) -> Generator[Any, None, None]:
    """The batches, each counted in the last leg as it is handed out."""
    ranks, batch_size, steps_done = legs[-1]
    with closing(batches):
        for batch in batches:
            steps_done += 1
            legs[-1] = Leg(ranks, batch_size, steps_done)
            yield batch


def _shuffle_named(shuffle: object) -> int:
    if not isinstance(shuffle, str):
        return _IN_WINDOWS if shuffle else _NO_SHUFFLE
    # Any text used to count as true, so those that mean it, as from a command line, still do.
    meanings = {"uniform": _UNIFORM, "true": _IN_WINDOWS, "yes": _IN_WINDOWS, "1": _IN_WINDOWS, "": _NO_SHUFFLE}
    if shuffle.lower() not in meanings:
        raise ValueError(f"shuffle must be True, False or 'uniform', not {shuffle!r}")
    return meanings[shuffle.lower()]


def _checked_transform(transform: Transform | None) -> Transform | None:
    try:
        if transform is not None:
            inspect.signature(transform, follow_wrapped=False).bind("element", "rng")
    except TypeError as error:
        raise TypeError(f"transform must be a function of two arguments, an element and an rng: {error}") from None
    except ValueError:
        pass  # A compiled function may not say what it takes.
    return transform


def _view_key(view: View) -> int:
    """A number that tells views apart, and fits in an int64."""
    order = view.order
    positions = np.linspace(0, order.length - 1, min(order.length, _SAMPLED_POSITIONS)).astype(np.int64)
    digest = [order.digest] if order.digest else []
    return derive_key(view.table.fingerprint, order.length, order.locate(positions).tolist(), *digest) >> 1
