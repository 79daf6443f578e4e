"""An iterable dataset that divides each epoch among ranks and workers, and resumes it exactly."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from snapshot_io._arguments import integer
from snapshot_io._order.base import Order, sliced
from snapshot_io._order.epochs import Epoch, Lane, Leg, Steps, steps_for
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffles import DEFAULT_WINDOW_BYTES, shuffled
from snapshot_io._reader.snapshot import Snapshot
from snapshot_io.torch._progress import Mailbox, Progress, read_state
from snapshot_io.torch._tensors import to_tensors


class SnapshotDataset(IterableDataset[Any]):
    """Batches of tensors for `DataLoader(dataset, batch_size=None)`.

    Over all workers and ranks each element comes once, and every rank gets the same number of batches. `rank` and
    `world_size` default to those of torch.distributed.
    """

    def __init__(
        self,
        snap: Snapshot,
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        *,
        drop_remainder: bool = False,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(snap, Snapshot):
            raise TypeError(f"snap must be a Snapshot, from snapshot_io.open(), not {type(snap).__name__}")
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither")
        self._snap = snap
        self._batch_size = integer("batch_size", batch_size, 1)
        self._given_ranks: tuple[int, int] | None = None
        if world_size is not None:
            self._given_ranks = integer("rank", rank, 0, integer("world_size", world_size, 1) - 1), world_size
        order = snap._order
        sample = order.locate(np.linspace(0, order.length - 1, min(order.length, 64)).astype(np.int64))
        self._identity = {
            "snapshot": derive_key(snap._source.fingerprint, order.length, sample.tolist()) >> 1,
            "shuffle": int(bool(shuffle)),
            "seed": integer("seed", seed),
            "drop_remainder": int(bool(drop_remainder)),
            "window_bytes": integer("window_bytes", window_bytes, 1),
        }
        self._mailbox = Mailbox()
        self._progress = Progress(0)
        self._loaded_in_worker: Progress | None = None
        self._epoch_is_newly_set = False

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        rank, ranks = self._ranks()
        return self.__dict__ | {"_given_ranks": (rank, ranks) if ranks > 1 else self._given_ranks}

    def _ranks(self) -> tuple[int, int]:
        if self._given_ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._given_ranks or (0, 1)

    def __len__(self) -> int:
        """The batches that each rank gets in a whole epoch."""
        drop_remainder = bool(self._identity["drop_remainder"])
        return steps_for(len(self._snap), self._ranks()[1], self._batch_size, drop_remainder).length

    @property
    def epoch(self) -> int:
        return self._mailbox.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's order. A state that was loaded for the same epoch still counts."""
        epoch = integer("epoch", epoch, 0)
        self._epoch_is_newly_set = True
        if epoch != self._mailbox.epoch:
            self._mailbox.epoch = epoch
            self._mailbox.post(None)
            self._progress = Progress(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the epoch has got, as a few integers. It is the same on every rank."""
        if get_worker_info() is None and self._mailbox.workers_have_begun:
            raise RuntimeError(
                "Only the loader knows which of its workers' batches have been used. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return self._progress.to_state(self._identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Let the next iteration go on from a state of this class, or of a StatefulDataLoader with any workers."""
        progress, in_worker = read_state(state, self._identity), get_worker_info() is not None
        # A StatefulDataLoader loads late, after the training loop may have moved on to a later epoch.
        newly_set = self._epoch_is_newly_set and not self._mailbox.workers_have_begun
        if self._mailbox.epoch > progress.epoch and (in_worker or newly_set):
            return
        if not in_worker and not progress.is_complete:
            raise ValueError(f"This is the state of one worker of {progress.workers}. Pass the whole loader's state.")
        self._mailbox.epoch = progress.epoch
        self._progress = progress
        if in_worker:
            self._loaded_in_worker = progress
        else:
            self._mailbox.workers_have_begun = False
            self._mailbox.post(progress.to_state(self._identity))

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        self._mailbox.workers_have_begun = info is not None
        self._epoch_is_newly_set = False
        posted = self._mailbox.collect(worker, workers)
        progress = self._loaded_in_worker or (read_state(posted, self._identity) if posted else Progress(self.epoch))
        self._loaded_in_worker = None
        rank, ranks = self._ranks()
        self._progress = progress = _own_lane(progress, worker, workers, Leg(ranks, self._batch_size, 0))
        ((lane, legs),) = progress.lanes.items()
        order = self._snap._order
        if self._identity["shuffle"]:
            order = shuffled(
                order, derive_key(self._identity["seed"], "epoch", progress.epoch), self._identity["window_bytes"]
            )
        epoch = Epoch(order, bool(self._identity["drop_remainder"]), progress.stages)
        return self._counted(self._batches(*epoch.share(workers, lane, legs, rank), legs[-1].steps_done), legs)

    @staticmethod
    def _counted(batches: Generator[Any, None, None], legs: Lane) -> Iterator[Any]:
        with closing(batches):
            for batch in batches:
                legs[-1] = legs[-1]._replace(steps_done=legs[-1].steps_done + 1)
                yield to_tensors(batch)

    def _batches(self, order: Order, steps: Steps, done: int) -> Generator[Any, None, None]:
        def view(first: int, last: int) -> Snapshot:
            return self._snap._in_order(sliced(order, range(steps.total(first), steps.total(last))))

        yield from view(done, steps.full).batches(steps.size)
        for step in range(max(done, steps.full), steps.length):
            yield view(step, step + 1).to_numpy()


def _own_lane(progress: Progress, worker: int, workers: int, fresh: Leg) -> Progress:
    """The progress with only the lane that this worker goes on with, whose last leg has the present layout."""
    stages, lanes = list(progress.stages), copy.deepcopy(progress.lanes)
    if progress.workers != workers:
        if not progress.is_complete:
            raise ValueError("To resume with another number of workers, pass the loader's state to the dataset.")
        stages += [[lanes[number] for number in range(progress.workers)]] if lanes else []
        number, legs = worker, [fresh]
    elif progress.is_complete:
        # A new loader asks worker 0 first, so that one takes the lane whose turn it was.
        done = [sum(leg.steps_done for leg in lanes[number]) for number in range(workers)]
        number = (done.index(min(done)) + worker) % workers
        legs = lanes[number]
    else:
        ((number, legs),) = lanes.items()
    if legs[-1][:2] != fresh[:2]:
        legs.append(fresh)
    return Progress(progress.epoch, stages, workers, {number: legs})
