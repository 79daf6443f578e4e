"""The adapters for Accelerate, which the Hugging Face Trainer uses too, and for Lightning.

A loader from Accelerate's `prepare` differs from a plain one in three ways:

- It divides the batches among the processes itself. A dispatcher, which is the default, reads on the first process and
  sends the others their batches. With `dispatch_batches=False` every process reads, and a shard keeps every Nth batch.
- Before each pass it calls `set_epoch` with its own count of passes, which starts at 0 in every program and
  stands still after a `break`. The engine counts for itself, so that call only announces whose pass comes next.
- It reads one step ahead.

Accelerate's `GradientState` lists the loaders that have begun a pass and not finished it, which is how we find them.

The dataset's length depends on the division too, but may be asked for before any pass. So it is a guess: that of the
latest prepared loader, or else of a plain one. `prepare` gives a shard away by looking for the dataset's `generator`,
but nothing shows a dispatcher. Each pass checks the lengths that were given. `dispatch_batches` replaces the guess.

Lightning gives its epoch only to samplers, and an iterable dataset can't have one. Counting passes is not enough,
because a Trainer that resumes starts at a later epoch. So the package's entry points give each Trainer a callback.

A forked worker sees all this as its parent did. A spawned one gets its Supply with the dataset.
"""

import functools
import importlib
import importlib.metadata
import operator
import sys
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert, get_worker_info

from snapshot_io._columns import nests
from snapshot_io._loader.engine import EpochEngine, consumer_at, processes_in_group
from snapshot_io._loader.state import ALONE, DISPATCHED, Consumer, Member, State, states_in
from snapshot_io.torch._batches import to_tensors

_LEAVE_IT_OUT = "Leave the loader out of accelerator.prepare: a SnapshotDataset divides the work among ranks itself."
_OWN_DATASET = "Give each loader a SnapshotDataset of its own."
_ONE_BATCH = (
    "A SnapshotDataset yields whole batches, so give it the batch size, and give the DataLoader batch_size=1 and "
    "collate_fn=operator.itemgetter(0). In the Trainer these are per_device_train_batch_size and data_collator."
)

_begun: "weakref.WeakSet[Any]" = weakref.WeakSet()  # The prepared loaders that have made a pass.
_marks: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()  # As of their latest `set_epoch`.
_trainers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Lightning's, while they run.


class Supply(NamedTuple):
    """The consumer for which a dataset yields batches, and how many times it yields each."""

    consumer: Consumer
    copies: int = 1
    refusal: str | None = None  # Why no pass can be made now.


def _holds(holder: Any, dataset: object, depth: int = 8) -> bool:
    """Whether this is the dataset, or has it among nested loaders, iterable datasets, lists and dicts."""
    if holder is dataset:
        return True
    if isinstance(holder, DataLoader):
        holder = [holder.dataset]
    elif isinstance(holder, IterableDataset):
        holder = vars(holder)
    if isinstance(holder, Mapping):
        holder = list(holder.values())
    return bool(depth) and isinstance(holder, list | tuple) and any(_holds(each, dataset, depth - 1) for each in holder)


def _prepared_loaders() -> list[Any]:
    """The loaders of Accelerate that are in a pass, or were left in one. The latest comes last."""
    if "accelerate" not in sys.modules:
        return []
    loaders = importlib.import_module("accelerate.state").GradientState().dataloader_references
    return [loader for loader in loaders if loader is not None]


def _mark(loader: Any) -> object:
    """A value that tells a loader's own call of `set_epoch`, at the start of a pass, from a user's call after that."""
    # Each pass lists it once more, and a finished one unlists it. We see that when the next asks for our length, which
    # it doesn't with drop_last.
    return _prepared_loaders().count(loader), loader.drop_last and loader.iteration


def _forget_finished_passes() -> None:
    for loader in set(_marks) - set(_prepared_loaders()):
        del _marks[loader]


class _Division(NamedTuple):
    """The way in which a prepared loader divides its dataset."""

    dataset: Any
    rank: Member
    dispatches: bool
    splits_batches: bool


def _division_of(loader: Any) -> _Division:
    module, shard = importlib.import_module("accelerate.data_loader"), loader.dataset
    if isinstance(loader, module.DataLoaderDispatcher):
        state = importlib.import_module("accelerate.state").PartialState()
        return _Division(loader.dataset, Member(state.process_index, state.num_processes), True, loader.split_batches)
    if isinstance(shard, module.IterableDatasetShard):
        return _Division(shard.dataset, Member(shard.process_index, shard.num_processes), False, shard.split_batches)
    return _Division(loader.dataset, ALONE, False, False)


