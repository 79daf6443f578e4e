"""EpochEngine: a view's batches, epoch after epoch, divided among ranks and workers, and resumable with other numbers.

Theory of operation
===================

An epoch's order depends only on the view, the seed and the epoch's number. So a state needs no list of elements: it
says how the order was divided and how many steps were taken, and division.py works out what is left. An epoch
that began before an append is finished on the elements that it began with, which identity.py works out.

    step   One batch on every rank.
    pass   One iteration: a whole epoch, or the rest of one.
    lane   One worker's part of an epoch. Worker 2 has the same lane on every rank, and each rank takes a share of it.
           Ranks go in step, so one StepCount says what is left of a lane on all of them. If the number of ranks or
           the batch size changes, the rest of the lane is shared out anew, and the lane gets a further StepCount.
    stage  Work with one number of workers. If that changes, the rests of all the lanes are joined and cut into new
           lanes. That takes the state of every lane, while a further StepCount takes only that of its own.

A windowed shuffle gives each lane and share one piece of the order, and a uniform one deals its steps out in turn. A
transform needs each element's position in the view, so the same arithmetic runs a second time, on positions.

Each worker is a process with a copy of the engine, and counts only its own lane. Workers read ahead, so only their
loader knows which batches were used, and it keeps each worker's state as of that batch. A state that is loaded in the
main process must have every lane, and each worker picks its own from it. One that is loaded in a worker is its alone.

Which epoch a pass gets
-----------------------

Each pass is a new epoch, however the last one ended, unless `set_epoch` or a loaded state has chosen for it. All copies
of the engine record their passes in a WorkerChannel, and the next pass follows from the latest record.

Ranks never talk, so one that peeks at a batch on its own would be an epoch ahead for good. With several ranks, the
extent of a pass therefore decides what follows it. With one, every pass that was asked for a batch is an epoch, apart
from a peek at a loaded state, which would cost the rest of that epoch.

    extent    the pass was asked for                                  the next pass
    unused    nothing                                                 begins where this one did
    peek      one batch, and what a loader reads ahead of that        begins where this one did
    unclear   a little more, or it is the third peek in a row         is refused until the epoch is chosen
    epoch     more than that, or everything                           is the next epoch

Four rules say who chooses:

- `set_epoch` keeps a loaded state of the same epoch, and drops one of an earlier epoch.
- It refuses to go back from a loaded state, since that is a loop which has begun to count from 0 again.
- A stateful loader hands a state over only when a pass begins, which is after the training loop's `set_epoch`. So a
  state is ignored if `set_epoch` has just chosen a later epoch. If the state is of a finished pass, that loader drops
  the pass that it has begun and begins another, so the first must not use up the choice. If the choice was
  the finished epoch itself, the second pass is the next epoch, and `set_epoch` refuses to choose that one again.
- Some training loops count epochs but never call `set_epoch`. Their count comes with each pass, and stands in for
  `set_epoch` until that is first called, or until a state is ahead of it. A state that is behind it is ignored.
"""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.arguments import integer
from snapshot_io._loader.division import ContiguousDivision, Lane, RoundRobinDivision, Share, StepCount
from snapshot_io._loader.identity import ViewIdentity
from snapshot_io._loader.state import (
    ALONE,
    Consumer,
    Extent,
    Identity,
    LoaderState,
    Member,
    Milestones,
    Pass,
    State,
    milestones,
    milestones_if_discarded,
    read_states,
)
from snapshot_io._loader.transforms import Transform, TransformedPass, each_located
from snapshot_io._loader.workers import WorkerChannel
from snapshot_io._order.base import Order, Positions
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES, Uniform, shuffled
from snapshot_io._schema.schema import checked_hints
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import View

_NO_SHUFFLE, _IN_WINDOWS, _UNIFORM = range(3)  # As a state saves them.
_UNCLEAR = (
    "The last pass over epoch {} was left so early that it may have been only a look at a batch, so it is unclear "
    "where the next begins. Call set_epoch(epoch) on every rank before each pass. To take one batch at a time, keep "
    "one iterator. If you have loaded a state, load it after looking at batches."
)


def _no_worker() -> None:
    return None


