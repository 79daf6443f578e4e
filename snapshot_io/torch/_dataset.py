"""An iterable dataset that divides each epoch among ranks and workers, and resumes it exactly."""

import copy
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal

import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from snapshot_io._order.shuffles import DEFAULT_WINDOW_BYTES
from snapshot_io._stream.bookmarks import states_in
from snapshot_io._stream.stream import ALONE, Place, Stream, given_rank
from snapshot_io._stream.transforms import Transform
from snapshot_io._views.snapshot import Snapshot
from snapshot_io.torch import _accelerate, _lightning
from snapshot_io.torch._accelerate import PassCounter, Supply
from snapshot_io.torch._tensors import to_tensors


class SnapshotDataset(IterableDataset[Any]):
    """Batches of tensors for `DataLoader(dataset, batch_size=None)`.

    Over all workers and ranks each element comes once in an epoch, and every rank gets the same number of batches. All
    ranks must use the same number of workers. A batch has the structure of an element. Numbers arrive as tensors, or
    as a `TensorVarLen` where their shapes vary, and strings and other objects as lists. A nullable field is a
    `TensorNullable`, and a list field a `TensorList`.

    Args:
        snap: A snapshot, or any view of one.
        batch_size: The elements in each rank's batch. The last two batches of an epoch may be smaller. With None,
            single elements come as the snapshot gives them, and one rank may get one more than another.
        shuffle: With True each epoch has its own order, which depends only on `seed` and the epoch. "uniform" draws
            it from all permutations, and then each step has the same elements for any ranks and workers with the same
            total batch size. That reads each element at random, which is slower.
        seed: The seed of the shuffle and of the transform's generators. Use the same one on every rank.
        transform: A function of an element and a numpy Generator, which returns the element to batch. The generator
            depends only on the seed, the epoch and the element's position in `snap`. The workers call it.
        hints: Specs for some fields of what `transform` returns, as in `write`. Without one, a field that it has
            changed is batched as its values in that batch suggest.
        drop_remainder: Whether to leave out the elements that don't fill a batch on every rank.
        window_bytes: How much data the shuffle mixes at a time. A worker needs about four times as much memory.
        segment_bytes: The size of the runs of neighbours that the shuffle reads, as in `Snapshot.shuffle`.
        rank: This process's number among those that share the data. By default that of torch.distributed.
        world_size: The number of those processes. Give it together with `rank`.

    Raises:
        TypeError: `snap` is not a Snapshot, a number is not an integer, or `transform` is not such a function.
        ValueError: A number is out of range, `shuffle` is unknown, or only one of `rank` and `world_size` is given.

    Example:
        >>> snap = sio.write("a.snap", ({"x": i} for i in range(6)))
        >>> dataset = SnapshotDataset(snap, batch_size=3)
        >>> list(torch.utils.data.DataLoader(dataset, batch_size=None))
        [{'x': tensor([0, 1, 2])}, {'x': tensor([3, 4, 5])}]
    """

    def __init__(
        self,
        snap: Snapshot,
        batch_size: int | None = 1,
        shuffle: bool | Literal["uniform"] = False,
        seed: int = 0,
        *,
        transform: Transform | None = None,
        hints: Mapping[Any, Any] | None = None,
        drop_remainder: bool = False,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
        segment_bytes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._given_rank = given_rank(rank, world_size)
        self._stream = Stream(
            snap,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            transform=transform,
            hints=hints,
            drop_remainder=drop_remainder,
            window_bytes=window_bytes,
            segment_bytes=segment_bytes,
            is_worker=_is_worker,
        )
        self._passes = PassCounter()
        self._rank_in_parent: Place | None = None
        self._next_epoch_in_worker: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has neither the process group to ask, nor the frameworks on its call stack.
        prepared, rank = _accelerate.supply_for(self, self._stream, self._given_rank), self._own_rank()
        return self.__dict__ | {
            "_given_rank": self._given_rank if prepared is None else prepared.rank,
            "_rank_in_parent": None if rank == ALONE else rank,
            "_next_epoch_in_worker": _lightning.training_epoch(),
            "_stream": copy.copy(self._stream),  # So that even a shallow copy counts its own batches.
        }

    def __len__(self) -> int:
        """The batches, or the single elements, that this rank gets in a whole epoch."""
        supply = self._supply()
        return self._stream.length(supply.rank) * supply.copies

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch`, a loaded state or the training framework has last chosen. It starts at 0."""
        return self._stream.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iteration, also in persistent workers.

        Call it on every rank before each epoch; without it the same order comes again. Lightning's Trainer, the
        Hugging Face Trainer and a loader prepared by Accelerate move on to the next epoch by themselves.

        Args:
            epoch: The epoch's number, from 0. A state that was loaded for the same epoch still counts.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative.

        Example:
            >>> dataset = SnapshotDataset(sio.write("a.snap", range(6)), batch_size=3, shuffle=True)
            >>> for epoch in range(dataset.epoch, 2):
            ...     dataset.set_epoch(epoch)
            ...     print(sorted(torch.cat(list(dataset)).tolist()))
            [0, 1, 2, 3, 4, 5]
            [0, 1, 2, 3, 4, 5]
        """
        self._passes.set_epoch(self, self._stream, epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the epoch has got, as a few integers that JSON can hold. It is the same on every rank.

        Raises:
            RuntimeError: The epoch is being read by workers. Save the state of a `StatefulDataLoader` instead.

        Example:
            >>> dataset = SnapshotDataset(sio.write("a.snap", range(6)), batch_size=3)
            >>> torch.save({"data": dataset.state_dict()}, "checkpoint.pt")
        """
        if not _is_worker():
            if self._stream.workers_have_begun:
                raise RuntimeError(
                    "Only the loader knows which of its workers' batches have been used. "
                    "Use torchdata's StatefulDataLoader, and save its state_dict()."
                )
            self._passes.warn_if_read_ahead()
        return self._stream.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Let the next iteration yield the rest of a saved epoch, with any ranks, workers and batch size.

        The state is ignored if `set_epoch` has chosen a later epoch since the last iteration began.

        Args:
            state: From `state_dict` on any one rank: this class's, that of a `StatefulDataLoader` around it, or a
                `Loader`'s.

        Raises:
            ValueError: It is no such state, or is from another snapshot or view, or from a dataset with another
                `shuffle`, `seed`, `drop_remainder`, `window_bytes` or `segment_bytes`.

        Example:
            >>> snap = sio.write("a.snap", range(6))
            >>> stopped, resumed = SnapshotDataset(snap, batch_size=3), SnapshotDataset(snap, batch_size=3)
            >>> next(iter(stopped))
            tensor([0, 1, 2])
            >>> resumed.load_state_dict(stopped.state_dict())
            >>> list(resumed)
            [tensor([3, 4, 5])]
        """
        if not (states := states_in(state)):
            raise ValueError("This is not the state of a SnapshotDataset, or of a StatefulDataLoader around one.")
        if not _is_worker():
            self._stream.load(states)
            self._passes.note_load()
        else:
            self._stream.load_in_worker(states)

    def __iter__(self) -> Iterator[Any]:
        """The batches of this rank and worker, from a loaded state or else from the start of the epoch."""
        info = get_worker_info()
        worker = None if info is None else Place(info.id, info.num_workers)
        counted_epoch = _lightning.training_epoch()
        if worker is not None and self._next_epoch_in_worker is not None:
            counted_epoch = self._next_epoch_in_worker
        if self._stream.shuffle and not self._stream.epoch_was_set and _lightning.fabric_is_iterating():
            warnings.warn(_lightning.FABRIC_ADVICE, stacklevel=2)
        supply = self._supply()
        batches = self._stream.begin_pass(supply.rank, worker, counted_epoch)
        self._passes.note_pass()
        if worker is not None and counted_epoch is not None:
            # A persistent worker can't see Lightning's count move on, so it keeps its own.
            self._next_epoch_in_worker = self._stream.state()["epoch"] + 1
        return batches if self._stream.yields_elements else _as_tensors(batches, supply.copies)

    def _supply(self) -> Supply:
        return _accelerate.supply_for(self, self._stream, self._given_rank) or Supply(self._own_rank())

    def _own_rank(self) -> Place:
        known = self._given_rank or self._rank_in_parent
        if known is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            return Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return known or ALONE


def _is_worker() -> bool:
    return get_worker_info() is not None


def _as_tensors(batches: Generator[Any, None, None], copies: int) -> Iterator[Any]:
    with closing(batches):
        for batch in batches:
            yield from [to_tensors(batch)] * copies
