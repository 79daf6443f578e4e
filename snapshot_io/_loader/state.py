"""A loader's state: its saved form, which never changes, and the record of which epoch a pass is and how far it got."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from snapshot_io._base.arguments import integer
from snapshot_io._loader.division import Lane, Stage, StepCount, dealt_to
from snapshot_io._loader.identity import Saved, ViewIdentity

State = dict[str, Any]
Identity = dict[str, Any]  # What must be the same for a state to be loaded. A None is not saved.
_MARKER = "snapshot_io"
_STATE_VERSION = 1
DISPATCHED = "dispatched"  # The key that marks a state which counts batches that were only read ahead.
_PREFETCHED = 2  # The batches that a DataLoader asks each worker for in advance, by default.
_MAX_PEEKS = 3


@dataclass
class LoaderState:
    """A position in an epoch: the finished stages, and the lanes of the current one.

    A worker's state has only its own lane.
    """

    epoch: int
    stages: list[Stage] = field(default_factory=list)
    workers: int = 0
    lanes: dict[int, Lane] = field(default_factory=dict)
    earlier: Saved | None = None  # Stands for the view that the epoch began on, if the snapshot has grown since.

    @property
    def has_every_lane(self) -> bool:
        return len(self.lanes) == self.workers

    def has_only_steps_of(self, size: int) -> bool:
        """Whether every step of the current stage has been planned to take `size` elements over all ranks."""
        return all(count.ranks * count.batch_size == size for counts in self.lanes.values() for count in counts)

    def for_worker(self, worker: int, workers: int, ranks: int, batch_size: int, keep_lanes: bool) -> "LoaderState":
        """The state of only the lane that this worker continues, whose last count has these ranks and batch size.

        Without `keep_lanes`, a new stage begins if it can, even with as many workers as before.
        """
        stages = list(self.stages)
        if workers == self.workers and (keep_lanes or not self.has_every_lane):
            number = self._lane_for(worker)
            counts = list(self.lanes[number])
        elif self.has_every_lane:
            if self.lanes:
                stages.append([self.lanes[number] for number in range(self.workers)])
            number, counts = worker, []
        else:
            raise ValueError("To resume with another number of workers, pass the loader's state to the dataset.")
        if not counts or (counts[-1].ranks, counts[-1].batch_size) != (ranks, batch_size):
            counts.append(StepCount(ranks, batch_size, steps_done=0))
        return LoaderState(self.epoch, stages, workers, {number: counts}, self.earlier)

    def _lane_for(self, worker: int) -> int:
        if not self.has_every_lane:
            (own,) = self.lanes
            return own
        # A new loader asks worker 0 first, so that one takes the lane whose turn it was.
        steps_done = [sum(count.steps_done for count in self.lanes[number]) for number in range(self.workers)]
        next_in_turn = steps_done.index(min(steps_done))
        return (next_in_turn + worker) % self.workers

    def to_state(self, identity: Identity) -> State:
        if self.earlier is not None:
            identity = identity | {"snapshot": list(self.earlier) if len(self.earlier) > 1 else self.earlier[0]}
        return {
            _MARKER: _STATE_VERSION,
            **{name: copy(value) for name, value in identity.items() if value is not None},
            "epoch": self.epoch,
            "stages": [[_as_lists(lane) for lane in stage] for stage in self.stages],
            "workers": self.workers,
            "lanes": [[number, _as_lists(lane)] for number, lane in self.lanes.items()],
        }


def states_in(saved: Any) -> list[State]:
    """A state itself, or those in the state of torchdata's StatefulDataLoader, which holds one for each worker."""
    if isinstance(saved, Mapping):
        if _MARKER in saved:
            return [dict(saved)]
        if saved.get("_steps_since_snapshot"):
            raise ValueError("The loader's state is older than its last batch. Use snapshot_every_n_steps=1.")
        saved = list(saved.values())
    if isinstance(saved, list | tuple):
        return [state for item in saved for state in states_in(item)]
    return []


def read_states(states: Sequence[State], identity: Identity, view: ViewIdentity) -> LoaderState:
    """One LoaderState from the states that one or more workers had at the same step."""
    merged, *others = [_read_state(state, identity, view) for state in states]
    for other in others:
        same_stage = replace(other, lanes={}) == replace(merged, lanes={})
        in_both = other.lanes.keys() & merged.lanes.keys()
        if not same_stage or any(other.lanes[number] != merged.lanes[number] for number in in_both):
            raise ValueError("These states were saved at different steps. Pass those of one step, from any one rank.")
        merged.lanes.update(other.lanes)
    return merged