class _Call(NamedTuple):
    """A call of `set_epoch` that may be a prepared loader's own. If another comes before a pass, it was the user's."""

    epoch: int
    serial: int  # The engine's at that time.


class _Announced(NamedTuple):
    """The supply for the pass that a prepared loader has announced."""

    supply: Supply
    serial: int | None  # The engine's until that pass begins. None in the loader's workers, which serve no other.


class AccelerateAdapter:
    """A dataset's side of the loaders that Accelerate has prepared: its share of the work, and exact resumes."""

    def __init__(self, engine: EpochEngine, given: Member | None, dispatch_batches: bool | None) -> None:
        self._engine = engine
        self._given = given
        self._told = None if dispatch_batches is None else bool(dispatch_batches)
        self._dispatches = self._told  # What the length assumes. None stands for a plain loader.
        self._lengths: set[int] = set()  # Those that were given out before the latest.
        self._latest_length: int | None = None
        self._announced: _Announced | None = None
        self._has_choice = False  # Whether `set_epoch` or a state has chosen since a prepared loader's last pass.
        self._has_skipped = False  # Whether the latest pass was that of `skip_first_batches`.
        self._held: _Call | None = None
        self._beginning: weakref.ref[Any] | None = None  # The loader that is about to iterate over the dataset.
        self._loader: weakref.ref[Any] | None = None  # The one whose pass the engine's state counts.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_beginning": None, "_loader": None}

    def for_copy(self, engine: EpochEngine) -> "AccelerateAdapter":
        return AccelerateAdapter(engine, self._given, self._told)

    @property
    def _rank(self) -> Member | None:
        if self._given is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            return Member(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return self._given

    @property
    def _leaves_dividing(self) -> bool:
        """Whether the dataset expects Accelerate to divide its batches."""
        return self._dispatches is not None and max(processes_in_group(), (self._given or ALONE).total) > 1

    @property
    def _yields_copies(self) -> bool:
        return self._dispatches is False and self._given != ALONE and not self._engine.yields_elements

    @property
    def _is_chosen(self) -> bool:
        return self._has_choice and self._engine.is_unused_in_main

    @property
    def announced(self) -> Supply | None:
        """The supply of the next pass, if that is a prepared loader's."""
        supply, serial = self._announced or (None, None)
        return supply if serial in (None, self._engine.serial) else None

    def supply(self, dataset: object) -> Supply:
        """What gives each process its share, in a pass that wasn't announced."""
        loaders = _prepared_loaders()
        if self._told is not None and self._leaves_dividing:
            supply = self._undivided()
        else:
            peek = 2 if any(_holds(loader, dataset) for loader in loaders) else 1
            supply = Supply(consumer_at(self._rank)._replace(peek=peek, groups=self._engine.yields_elements))
        return supply._replace(refusal=self._refusal(dataset, loaders, supply))

    def _undivided(self) -> Supply:
        """What gives each process its share after Accelerate's division."""
        if self._yields_copies:
            # So a process reads only its share, and the shard has no uneven end to fill with repeats.
            consumer = consumer_at(self._rank)._replace(peek=2)
            return Supply(consumer, consumer.rank.total)
        return Supply(Consumer(is_dispatcher=True) if self._dispatches else Consumer(peek=1, groups=True))

    def expect_shard(self) -> None:
        if self._told is None:
            # The lengths so far can't be those of the loader that is being made.
            self._dispatches, self._lengths, self._latest_length = False, set(), None

    def length(self, supply: Supply) -> int:
        """The length to give out, which is that of `supply` unless a prepared loader is expected."""
        _forget_finished_passes()
        if self._latest_length is not None:
            self._lengths.add(self._latest_length)
        self._latest_length = self._length_of(self._undivided() if self._leaves_dividing else supply)
        return self._latest_length

    def _length_of(self, supply: Supply) -> int:
        return self._engine.length(supply.consumer.rank) * supply.copies

    def _wrong_length(self, supply: Supply, fix: str) -> str | None:
        for length in {*self._lengths, self._latest_length} - {None, self._length_of(supply)}:
            return (
                f"This SnapshotDataset gave its length as {length} before it could see how this loader divides it "
                f"among the processes, and for this loader it is {self._length_of(supply)}. {fix}"
            )
        return None

    def _refusal(self, dataset: object, loaders: list[Any], supply: Supply) -> str | None:
        """Why the data wouldn't be divided exactly once, with these loaders under way."""
        is_told = self._told is not None and self._leaves_dividing
        divisions = [_division_of(each) for each in loaders]
        # A loader whose announced pass has begun isn't making this one.
        possible = [_division_of(each) for each in loaders if is_told or _marks.get(each) != _mark(each)]
        own = [each for each in possible if each.rank.total > 1 and _holds(each.dataset, dataset)]
        # The latest one's dataset may read ours in a way that can't be seen.
        unknown = [each for each in divisions[-1:] if each.rank.total > 1 and _may_wrap(each.dataset, dataset)]
        if is_told:
            if own or unknown:
                return self._mismatch(dataset, (own or unknown)[-1])
            return (
                "This SnapshotDataset has dispatch_batches, so it leaves it to Accelerate to divide the batches. Read "
                "it only through a loader from accelerator.prepare, or leave dispatch_batches out."
            )
        if own:
            return _tell(own[-1]) if self._told is None else self._mismatch(dataset, own[-1])
        if unknown and self._given is None:
            return (
                f"Accelerate is dividing a {type(unknown[-1].dataset).__name__} among the processes. If that reads "
                f"this SnapshotDataset, pass dispatch_batches={unknown[-1].dispatches} to the SnapshotDataset. If it "
                "doesn't, pass rank and world_size."
            )
        return self._wrong_length(supply, _OWN_DATASET) if self._leaves_dividing else None

    def _mismatch(self, dataset: object, division: _Division) -> str | None:
        number, total = division.rank
        divides = f"Accelerate divides this loader's batches among {total} processes"
        if self._given is not None and self._given.total not in (1, total):
            return f"{divides}, but its SnapshotDataset has world_size={self._given.total}. {_LEAVE_IT_OUT}"
        if self._dispatches != division.dispatches:
            return _tell(division)
        if self._yields_copies and division.dataset is not dataset:
            return f"{divides}. Since another dataset wraps the SnapshotDataset, give that rank=0 and world_size=1."
        if not self._leaves_dividing or (self._yields_copies and self._rank != division.rank):
            return (
                f"{divides}. Give its SnapshotDataset the same place, which here is rank={number}, world_size={total}."
            )
        return None

    def note_load(self) -> None:
        self._has_choice, self._loader = True, None

    def note_pass(self, announced: Supply | None) -> None:
        self._announced = _Announced(announced, None) if announced and get_worker_info() else None
        self._loader, self._beginning = self._beginning, None

    def set_epoch(self, dataset: object, epoch: int) -> None:
        """Act on a call of the dataset's `set_epoch`, whoever made it."""
        _forget_finished_passes()
        held, self._held = self._held, None
        if held is not None and held.serial == self._engine.serial:
            self._choose(held.epoch)
        loader = next(reversed(_prepared_loaders()), None)
        passes_it_on = _holds(loader, dataset) and hasattr(_division_of(loader).dataset, "set_epoch")
        if loader is None or not passes_it_on or epoch != loader.iteration:
            self._choose(epoch)
            return
        is_first = loader not in _begun
        _begun.add(loader)
        division = _division_of(loader)
        adopts = self._told is None and division.dataset is dataset and division.rank.total > 1
        if adopts:
            self._dispatches = division.dispatches
        self._begin_pass(dataset, loader, is_first)
        if adopts:
            self._announce(loader, division)
        if not is_first:  # A loader that was left early is still on the list.
            self._held = _Call(epoch, self._engine.serial)

    def _announce(self, loader: Any, division: _Division) -> None:
        supply = self._undivided()
        if _marks.get(loader) == _mark(loader):
            refusal = f"This pass can't be told from one of a prepared loader that is unfinished. {_OWN_DATASET}"
            supply = supply._replace(refusal=refusal)
        else:
            _marks[loader] = _mark(loader)
            if not loader.drop_last:
                self._latest_length = None  # The loader has just asked for it, and makes no use of it.
            fix = f"Pass dispatch_batches={division.dispatches} to the SnapshotDataset."
            if wrong := self._wrong_length(supply, fix):
                raise ValueError(wrong)
        self._announced = _Announced(supply, self._engine.serial)

    def _choose(self, epoch: int) -> None:
        if epoch != self._engine.epoch:
            self._loader = None
        self._engine.set_epoch(epoch)
        self._has_choice, self._beginning = True, None

    def _begin_pass(self, dataset: object, loader: Any, is_first: bool) -> None:
        is_stateful, is_chosen, division = loader.use_stateful_dataloader, self._is_chosen, _division_of(loader)
        if division.rank.total > 1:
            if refusal := self._mismatch(dataset, division):
                raise ValueError(refusal)
            if division.dataset is dataset:
                _check_division(self._engine, loader, division, self._yields_copies)
        if is_first:
            # `prepare` makes an iterator for a stateful loader, which was refused, has missed a choice or used it up.
            if is_stateful and (self._leaves_dividing or is_chosen or self._has_skipped):
                loader.load_state_dict({})
            if is_stateful and self._has_skipped:
                loader.base_dataloader.next_iter_state = None  # The skipping loader has resumed in its place.
            if is_chosen and (is_stateful or loader.skip_batches):
                self._engine.choose_again()
            elif is_stateful and self._told is None and self._leaves_dividing and loader.num_workers:
                self._engine.set_epoch(self._engine.epoch)  # Its workers have read ahead in that one.
            if loader.skip_batches:
                self._check_skipping()
        if is_stateful and loader.next_iter_state is not None:
            self._resume_stateful(loader, division, loader.next_iter_state)
        self._loader = self._beginning = weakref.ref(loader)
        self._has_choice, self._has_skipped = False, bool(loader.skip_batches)

    def _check_skipping(self) -> None:
        if self._engine.is_about_to_resume:
            raise ValueError(
                "This SnapshotDataset goes on from a loaded state, and Accelerate would skip batches on top of that. "
                "Don't load the state if you resume with skip_first_batches, with the Trainer's resume_from_checkpoint "
                "or with the loader's own state."
            )
        if not self._is_chosen and (self._engine.shuffle or self._engine.transform):
            raise ValueError(
                "Accelerate skips the batches that were used, but doesn't tell the SnapshotDataset of which epoch. "
                "Call loader.set_epoch(epoch) before each epoch, and resume in a new loader."
            )

    def _resume_stateful(self, loader: Any, division: _Division, saved: State) -> None:
        engine, states = self._engine, [state | {DISPATCHED: 0} for state in states_in(saved)]
        if not states:  # The shard hides the dataset from the loader, which reads the used batches again.
            self._check_skipping()
        if not saved["_iterator_finished"]:
            if division.dispatches and division.rank.total > 1:
                raise ValueError(
                    "Accelerate's dispatching loader can't resume a SnapshotDataset within an epoch, because its state "
                    f"counts batches that were only read ahead. {_LEAVE_IT_OUT}"
                )
            return
        if states:
            finished = engine.read(states).epoch
            if not self._is_chosen:
                engine.load([engine.state_at(finished + 1)], whatever_the_epoch=True)
            elif engine.epoch == finished and not division.dispatches:
                engine.load(states)  # An empty pass finishes the epoch. A dispatcher can't make one.
            elif engine.epoch <= finished:
                raise ValueError(
                    f"This loader's state is from the end of epoch {finished}, so epoch {engine.epoch} would come "
                    "again. Count on from the next epoch, or leave set_epoch out."
                )
        loader.base_dataloader.next_iter_state = None

    def check_not_ahead(self, dataset: object) -> None:
        """For when the dataset is asked for its state, and not by its own stateful loader."""
        if self._loader is None:
            return
        if (loader := self._loader()) is not None:
            division = _division_of(loader)
            if loader.end_of_dataloader and not (division.dispatches and division.rank.total > 1):
                return
            if loader.use_stateful_dataloader and division.dataset is not dataset:
                return  # That loader asks through a dataset which wraps ours.
        raise RuntimeError(
            "Accelerate's loader reads ahead, so this SnapshotDataset's state doesn't say which batches were used. "
            f"{_LEAVE_IT_OUT} Or save the epoch and the number of steps, and resume with loader.set_epoch and "
            "accelerator.skip_first_batches."
        )


def _tell(division: _Division) -> str:
    return (
        f"Accelerate divides this loader's batches among {division.rank.total} processes, and its SnapshotDataset has "
        f"to know that, or elements would be left out. Pass dispatch_batches={division.dispatches} to the "
        "SnapshotDataset."
    )


def _may_wrap(other: object, dataset: object) -> bool:
    return isinstance(other, IterableDataset) and not isinstance(other, type(dataset))


def _check_division(engine: EpochEngine, loader: Any, division: _Division, yields_copies: bool) -> None:
    """Refuse the settings with which Accelerate would drop or repeat elements, or fail without saying why."""
    if engine.yields_elements:
        _check_elements(engine, loader, division)
        return
    if division.dispatches:
        _check_sendable(engine, loader)
    elif loader.batch_size is None or (yields_copies and (loader.batch_size > 1 or division.splits_batches)):
        raise ValueError(f"With dispatch_batches=False, Accelerate must take one batch at a time. {_ONE_BATCH}")
    batches_at_once = loader.batch_size or 1
    if batches_at_once > 1 and loader.num_workers > 1:
        raise ValueError(f"Accelerate would drop the last elements of each of this loader's workers. {_ONE_BATCH}")
    if division.dispatches and division.splits_batches and batches_at_once * engine.batch_size % division.rank.total:
        raise ValueError(
            f"With split_batches=True, Accelerate would drop elements of every batch. Give the SnapshotDataset a "
            f"batch_size that is a multiple of {division.rank.total}, not {engine.batch_size}."
        )


def _check_elements(engine: EpochEngine, loader: Any, division: _Division) -> None:
    if loader.batch_size is None:
        raise ValueError("Accelerate divides batches, so give the DataLoader or its SnapshotDataset a batch_size.")
    batches_in_step = 1 if division.splits_batches else division.rank.total
    is_even = engine.length(ALONE) % (max(1, loader.num_workers) * batches_in_step * loader.batch_size) == 0
    if loader.num_workers > 1 and not loader.drop_last and (engine.is_about_to_resume or not is_even):
        raise ValueError(
            "The single elements of a SnapshotDataset don't fill whole steps in each of this loader's workers, so "
            "Accelerate would drop or repeat the last few of each. Use at most one worker, give the batch size to the "
            "dataset, or pass drop_last=True."
        )


def _check_sendable(engine: EpochEngine, dispatcher: Any) -> None:
    """Left to itself, a dispatcher fails on the first process alone, and the others wait for it."""
    collate = dispatcher.collate_fn
    if engine.transform is not None or not (collate is default_convert or isinstance(collate, operator.itemgetter)):
        return  # The user's code may make tensors of them.
    for path, field in nests.leaves(to_tensors(engine.view.projection.empty_batch())):
        if not isinstance(field, torch.Tensor):
            raise ValueError(
                f"Accelerate's dispatching loader sends only tensors of one shape, which {nests.field_name(path)} of "
                f"this SnapshotDataset is not. Set dispatch_batches=False. {_ONE_BATCH} Or select() the other fields, "
                "or pad this one to a fixed length in a transform."
            )


def lightning_callback(package: str = "lightning.pytorch") -> Any:
    """A callback that lists its Trainer while that runs. Lightning calls this through the package's entry point."""
    base: Any = importlib.import_module(package).Callback

    class SnapshotEpochs(base):  # type: ignore[misc]
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            _trainers.add(trainer)

        def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
            _trainers.discard(trainer)

        def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
            _trainers.discard(trainer)

        def __reduce__(self) -> tuple[Any, ...]:
            return lightning_callback, (package,)

    return SnapshotEpochs()


def pytorch_lightning_callback() -> Any:
    return lightning_callback("pytorch_lightning")


@functools.cache
def _has_entry_point(package: str) -> bool:
    return "snapshot_io" in importlib.metadata.entry_points(group=f"{package}.callbacks_factory").names


def unseen_trainer(engine: EpochEngine) -> str | None:
    """Why no pass can be made, if a Trainer that lacks our callback may be running, and its epoch would matter."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        base = getattr(sys.modules.get(package), "LightningModule", None)
        may_train = base is not None and base.__subclasses__()  # A Trainer needs a model.
        needs_epoch = (engine.shuffle or engine.transform) and not engine.next_pass.is_own_count
        if may_train and needs_epoch and not _has_entry_point(package):
            return (
                "This SnapshotDataset can't see the epoch of a Lightning Trainer, so a resumed run would repeat its "
                "orders. snapshot_io's entry points are not registered: install it again with pip, even if it is "
                "editable or on PYTHONPATH. If no Trainer reads this dataset, you can call set_epoch on it first."
            )
    return None


def under_lightning(dataset: object, plain: Consumer) -> Consumer:
    """The loop of a Trainer, if one is running on the dataset. It makes every pass on all ranks, so none is a peek."""
    for trainer in _trainers:
        if trainer.training and _holds(trainer.train_dataloader, dataset):
            return plain._replace(peek=0, epoch=_training_epoch(trainer.fit_loop))
        if _holds([trainer.val_dataloaders, trainer.test_dataloaders, trainer.predict_dataloaders], dataset):
            return plain._replace(peek=0, epoch=None)
    return plain


def _training_epoch(fit_loop: Any) -> int:
    """The count that Lightning gives to samplers, for the epoch in which it will use the iterator that it is making."""
    epochs, batches = fit_loop.epoch_progress.total, fit_loop.epoch_loop.batch_progress
    saved_within_epoch = epochs.processed < epochs.started
    saved_at_batch_end = batches.total.completed < batches.total.processed
    # After an epoch's last batch, it makes the iterator first and then counts the epoch as finished.
    moves_on = fit_loop.restarting and batches.is_last_batch and saved_within_epoch and saved_at_batch_end
    return int(fit_loop.epoch_progress.current.processed) + bool(moves_on)