class EpochEngine:
    """The source of one loader's passes, which counts its epochs and keeps its state.

    Loader explains the arguments. `worker` says which of a loader's workers the calling process is, if any.
    """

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
        worker: Callable[[], Member | None] = _no_worker,
    ) -> None:
        if not isinstance(snap, Snapshot):
            raise TypeError(f"snap must be a Snapshot, from snapshot_io.open(), not {type(snap).__name__}")
        self.view = view = view_of(snap)
        if threads is not None:
            self.view = View(view.projection, integer("threads", threads, 1), view.order, view.lineage)
        self.yields_elements = batch_size is None
        self.batch_size = 1 if batch_size is None else integer("batch_size", batch_size, 1)
        self.shuffle = _shuffle_named(shuffle)
        self.transform = _checked_transform(transform)
        self._hints = checked_hints(hints)
        if self._hints and (transform is None or batch_size is None):
            raise ValueError("hints say how to batch what a transform returns, so they need transform and batch_size")
        self._seed = integer("seed", seed)
        self._division = (RoundRobinDivision if self.shuffle == _UNIFORM else ContiguousDivision)(bool(drop_remainder))
        self._window_bytes = integer("window_bytes", window_bytes, 1)
        self._segment_bytes = None if segment_bytes is None else integer("segment_bytes", segment_bytes, 1)
        self._view_identity = ViewIdentity(view)
        self._identity: Identity = {
            "snapshot": self._view_identity.saved,
            "shuffle": self.shuffle,
            "seed": self._seed,
            "drop_remainder": int(bool(drop_remainder)),
            "window_bytes": self._window_bytes,
            "segment_bytes": self._segment_bytes,
        }
        self._channel = WorkerChannel(worker)
        self._state = LoaderState(0)
        self._may_be_discarded = False  # Whether a finished state came too late for the next pass.
        if self.shuffle == _IN_WINDOWS and isinstance(view.order, Uniform):
            warnings.warn(
                "shuffle=True mixes within windows, and replaces this view's uniform shuffle. For a uniform order "
                'that is new in each epoch, pass shuffle="uniform".',
                stacklevel=3,
            )

    def independent_copy(self) -> "EpochEngine":
        """An engine that shares only the view and the transform."""
        return copy.deepcopy(self, {id(own): own for own in (self.view, self._view_identity, self.transform)})

    def length(self, rank: Member) -> int:
        """The batches, or the single elements, that a rank gets in a whole epoch."""
        steps = self._division.batches(self.view.length(), StepCount(rank.total, self.batch_size, 0), rank.number)
        return steps.elements_in(steps.length) if self.yields_elements else steps.length

    @property
    def epoch(self) -> int:
        """The epoch of the last pass that was begun or chosen."""
        return self._channel.latest().record.epoch

    @property
    def next_pass(self) -> Pass:
        return self._channel.latest().record.following()

    @property
    def serial(self) -> int:
        """A number that grows whenever a pass is begun or chosen."""
        return self._channel.latest().serial

    @property
    def is_unused_in_main(self) -> bool:
        """Whether the main process has read nothing of the pass that it chose or began last."""
        return self._channel.latest_in_main.extent == Extent.UNUSED

    @property
    def workers_have_begun(self) -> bool:
        """Whether the latest pass is in workers, so that the state in the main process says nothing about it."""
        return self._channel.latest().loader_id != 0

    @property
    def is_about_to_resume(self) -> bool:
        """Whether the next pass begins from a state within an epoch."""
        return bool(self.next_pass.is_loaded and self.read([self._channel.state]).lanes)

    def set_epoch(self, epoch: int) -> None:
        epoch = integer("epoch", epoch, 0)
        latest = self._channel.latest().record
        start = latest.following()
        keeps_state = start.is_loaded and start.epoch == epoch
        if epoch < latest.earliest and not keeps_state:
            raise ValueError(
                f"set_epoch({epoch}) goes back from a loaded state, so orders that were trained on would come "
                "again. Count the epochs on from the saved one, or from the next if its loop had ended, or leave "
                "set_epoch out. To start afresh, or under the Hugging Face Trainer, which resumes by itself, use a "
                "new loader that has loaded no state."
            )
        if epoch != self._state.epoch or (self.workers_have_begun and not keeps_state):
            self._state = LoaderState(epoch)
        self._channel.choose(
            Pass(epoch, is_set=True, is_loaded=keeps_state, is_own_count=True, earliest=epoch if keeps_state else 0)
        )

    def choose_again(self) -> None:
        """Give the next pass what the main process chose last, even if workers have used that since."""
        self._channel.choose(self._channel.latest_in_main._replace(extent=Extent.UNUSED))

    def forget_pass(self) -> None:
        """Let the state stand for the point where the next pass begins."""
        self._state = self._state_of(self.next_pass)

    def _state_of(self, start: Pass) -> LoaderState:
        return self.read([self._channel.state]) if start.is_loaded else LoaderState(start.epoch)

    def state(self) -> State:
        """How far this copy of the engine has got."""
        return self._state.to_state(self._identity)

    def state_at(self, epoch: int) -> State:
        """The state at the start of an epoch."""
        return LoaderState(epoch).to_state(self._identity)

    def read(self, states: Sequence[State]) -> LoaderState:
        """What the states of one or more workers say, or ValueError if they aren't this engine's."""
        return read_states(states, self._identity, self._view_identity)

    def load(self, states: Sequence[State], whatever_the_epoch: bool = False) -> None:
        """Let the next pass resume from the states of all the workers or, in a worker, from its own."""
        state, start = self.read(states), self.next_pass
        if start.is_set and start.epoch > state.epoch and not whatever_the_epoch:
            self._may_be_discarded = self._channel.worker() is not None and self._is_finished(state)
            return
        if not state.has_every_lane and not self._channel.worker():
            raise ValueError(f"This is the state of one worker of {state.workers}. Pass the whole loader's state.")
        # A loop that is behind the state must not come to the state's own epoch next.
        earliest = state.epoch + (start.is_set and start.epoch < state.epoch)
        is_empty_choice = start.is_set and start.epoch == state.epoch and self._is_finished(state)
        loaded = Pass(state.epoch, is_loaded=True, is_empty_choice=is_empty_choice, is_own_count=start.is_own_count)
        self._channel.choose(loaded._replace(earliest=earliest), state.to_state(self._identity))
        self._state = state

    def begin_pass(self, consumer: Consumer, on_threads: bool = False) -> Generator[Any, None, None]:
        """The numpy batches of the calling worker, on one rank.

        `on_threads` lets a transform run ahead on the view's threads, for a caller that has no workers.
        """
        rank, worker, latest = consumer.rank, self._channel.worker(), self._channel.latest()
        start = latest.record.following()
        # A persistent worker knows only the count from when it was started.
        if consumer.epoch is not None and not (start.is_own_count or self._channel.has_begun_in_worker):
            if start.is_loaded and start.epoch >= consumer.epoch:
                start = start._replace(is_own_count=start.epoch > consumer.epoch)
            else:
                start = Pass(consumer.epoch)
        self._state = state = self._lane_at(start, consumer, worker or ALONE)
        (counts,) = state.lanes.values()
        order = self._view_identity.order(state.earlier)
        share = self._share(order, state, rank)
        done = counts[-1].steps_done
        if done > share.steps.length:
            raise ValueError(f"This state counts {done} steps of {share.steps.length}. Load it as it was saved.")
        extents = self._milestones(start, consumer, share, done)
        reach = self._channel.begin(latest, start)
        if start.extent == Extent.UNCLEAR:
            return refused(RuntimeError(_UNCLEAR.format(start.epoch)))
        if start.is_loaded and done and self._is_over(share, done):
            reach(Extent.EPOCH)  # A stateful loader may not ask it for anything.
        if consumer.is_dispatcher:
            reach(Extent.EPOCH)  # It reads on the first process only, and the others must count the same epochs.
        if self.transform is not None:
            positions = self._share(Positions(order), state, rank).rest(done)
            threads = self.view.threads if on_threads else 1
            items = self._transformed(self.transform, share, done, positions, state.epoch, threads)
        elif self.yields_elements:
            items = self._elements(share.rest(done))
        else:
            items = self._batches(share, done)
        return _counted(items, counts, extents, reach)

    def _lane_at(self, start: Pass, consumer: Consumer, worker: Member) -> LoaderState:
        state, ranks = self._state_of(start), consumer.rank.total
        # A uniform epoch's steps are cut from all that is left, so a step of another size needs new lanes.
        keep_lanes = self.shuffle != _UNIFORM or state.has_only_steps_of(ranks * self.batch_size)
        if consumer.is_dispatcher and worker.total > 1:
            keep_lanes = False  # Each of the old ones may end in a short batch.
        return state.for_worker(*worker, ranks, self.batch_size, keep_lanes)

    def _milestones(self, start: Pass, consumer: Consumer, share: Share, done: int) -> Milestones:
        items = share.rest(done).length if self.yields_elements else share.steps.length - done
        if self._may_be_discarded:
            self._may_be_discarded = False
            return milestones_if_discarded(items)
        # Without a shuffle, ranks in different epochs still divide the elements rightly.
        in_doubt = Extent.UNCLEAR if (self.shuffle or done) and not consumer.is_alone else Extent.EPOCH
        worker, is_own = self._channel.worker(), bool(done and self._channel.state_is_own)
        if worker and is_own and consumer.is_alone:
            worker = worker._replace(number=0)  # Its loader goes on in turn, so any worker may be asked first.
        extents = milestones(start, consumer, worker, items, in_doubt)
        if is_own:
            extents[1] = max(extents[1], Extent.UNCLEAR)  # The loader hands its state over only once.
        return extents

    def _is_finished(self, state: LoaderState) -> bool:
        """Whether this is the state of a single lane, of which nothing is left."""
        if len(state.lanes) != 1:
            return False
        (counts,) = state.lanes.values()
        share = self._share(self._view_identity.order(state.earlier), state, ALONE)
        return self._is_over(share, counts[-1].steps_done)

    def _is_over(self, share: Share, steps_done: int) -> bool:
        # With single elements, some ranks have no part in the last step.
        return steps_done >= (share.steps.full if self.yields_elements else share.steps.length)

    def _share(self, order: Order, state: LoaderState, rank: Member) -> Share:
        key = derive_key(self._seed, "epoch", state.epoch)
        if self.shuffle == _UNIFORM:
            order = Uniform(order, key)
        elif self.shuffle == _IN_WINDOWS:
            order = shuffled(order, key, self._window_bytes, self._segment_bytes)
        ((lane, counts),) = state.lanes.items()
        return self._division.share(order, state.stages, state.workers, lane, counts, rank.number)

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
        steps, view = share.steps, self.view.in_order(share.rest(steps_done))
        with closing(view.batches(steps.size, sizes=filter(None, steps.sizes(steps_done)))) as batches:
            for size in steps.sizes(steps_done):
                yield next(batches) if size else view.projection.empty_batch()


