"""The epoch of a Lightning Trainer, which it gives only to samplers. An iterable dataset can't have one.

Counting passes is not enough, because a Trainer that resumes from a checkpoint starts at a later epoch.
"""

from typing import Any

from snapshot_io._loader.state import Consumer
from snapshot_io.torch._callers import frames_in

_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_FETCHERS = [f"{package}.fetchers" for package in _LOOPS]
_TRAINING = [f"{package}.{name}" for package in _LOOPS for name in ("fit_loop", "training_epoch_loop")]
_EVALUATION = [f"{package}.{name}" for package in _LOOPS for name in ("evaluation_loop", "prediction_loop")]


def consumer_for(plain: Consumer) -> Consumer:
    """The Trainer's loop, if that is asking for batches. It makes every pass on all ranks, so none is a peek."""
    return plain._replace(peek=0, epoch=_training_epoch()) if frames_in(*_FETCHERS) else plain


def _training_epoch() -> int | None:
    loops = frames_in(*_TRAINING)
    if not loops or frames_in(*_EVALUATION):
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
