"""Steps: the parts of a write that can't be left half done, such as ending a block or adding it to a file.

Python runs a signal handler on the main thread, between any two instructions. A handler that finds a step half done
there can neither finish it nor wait for it. So in a program that has such handlers, the steps run on a thread of their
own, one after the other. The main thread only waits for them, and a handler's checkpoint is simply the next step.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial

from snapshot_io._errors import Problem, SnapshotError
from snapshot_io._writer.workers import Workers

# What schedulers and terminals send to end a job, or to warn of that.
_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def _program_handles_signals() -> bool:
    handlers = map(signal.getsignal, _SIGNALS)
    return any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)


class Steps:
    """Runs one writer's steps. After one has raised, what it was changing is unsound, and no other runs."""

    def __init__(self, root: str, expect_handlers: bool) -> None:
        self.are_allowed = True
        self.failure: str | None = None
        self._root = root
        self._expect_handlers = expect_handlers
        self._own_thread = Workers()
        self._running_on: int | None = None

    @property
    def run_on_this_thread(self) -> bool:
        return self._own_thread.include_this_thread

    def run(self, step: Callable[[], object]) -> None:
        self.refuse_inside_step()
        if self._expect_handlers and not self._own_thread and self.are_allowed and _program_handles_signals():
            # A handler that interrupts this starts one too, and is done with it by the time that ours replaces it.
            own_thread = Workers()
            own_thread.add_thread()
            self._own_thread = own_thread
        if not self._own_thread:
            self._run_here(step)
            return
        try:
            self._own_thread.submit(partial(self._run_here, step)).result()
        except BaseException:
            # If only the wait was interrupted, the step goes on, and the caller must not touch the buffer meanwhile.
            try:
                self._own_thread.submit(lambda: None).result()
            except BaseException as error:
                self.fail(error)
                raise
            raise

    def _run_here(self, step: Callable[[], object]) -> None:
        self.refuse_if_over()
        try:
            self._running_on = threading.get_ident()
            step()
            self._running_on = None
        except BaseException as error:
            # In this order, a second interruption still leaves the writer refusing.
            self.fail(error)
            self._running_on = None
            raise

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or repr(error)
        self.are_allowed = False

    def refuse_if_over(self) -> None:
        if self.failure is not None:
            raise SnapshotError(f"The write to {self._root} failed earlier, with {self.failure}. Start a new Writer.")
        if not self.are_allowed:
            raise ValueError(Problem(f"The Writer of {self._root} is closed.", "Start a new one."))

    def refuse_inside_step(self) -> None:
        running_on = self._running_on
        if running_on == threading.get_ident() or (running_on is not None and not self._own_thread):
            raise SnapshotError(
                f"The Writer of {self._root} was called while it was storing a block, and this call did nothing. "
                "Set a flag here, and make the call from the loop that writes."
            )

    def close(self) -> None:
        """Allow no more steps, and wait for the one under way."""
        self.are_allowed = False
        self._own_thread.close()
