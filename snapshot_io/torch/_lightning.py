"""Lightning calls `set_epoch` only on samplers, which an iterable dataset can't have, so its epoch is looked up."""

from typing import Any

from snapshot_io.torch._callers import frames_in

_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_FETCHERS = [f"{package}.fetchers" for package in _LOOPS]
_TRAINING = [f"{package}.{name}" for package in _LOOPS for name in ("fit_loop", "training_epoch_loop")]
_EVALUATION = [f"{package}.{name}" for package in _LOOPS for name in ("evaluation_loop", "prediction_loop")]

FABRIC_ADVICE = (
    "Lightning Fabric doesn't tell a SnapshotDataset the epoch, so every epoch will have the same order. "
    "Call dataset.set_epoch(epoch) before each epoch."
)


def training_epoch() -> int | None:
    """The epoch for which a Lightning Trainer is asking for training batches, if one is."""
    if not frames_in(*_FETCHERS) or frames_in(*_EVALUATION):
        return None
    loops = frames_in(*_TRAINING)
    if not loops:
        return None
    fit_loop = loops[0].f_locals["self"].trainer.fit_loop
    # This is the count that Lightning gives to samplers.
    epoch: int = fit_loop.epoch_progress.current.processed
    return epoch + 1 if _resumes_after_a_last_batch(fit_loop) else epoch


def _resumes_after_a_last_batch(fit_loop: Any) -> bool:
    """Lightning then makes its iterator first, counts the epoch as finished, and uses that iterator for the next."""
    epochs, batches = fit_loop.epoch_progress.total, fit_loop.epoch_loop.batch_progress
    saved_within_epoch = epochs.processed < epochs.started
    saved_at_batch_end = batches.total.completed < batches.total.processed
    return bool(fit_loop.restarting and batches.is_last_batch and saved_within_epoch and saved_at_batch_end)


def fabric_is_iterating() -> bool:
    frames = frames_in("lightning.fabric.wrappers", "lightning_fabric.wrappers")
    return any(frame.f_code.co_name == "__iter__" for frame in frames)
