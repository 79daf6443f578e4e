"""An iterable dataset that divides each epoch among ranks and workers, and resumes it exactly."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info

from snapshot_io._loader.engine import EpochEngine, given_rank, processes_in_group, refused
from snapshot_io._loader.state import DISPATCHED, Member, states_in
from snapshot_io._loader.transforms import Transform
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES
from snapshot_io._views.snapshot import Snapshot
from snapshot_io.torch._batches import to_tensors
from snapshot_io.torch._frameworks import AccelerateAdapter, Supply, under_lightning, unseen_trainer


class SnapshotDataset(IterableDataset[Any]):
    """Batches of tensors for `DataLoader(dataset, batch_size=None)`. Each pass is a new epoch, as with a `Loader`.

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
        dispatch_batches: The value of Accelerate's setting of this name, which is True unless you have changed it.
            On several processes, it is needed if a dispatching loader's length is asked for before its first pass, as
            the Hugging Face Trainer does, or if another dataset wraps this one in a prepared loader.

    Raises:
        TypeError: `snap` is not a Snapshot, a number is not an integer, or `transform` is not such a function.
        ValueError: A number is out of range, `shuffle` is another string, or `rank` or `world_size` is missing.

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
        dispatch_batches: bool | None = None,
    ) -> None:
        self._engine = EpochEngine(
            snap,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            transform=transform,
            hints=hints,
            drop_remainder=drop_remainder,
            window_bytes=window_bytes,
            segment_bytes=segment_bytes,
            worker=_worker,
        )
        self._accelerate = AccelerateAdapter(self._engine, given_rank(rank, world_size), dispatch_batches)
        self._supply_in_parent: Supply | None = None
        self._is_dispatched = False
        self._loader_is_saving = False

    def __copy__(self) -> "SnapshotDataset":
        copied, engine = object.__new__(type(self)), self._engine.independent_copy()
        vars(copied).update(vars(self), _engine=engine, _accelerate=self._accelerate.for_copy(engine))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has neither the process group to ask, nor the frameworks.
        return vars(self) | {"_supply_in_parent": self._supply()}

    def __len__(self) -> int:
        """The batches, or the single elements, that this rank gets in a whole epoch."""
        return self._accelerate.length(self._supply())

    @property
    def generator(self) -> None:
        """None, since the seed decides the order. Accelerate looks for this when it is about to shard the dataset."""
        self._accelerate.expect_shard()

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or the one that `set_epoch` or a state has chosen since. It starts at 0."""
        return self._engine.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, also in persistent workers. Later passes count on from it.

        Args:
            epoch: The epoch's number, from 0. A state that was loaded for the same epoch still counts.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative, or goes back from a loaded state.

        Example:
            >>> dataset = SnapshotDataset(sio.write("a.snap", range(6)), batch_size=3, shuffle=True)
            >>> for epoch in range(dataset.epoch, 2):
            ...     dataset.set_epoch(epoch)
            ...     print(sorted(torch.cat(list(dataset)).tolist()))
            [0, 1, 2, 3, 4, 5]
            [0, 1, 2, 3, 4, 5]
        """
        self._accelerate.set_epoch(self, epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the epoch has got, as a few integers that JSON can hold. It is the same on every rank.

        Raises:
            RuntimeError: Workers or a loader prepared by Accelerate read ahead. Save the state of a
                `StatefulDataLoader` instead.

        Example:
            >>> dataset = SnapshotDataset(sio.write("a.snap", range(6)), batch_size=3)
            >>> torch.save({"data": dataset.state_dict()}, "checkpoint.pt")
        """
        is_for_loader, self._loader_is_saving = self._loader_is_saving, False
        if _worker() is None and not is_for_loader:
            if self._engine.workers_have_begun:
                raise RuntimeError(
                    "Only the loader knows which of its workers' batches have been used. "
                    "Use torchdata's StatefulDataLoader, and save its state_dict()."
                )
            self._accelerate.check_not_ahead(self)
        state = self._engine.state()
        return state | ({DISPATCHED: 1} if self._is_dispatched and state["lanes"] else {})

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
        self._engine.load(states)
        self._is_dispatched = False
        self._accelerate.note_load()

    def __iter__(self) -> Iterator[Any]:
        """The batches of this rank and worker in the next epoch, or in the rest of a loaded one."""
        announced = self._accelerate.announced
        consumer, copies, refusal = announced or self._supply()
        batches = self._engine.begin_pass(consumer) if refusal is None else refused(ValueError(refusal))
        self._accelerate.note_pass(announced)
        self._is_dispatched = consumer.is_dispatcher
        if not self._engine.yields_elements:
            batches = (each for batch in batches for each in [to_tensors(batch)] * copies)
        return _Iterator(batches, self._note_saving)

    def _note_saving(self) -> None:
        self._loader_is_saving = True

    def _supply(self) -> Supply:
        supply = self._supply_in_parent
        if supply is None or processes_in_group() > 1:
            supply = self._accelerate.supply(self)
        refusal = supply.refusal or unseen_trainer(self._engine)
        return Supply(under_lightning(self, supply.consumer), supply.copies, refusal)


class _Iterator(Iterator[Any]):
    """The iterator of a pass. A stateful loader asks it for a state just before the dataset, and a user doesn't."""

    def __init__(self, batches: Generator[Any, None, None], on_saving: Callable[[], None]) -> None:
        self._batches = batches
        self.close = batches.close
        self.state_dict = on_saving

    def __next__(self) -> Any:
        return next(self._batches)

    def load_state_dict(self, state: None) -> None:
        """The dataset has the whole state."""


def _worker() -> Member | None:
    info = get_worker_info()
    return None if info is None else Member(info.id, info.num_workers)