def _counted(
    batches: Generator[Any, None, None], counts: Lane, extents: Milestones, reach: Callable[[Extent], None]
) -> Generator[Any, None, None]:
    """The batches, each added to the last of `counts` as it is handed out."""
    ranks, batch_size, steps_done = counts[-1]
    with closing(batches):
        if 1 in extents:
            reach(extents[1])
        for handed_out, batch in enumerate(batches, start=1):
            counts[-1] = StepCount(ranks, batch_size, steps_done + handed_out)
            yield batch
            if handed_out + 1 in extents:
                reach(extents[handed_out + 1])


def refused(error: Exception) -> Generator[Any, None, None]:
    """A pass that raises only when it is read, because a persistent worker dies of an error in `__iter__`."""
    yield from ()
    raise error


def given_rank(rank: int | None, world_size: int | None) -> Member | None:
    """The rank that a user's two arguments name, if they were given."""
    if (rank is None) != (world_size is None):
        raise ValueError("Give both rank and world_size, or neither")
    if world_size is None:
        return None
    world_size = integer("world_size", world_size, 1)
    return Member(integer("rank", rank, 0, world_size - 1), world_size)


def processes_in_group() -> int:
    """The size of the process group that this program has set up in PyTorch or JAX, or 1. It imports neither."""
    torch: Any = sys.modules.get("torch.distributed")
    jax: Any = sys.modules.get("jax")
    if hasattr(torch, "is_initialized") and torch.is_initialized():
        return int(torch.get_world_size())
    # Without a group, counting the processes would start JAX's backend, after which none can be set up.
    if hasattr(getattr(jax, "distributed", None), "is_initialized") and jax.distributed.is_initialized():
        return int(jax.process_count())
    return 1


