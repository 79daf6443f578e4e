"""Support for the loaders from Accelerate's `prepare`, which the Hugging Face Trainer uses too.

Such a loader differs from a plain one in three ways:

- It divides the batches among the processes itself. A dispatcher, which is the default, reads on the first process and
  sends the others their batches. With `dispatch_batches=False` every process reads, and a shard keeps every Nth batch.
- Before each pass it calls `set_epoch` with its own count of passes, which starts at 0 in every program and
  stands still after a `break`. The engine counts for itself, so that call only serves to check the settings.
- It reads one step ahead.
"""

import operator
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_convert

from snapshot_io._columns import nests
from snapshot_io._loader.engine import EpochEngine
from snapshot_io._loader.state import ALONE, DISPATCHED, Consumer, Member, State, states_in
from snapshot_io.torch._callers import frames_in
from snapshot_io.torch._tensors import to_tensors

_LOADERS = "accelerate.data_loader"
_LEAVE_IT_OUT = "Leave the loader out of accelerator.prepare: a SnapshotDataset divides the work among ranks itself."
_ONE_BATCH = (
    "A SnapshotDataset yields whole batches, so give it the batch size, and give the DataLoader batch_size=1 and "
    "collate_fn=operator.itemgetter(0). In the Trainer these are per_device_train_batch_size and data_collator."
)

_begun: "weakref.WeakSet[Any]" = weakref.WeakSet()  # The prepared loaders that have made a pass.


class Supply(NamedTuple):
    """The consumer for which a dataset yields batches, and how many times it yields each."""

    consumer: Consumer
    copies: int = 1


def is_calling() -> bool:
    return bool(frames_in(_LOADERS))


def supply_for(dataset: object, engine: EpochEngine, given: Member | None) -> Supply | None:
    """What gives each process its share after Accelerate's own division, or None if Accelerate isn't dividing."""
    for frame in frames_in(_LOADERS):
        caller: Any = frame.f_locals.get("self")
        processes = _divides_among(caller)
        if processes == 1:
            continue
        if given is not None and given.total not in (1, processes):
            raise ValueError(
                f"Accelerate divides this loader's batches among {processes} processes, but its SnapshotDataset has "
                f"world_size={given.total}, so elements would be left out. {_LEAVE_IT_OUT}"
            )
        if _is(caller, "DataLoaderDispatcher"):
            return Supply(Consumer(is_dispatcher=True))
        if given != ALONE and _keeps_every_nth(caller, dataset) and not engine.yields_elements:
            # So a process reads only its share, and the shard has no uneven end to fill with repeats.
            return Supply(Consumer(Member(caller.process_index, processes), peek=2), copies=processes)
        return Supply(Consumer(peek=1, groups=True))
    return None


def _is(value: object, class_name: str) -> bool:
    # Not isinstance, because Accelerate's loaders disguise their __class__.
    return issubclass(type(value), getattr(sys.modules[_LOADERS], class_name))


def _divides_among(caller: Any) -> int:
    if _is(caller, "IterableDatasetShard"):
        return int(caller.num_processes)
    if _is(caller, "DataLoaderDispatcher"):
        return int(sys.modules[_LOADERS].PartialState().num_processes)
    return 1


def _keeps_every_nth(shard: Any, dataset: object) -> bool:
    return bool(shard.dataset is dataset and shard.batch_size == 1 and not shard.split_batches)


def _processes_of(loader: Any) -> int:
    return max(_divides_among(loader), _divides_among(loader.dataset))


def _loader_beginning_a_pass() -> Any:
    """The prepared loader whose `__iter__` is calling its own `set_epoch`, or None."""
    frames = frames_in(_LOADERS)
    for frame in frames:
        caller = frame.f_back
        if frame.f_code.co_name == "set_epoch" and caller in frames and caller.f_code.co_name == "__iter__":
            return caller.f_locals["self"]
    return None


def _trainer_is_setting_the_epoch() -> bool:
    trainer = frames_in("transformers.trainer")
    return any(frame.f_code.co_name == "set_epoch" and frame.f_back in trainer for frame in frames_in(_LOADERS))