def _read_state(state: State, identity: Identity, view: ViewIdentity) -> LoaderState:
    if state[_MARKER] != _STATE_VERSION:
        raise ValueError("This state is from a newer snapshot_io. Upgrade it.")
    if state.get(DISPATCHED):
        raise ValueError(
            "This state is from Accelerate's dispatching loader, and counts batches that were only read ahead. Resume "
            "with loader.set_epoch(epoch) and accelerator.skip_first_batches."
        )
    earlier = view.earlier(state.get("snapshot"))
    for name, value in identity.items():
        if name != "snapshot" and state.get(name) != value:
            raise ValueError(
                f"This state is from a loader with another {name}, so it can't say what is left. "
                "Start the epoch afresh."
            )
    try:
        stages = [[_as_lane(lane) for lane in stage] for stage in state["stages"]]
        lanes = {_saved_integer(number): _as_lane(lane) for number, lane in state["lanes"]}
        epoch, workers = _saved_integer(state["epoch"]), _saved_integer(state["workers"])
        # An epoch that hasn't begun gets all the elements.
        return LoaderState(epoch, stages, workers, lanes, earlier if lanes else None)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"This state has been changed since it was saved ({error!r}). Load it as it was.") from None


def _saved_integer(saved: Any) -> int:
    # A checkpoint library may give back arrays in place of the integers.
    return integer("a count", saved, 0)


def _as_lists(lane: Lane) -> list[list[int]]:
    return [list(count) for count in lane]


def _as_lane(saved: list[list[int]]) -> Lane:
    return [StepCount(*map(_saved_integer, count)) for count in saved]


class Member(NamedTuple):
    """One of several processes: a rank among the ranks, or a worker among a loader's workers."""

    number: int
    total: int


ALONE = Member(0, 1)


class Consumer(NamedTuple):
    """The loop that takes the batches, as far as the engine has to know it."""

    rank: Member = ALONE
    peek: int = 0  # The items that a peek at one batch takes, or 0 if it never peeks.
    is_alone: bool = False  # Whether there is no other rank that a peek could leave behind.
    groups: bool = False  # Whether it may make each batch of several items, so that a peek can take more.
    is_dispatcher: bool = False  # Whether it divides the batches among ranks, which works only if short ones come last.
    epoch: int | None = None  # Its own count, if it keeps one and doesn't call `set_epoch`.


class Extent(IntEnum):
    """The measure of how far a pass has got. The worker that has got furthest speaks for all."""

    UNUSED = 0
    PEEK = 1
    UNCLEAR = 2
    EPOCH = 3


# From the number of items that a worker has been asked for to the extent of its pass. Asking after the last counts too.
Milestones = dict[int, Extent]


class Pass(NamedTuple):
    """One iteration over a loader: where it begins, and how far it has got.

    What `set_epoch` or a loaded state has chosen is recorded as a pass that is still unused.
    """

    epoch: int = 0
    is_set: bool = False  # Whether `set_epoch` chose this very pass.
    is_loaded: bool = False  # Whether it begins from the state in the channel.
    is_empty_choice: bool = False  # Whether that state has nothing left of the epoch that `set_epoch` had chosen.
    is_own_count: bool = False  # Whether a consumer's count of epochs has been overruled for good.
    earliest: int = 0  # After a loaded state, the earliest epoch that `set_epoch` may choose.
    peeks: int = 0  # The peeks in a row that came before it.
    extent: int = Extent.UNUSED

    def following(self) -> "Pass":
        """The next pass, which is unclear if this one is."""
        if self.extent == Extent.EPOCH:
            earliest = self.epoch + 2 if self.is_empty_choice else self.earliest
            return Pass(self.epoch + 1, is_own_count=self.is_own_count, earliest=earliest)
        if self.extent == Extent.PEEK:
            return self._replace(peeks=self.peeks + 1, extent=Extent.UNUSED)
        return self


def milestones(start: Pass, consumer: Consumer, worker: Member | None, items: int, in_doubt: Extent) -> Milestones:
    """The milestones of a worker with `items` to give. `in_doubt` is for a pass that may or may not be a peek."""
    if not consumer.peek or (consumer.is_alone and not (start.is_loaded and items > consumer.peek)):
        return {1: Extent.EPOCH}
    number, workers = worker or ALONE
    ahead = 0 if worker is None else _PREFETCHED
    beyond_peek = dealt_to(number, workers, consumer.peek) + ahead + 1
    is_epoch_at = max(items, beyond_peek)
    if not consumer.groups:
        # Timing lets ranks differ by up to `ahead`. With this gap, no pass is a peek on one and an epoch on another.
        is_epoch_at = min(is_epoch_at, beyond_peek + ahead)
    if number == 0:
        is_epoch_at = min(is_epoch_at, items + 1)  # An epoch can be shorter than what a peek reads ahead.
    first = Extent.PEEK if start.peeks + 1 < _MAX_PEEKS else in_doubt
    return {1: first, beyond_peek: in_doubt, is_epoch_at: Extent.EPOCH}


def milestones_if_discarded(items: int) -> Milestones:
    """The milestones of a pass that the loader may drop unused, after its workers have read ahead."""
    return {max(items, _PREFETCHED + 1): Extent.EPOCH}