def consumer_at(rank: Member | None) -> Consumer:
    """A plain loop on that rank. Without a rank, the process must be alone."""
    processes = processes_in_group()
    if rank is None and processes > 1:
        raise ValueError(
            f"This process is one of {processes} in a group, and all of them would get the same batches. Pass rank and "
            "world_size, such as torch.distributed.get_rank() and get_world_size(), or jax.process_index() and "
            "process_count(). To read all the data in this process, pass rank=0 and world_size=1."
        )
    rank = rank or ALONE
    return Consumer(rank, peek=1, is_alone=max(processes, rank.total) == 1)


def _shuffle_named(shuffle: object) -> int:
    if not isinstance(shuffle, str | bytes):
        return _IN_WINDOWS if shuffle else _NO_SHUFFLE
    if not isinstance(shuffle, str) or shuffle != "uniform":
        raise ValueError(f"shuffle must be True, False or 'uniform', not the string {shuffle!r}")
    return _UNIFORM


def _checked_transform(transform: Transform | None) -> Transform | None:
    try:
        if transform is not None:
            inspect.signature(transform, follow_wrapped=False).bind("element", "rng")
    except TypeError as error:
        raise TypeError(f"transform must be a function of two arguments, an element and an rng: {error}") from None
    except ValueError:
        pass  # A compiled function may not say what it takes.
    return transform
