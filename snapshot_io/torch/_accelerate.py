"""Working under a loader from Accelerate's `prepare`, which the Hugging Face Trainer uses too.

Such a loader differs from a plain one in three ways:

- It divides the batches among the processes itself. A dispatcher, which is the default, reads on the first process and
  sends the others their batches. With `dispatch_batches=False` every process reads, and a shard keeps every Nth batch.
- Before each pass it calls `set_epoch` with its own count of passes, which starts at 0 in every program.
- It reads one step ahead.
"""

import operator
import sys
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_convert

from snapshot_io._stream.bookmarks import states_in
from snapshot_io._stream.stream import ALONE, Place, Stream
from snapshot_io._types import nests
from snapshot_io.torch._callers import frames_in
from snapshot_io.torch._tensors import to_tensors

_LOADERS = "accelerate.data_loader"
_LEAVE_IT_OUT = "Leave the loader out of accelerator.prepare: a SnapshotDataset divides the work among ranks itself."
_ONE_BATCH = (
    "A SnapshotDataset yields whole batches, so give it the batch size, and give the DataLoader batch_size=1 and "
    "collate_fn=operator.itemgetter(0). In the Trainer these are per_device_train_batch_size and data_collator."
)


class Supply(NamedTuple):
    """Whose batches a dataset yields, and how many times it yields each."""

    rank: Place
    copies: int = 1


def is_calling() -> bool:
    return bool(frames_in(_LOADERS))


def supply_for(dataset: object, stream: Stream, given: Place | None) -> Supply | None:
    """What gives each process its share after Accelerate's own division, or None if Accelerate isn't dividing."""
    for frame in frames_in(_LOADERS):
        caller: Any = frame.f_locals.get("self")
        processes = _divides_among(caller)
        if processes == 1:
            continue
        if given == ALONE:
            return Supply(ALONE)
        if given is not None and given.total != processes:
            raise ValueError(
                f"Accelerate divides this loader's batches among {processes} processes, but its SnapshotDataset has "
                f"world_size={given.total}, so elements would be left out. {_LEAVE_IT_OUT}"
            )
        if _is(caller, "IterableDatasetShard") and _keeps_every_nth(caller, dataset) and not stream.yields_elements:
            # So a process reads only its share, and the shard has no uneven end to fill with repeats.
            return Supply(Place(caller.process_index, processes), copies=processes)
        return Supply(ALONE)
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


class PassCounter:
    """Turns the counts of passes that Accelerate and the Trainer give to `set_epoch` into epochs.

    What the user has chosen since the last pass, by `set_epoch` or by loading a state, holds for the next pass.
    Otherwise the epoch moves on by as much as the count has.
    """

    def __init__(self) -> None:
        self._count = 0
        self._user_has_set = False
        self._user_has_loaded = False
        self._is_first_pass = True
        self._loader: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loader": None}

    def note_load(self) -> None:
        if not is_calling():
            self._user_has_loaded, self._loader = True, None

    def note_pass(self) -> None:
        if not is_calling():
            self._loader = None

    def set_epoch(self, dataset: object, stream: Stream, number: int) -> None:
        """Act on a call of the dataset's `set_epoch`, whoever made it."""
        loader = _loader_beginning_a_pass()
        if loader is not None:
            self._begin_pass(dataset, stream, loader, number)
        elif _trainer_is_setting_the_epoch():
            # A Trainer restores its count from its checkpoint, so that count may rightly be past the user's choice.
            stream.set_epoch(max(number, self._epoch_for(stream, number)))
            self._count = number
        else:
            stream.set_epoch(number)
            self._user_has_set, self._loader = True, None

    def _epoch_for(self, stream: Stream, count: int) -> int:
        if self._user_has_set or self._user_has_loaded:
            return stream.epoch
        return max(0, stream.epoch + count - self._count)

    def _begin_pass(self, dataset: object, stream: Stream, loader: Any, count: int) -> None:
        _check_division(dataset, stream, loader)
        epoch = self._epoch_for(stream, count)
        if getattr(loader, "use_stateful_dataloader", False):
            epoch = self._epoch_of_stateful(stream, loader, epoch)
        stream.set_epoch(epoch)
        _check_resuming(stream, loader)
        self._count, self._loader = count, weakref.ref(loader)
        self._user_has_set = self._user_has_loaded = self._is_first_pass = False

    def _epoch_of_stateful(self, stream: Stream, loader: Any, epoch: int) -> int:
        saved = loader.next_iter_state
        dispatches = _divides_among(loader) > 1
        advice = f"Accelerate's dispatching loader can't resume a SnapshotDataset within an epoch. {_LEAVE_IT_OUT}"
        if dispatches and self._is_first_pass:
            warnings.warn(f"{advice} The state of this one counts batches that it has only read ahead.", stacklevel=2)
        if saved is None:
            if self._is_first_pass and (self._user_has_set or stream.is_about_to_resume):
                # `prepare` has made an iterator already, which knows nothing of what was chosen since. This drops it.
                loader.load_state_dict({})
            return epoch
        finished = bool(saved.get("_iterator_finished"))
        if dispatches and not finished:
            raise ValueError(f"{advice} This state counts batches that were only read ahead.")
        if self._user_has_set:
            return epoch
        if not (states := states_in(saved)):
            raise ValueError(
                "Accelerate left the SnapshotDataset's epoch out of this loader's state. "
                "Call loader.set_epoch(epoch) before each epoch."
            )
        return stream.read(states).epoch + finished

    def warn_if_read_ahead(self) -> None:
        """For when the dataset is asked for its state."""
        loader = None if self._loader is None else self._loader()
        if loader is None or is_calling() or (loader.end_of_dataloader and _divides_among(loader) == 1):
            return
        warnings.warn(
            "Accelerate's loader reads ahead, so this SnapshotDataset's state doesn't say which batches were used, and "
            f"resuming from it would leave some out. {_LEAVE_IT_OUT} Or save the epoch and the number of steps, and "
            "resume with loader.set_epoch and accelerator.skip_first_batches.",
            stacklevel=3,
        )