class PreparedPasses:
    """A dataset's record of the passes of prepared loaders, which keeps their resumes exact."""

    def __init__(self) -> None:
        self._is_chosen = False  # Whether `set_epoch` or a state has chosen the next pass.
        self._ahead_of_trainer = 0  # How many epochs the user's choice was past the Trainer's count.
        self._has_skipped = False  # Whether the latest pass was that of `skip_first_batches`.
        self._loader: weakref.ref[Any] | None = None  # The one whose pass the engine's state counts.

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loader": None}

    def note_load(self) -> None:
        if not is_calling():
            self._is_chosen, self._loader = True, None

    def note_pass(self) -> None:
        if not is_calling():
            self._is_chosen, self._loader = False, None

    def set_epoch(self, dataset: object, engine: EpochEngine, epoch: int) -> None:
        """Act on a call of the dataset's `set_epoch`, whoever made it."""
        if (loader := _loader_beginning_a_pass()) is not None:
            self._begin_pass(dataset, engine, loader)
            return
        if _trainer_is_setting_the_epoch():
            if self._is_chosen:
                # A Trainer restores its count from its checkpoint, so that count may rightly be past the user's choice.
                self._ahead_of_trainer = max(0, engine.epoch - epoch)
            epoch += self._ahead_of_trainer
        if epoch != engine.epoch:
            self._loader = None
        engine.set_epoch(epoch)
        self._is_chosen = True

    def _begin_pass(self, dataset: object, engine: EpochEngine, loader: Any) -> None:
        is_stateful = getattr(loader, "use_stateful_dataloader", False)
        if loader not in _begun:
            _begun.add(loader)
            # `prepare` makes an iterator for a stateful loader, which has missed a choice or has used it up.
            if is_stateful and (self._is_chosen or self._has_skipped):
                loader.load_state_dict({})
            if is_stateful and self._has_skipped:
                loader.base_dataloader.next_iter_state = None  # The skipping loader has resumed in its place.
            if self._is_chosen and (is_stateful or loader.skip_batches):
                engine.choose_again()
        _check_division(dataset, engine, loader)
        if loader.skip_batches:
            self._check_skipping(engine)
        if is_stateful and loader.next_iter_state is not None:
            self._resume_stateful(engine, loader, loader.next_iter_state)
        self._loader = weakref.ref(loader)
        self._is_chosen, self._has_skipped = False, bool(loader.skip_batches)

    def _check_skipping(self, engine: EpochEngine) -> None:
        if engine.is_about_to_resume:
            raise ValueError(
                "This SnapshotDataset goes on from a loaded state, and Accelerate would skip batches on top of that. "
                "Don't load the state if you resume with skip_first_batches, with the Trainer's resume_from_checkpoint "
                "or with the loader's own state."
            )
        if not self._is_chosen and (engine.shuffle or engine.transform):
            raise ValueError(
                "Accelerate skips the batches that were used, but doesn't tell the SnapshotDataset of which epoch. "
                "Call loader.set_epoch(epoch) before each epoch."
            )

    def _resume_stateful(self, engine: EpochEngine, loader: Any, saved: State) -> None:
        states = [state | {DISPATCHED: 0} for state in states_in(saved)]
        if not states:  # The shard hides the dataset from the loader, which reads the used batches again.
            self._check_skipping(engine)
        if not saved.get("_iterator_finished"):
            if _divides_among(loader) > 1:
                raise ValueError(
                    "Accelerate's dispatching loader can't resume a SnapshotDataset within an epoch, because its state "
                    f"counts batches that were only read ahead. {_LEAVE_IT_OUT}"
                )
            return
        if states:
            finished = engine.read(states).epoch
            if not self._is_chosen:
                engine.load([engine.state_at(finished + 1)], whatever_the_epoch=True)
            elif engine.epoch == finished and not _is(loader, "DataLoaderDispatcher"):
                engine.load(states)  # An empty pass finishes the epoch. A dispatcher can't make one.
            elif engine.epoch <= finished:
                raise ValueError(
                    f"This loader's state is from the end of epoch {finished}, so epoch {engine.epoch} would come "
                    "again. Count on from the next epoch, or leave set_epoch out."
                )
        loader.base_dataloader.next_iter_state = None

    def check_not_ahead(self) -> None:
        """For when the user asks the dataset for its state."""
        if self._loader is None:
            return
        loader = self._loader()
        if loader is None or not loader.end_of_dataloader or _divides_among(loader) > 1:
            raise RuntimeError(
                "Accelerate's loader reads ahead, so this SnapshotDataset's state doesn't say which batches were used. "
                f"{_LEAVE_IT_OUT} Or save the epoch and the number of steps, and resume with loader.set_epoch and "
                "accelerator.skip_first_batches."
            )


def _check_division(dataset: object, engine: EpochEngine, loader: Any) -> None:
    """Refuse the settings with which Accelerate would drop elements, or fail without saying why."""
    processes = _processes_of(loader)
    divider = loader if _is(loader, "DataLoaderDispatcher") else loader.dataset
    if processes == 1 or divider.dataset is not dataset:
        return
    if engine.yields_elements:
        _check_elements(engine, loader, divider)
        return
    if divider is loader:
        _check_sendable(engine, loader)
    if divider is not loader and loader.batch_size is None:
        raise ValueError(f"With dispatch_batches=False, Accelerate can't divide at batch_size=None. {_ONE_BATCH}")
    batches_at_once = loader.batch_size or 1
    if batches_at_once > 1 and loader.num_workers > 1:
        raise ValueError(f"Accelerate would drop the last elements of each of this loader's workers. {_ONE_BATCH}")
    if divider is loader and loader.split_batches and batches_at_once * engine.batch_size % processes:
        raise ValueError(
            f"With split_batches=True, Accelerate would drop elements of every batch. Give the SnapshotDataset a "
            f"batch_size that is a multiple of {processes}, not {engine.batch_size}."
        )


def _check_elements(engine: EpochEngine, loader: Any, divider: Any) -> None:
    if loader.batch_size is None:
        raise ValueError("Accelerate divides batches, so give the DataLoader or its SnapshotDataset a batch_size.")
    batches_in_step = 1 if divider.split_batches else _processes_of(loader)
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
