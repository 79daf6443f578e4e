"""Loader: the public face of an EpochEngine, for programs with no framework or with any that takes numpy arrays."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from snapshot_io._loader.engine import EpochEngine, consumer_at, given_rank
from snapshot_io._loader.state import states_in
from snapshot_io._loader.transforms import Transform
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES
from snapshot_io._views.snapshot import Snapshot


class Loader:
    """Batches of numpy arrays, epoch after epoch. Each pass over it is a new epoch, even if the last was left early.

    Over all ranks each element comes once in an epoch, and every rank gets the same number of batches. With several
    ranks, a peek at only the first batch is no epoch, so one rank may take it alone.

    Args:
        snap: A snapshot, or any view of one.
        batch_size: The elements in each rank's batch. The last two batches of an epoch may be smaller. With None,
            single elements come instead, and one rank may get one more than another.
        shuffle: With True each epoch has its own order, which depends only on `seed` and the epoch. "uniform" draws
            it from all permutations, and then each step has the same elements for any ranks with the same total
            batch size. That reads each element at random, which is slower.
        seed: The seed of the shuffle and of the transform's generators. Use the same one on every rank.
        transform: A function of an element and a numpy Generator, which returns the element to batch. The generator
            depends only on the seed, the epoch and the element's position in `snap`. Several threads call it at once,
            unless it is seen to reuse what it returns.
        hints: Specs for some fields of what `transform` returns, as in `write`. Without one, a field that it has
            changed is batched as its values in that batch suggest.
        drop_remainder: Whether to leave out the elements that don't fill a batch on every rank.
        window_bytes: How much data the shuffle mixes at a time. The loader needs about four times as much memory.
        segment_bytes: The size of the runs of neighbours that the shuffle reads, as in `Snapshot.shuffle`.
        threads: How many threads read and transform. The default is the number that `snap` was opened with.
        rank: This process's number among those that share the data. It is needed in a process group of PyTorch or JAX.
        world_size: The number of those processes. Give it together with `rank`.

    Raises:
        TypeError: `snap` is not a Snapshot, a number is not an integer, or `transform` is not such a function.
        ValueError: A number is out of range, `shuffle` is another string, or `rank` or `world_size` is missing.

    Example:
        >>> snap = sio.write("a.snap", ({"x": i} for i in range(5)))
        >>> list(sio.Loader(snap, 3, transform=lambda element, rng: {"x": 10 * element["x"]}))
        [{'x': array([ 0, 10, 20])}, {'x': array([30, 40])}]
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
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank = given_rank(rank, world_size)
        consumer_at(self._rank)  # It is checked again for each pass, since the group may be set up later.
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
            threads=threads,
        )
        self._pass: object | None = None  # Stands for the pass under way, until an epoch or a state is chosen.

    def __copy__(self) -> "Loader":
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _engine=self._engine.independent_copy(), _pass=None)
        return copied

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        return self._engine.length(consumer_at(self._rank).rank)

    def __iter__(self) -> Iterator[Any]:
        """The batches of this rank in the next epoch, or in the rest of a loaded one."""
        batches = self._engine.begin_pass(consumer_at(self._rank), on_threads=True)
        own = self._pass = object()
        try:
            yield from batches
            if self._pass is own:
                self._engine.forget_pass()
        finally:
            if self._pass is own:
                self._pass = None

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one. It starts at 0."""
        return self._engine.next_pass.epoch if self._pass is None else self._engine.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it.

        Args:
            epoch: The epoch's number, from 0. A state that was loaded for the same epoch still counts.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative, or goes back from a loaded state.

        Example:
            >>> loader = sio.Loader(sio.write("a.snap", range(6)), 3, shuffle=True)
            >>> loader.set_epoch(7)
            >>> len(list(loader)), loader.epoch
            (2, 8)
        """
        self._engine.set_epoch(epoch)
        self._engine.forget_pass()
        self._pass = None

    def state_dict(self) -> dict[str, Any]:
        """The epoch and how many of its batches were handed out, as JSON can hold them. It is the same on every rank.

        After a finished pass it stands for the start of the next epoch, and after a `break` for the place of that.

        Example:
            >>> import json
            >>> text = json.dumps(sio.Loader(sio.write("a.snap", range(6)), 3).state_dict())
        """
        return self._engine.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next pass yield the rest of a saved epoch, with any ranks and batch size.

        Args:
            state: From `state_dict` on any one rank: a Loader's, a SnapshotDataset's, or that of a
                `StatefulDataLoader` around one.

        Raises:
            ValueError: It is no such state, or is from another snapshot or view, or was saved with another `shuffle`,
                `seed`, `drop_remainder`, `window_bytes` or `segment_bytes`.

        Example:
            >>> snap = sio.write("a.snap", range(6))
            >>> stopped, resumed = sio.Loader(snap, 3), sio.Loader(snap, 3)
            >>> next(iter(stopped))
            array([0, 1, 2])
            >>> resumed.load_state_dict(stopped.state_dict())
            >>> list(resumed)
            [array([3, 4, 5])]
        """
        if not (states := states_in(state)):
            raise ValueError("This is not the state of a Loader. Pass what its state_dict() returned.")
        self._engine.load(states, whatever_the_epoch=True)
        self._pass = None