def _check_division(dataset: object, stream: Stream, loader: Any) -> None:
    """Refuse the settings with which Accelerate would drop elements, or fail without saying why."""
    processes = _processes_of(loader)
    divider = loader if _is(loader, "DataLoaderDispatcher") else loader.dataset
    if processes == 1 or divider.dataset is not dataset:
        return
    if stream.yields_elements:
        _check_elements(stream, loader, divider)
        return
    if divider is loader:
        _check_sendable(stream, loader)
    if divider is not loader and loader.batch_size is None:
        raise ValueError(f"With dispatch_batches=False, Accelerate can't divide at batch_size=None. {_ONE_BATCH}")
    batches_at_once = loader.batch_size or 1
    if batches_at_once > 1 and loader.num_workers > 1:
        raise ValueError(f"Accelerate would drop the last elements of each of this loader's workers. {_ONE_BATCH}")
    if divider is loader and loader.split_batches and batches_at_once * stream.batch_size % processes:
        raise ValueError(
            f"With split_batches=True, Accelerate would drop elements of every batch. Give the SnapshotDataset a "
            f"batch_size that is a multiple of {processes}, not {stream.batch_size}."
        )


def _check_elements(stream: Stream, loader: Any, divider: Any) -> None:
    if loader.batch_size is None:
        raise ValueError("Accelerate divides batches, so give the DataLoader or its SnapshotDataset a batch_size.")
    batches_in_step = 1 if divider.split_batches else _processes_of(loader)
    if loader.num_workers > 1 and stream.length(ALONE) % (loader.num_workers * batches_in_step * loader.batch_size):
        warnings.warn(
            "The single elements of a SnapshotDataset don't fill whole steps in each of this loader's workers, so "
            "Accelerate drops or repeats the last few of each. Use at most one worker, or give the batch size to the "
            "dataset.",
            stacklevel=2,
        )


def _check_sendable(stream: Stream, dispatcher: Any) -> None:
    """Left to itself, a dispatcher fails on the first process alone, and the others wait for it."""
    collate = dispatcher.collate_fn
    if stream.transform is not None or not (collate is default_convert or isinstance(collate, operator.itemgetter)):
        return  # The user's code may make tensors of them.
    for path, field in nests.leaves(to_tensors(stream.view.projection.empty_batch())):
        if not isinstance(field, torch.Tensor):
            raise ValueError(
                f"Accelerate's dispatching loader sends only tensors of one shape, which {nests.field_name(path)} of "
                f"this SnapshotDataset is not. Set dispatch_batches=False. {_ONE_BATCH} Or select() the other fields, "
                "or pad this one to a fixed length in a transform."
            )


def _check_resuming(stream: Stream, loader: Any) -> None:
    if not stream.is_about_to_resume:
        return
    if loader.skip_batches:
        warnings.warn(
            "This SnapshotDataset goes on from a loaded state, and Accelerate skips batches on top of that. Don't load "
            "the state if you use skip_first_batches or the Trainer's resume_from_checkpoint.",
            stacklevel=2,
        )
    if _divides_among(loader) > 1 and loader.num_workers > 1:
        warnings.warn(
            "After a loaded state, each worker of a SnapshotDataset may end in a short batch, of which Accelerate's "
            f"dispatching loader drops what it can't divide evenly. {_LEAVE_IT_OUT}",
            stacklevel=2,
        )
