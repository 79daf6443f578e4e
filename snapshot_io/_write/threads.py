"""The writer's threads, and the steps that run on them because they can't be left half done.

concurrent.futures and threading.Thread take locks on the thread that starts, submits and waits. A signal handler that
interrupts them and does the same hangs, and a Ctrl-C can leave one locked for good. Here the caller only makes single
calls into C, which are atomic. The threads are daemons, which threading.enumerate doesn't list.

Python runs a signal handler on the main thread, between any two instructions. A handler that finds a step half done
there can neither finish it nor wait for it. So in a program that has such handlers, the steps run on a thread of their
own, one after the other. The main thread only waits for them, and a handler's checkpoint is simply the next step.
"""

import _thread
import os
import signal
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from snapshot_io._base.errors import Problem, SnapshotError

T = TypeVar("T")
# What schedulers and terminals send to end a job, or to warn of that.
_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Task(Generic[T]):
    """A function that runs at most once, on the first thread to call `run`."""

    _result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self.is_done = False
        self._unclaimed = [function]
        self._errors: list[BaseException] = []
        self._finished = threading.Lock()
        self._finished.acquire()

    def run(self) -> None:
        try:
            function = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._result = function()
        except BaseException as error:
            self._errors.append(error)
        del function  # It would keep a writer alive that its user has let go of.
        self.is_done = True
        self._finished.release()

    def cancel(self) -> None:
        """Don't run, unless it has begun. Nobody may ask for the result afterwards."""
        self._unclaimed.clear()

    def wait(self) -> None:
        if not self.is_done:
            self._finished.acquire()
            self._finished.release()

    def result(self) -> T:
        """Wait for the function, and return or raise what it did. This can be called once."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._result


def _work(tasks: "SimpleQueue[Task[Any] | None]", idents: set[int]) -> None:
    idents.add(threading.get_ident())
    while (task := tasks.get()) is not None:
        task.run()
        del task
    idents.discard(threading.get_ident())
    tasks.put(None)  # For the next thread.


class WriterThreads:
    """Threads that start tasks in the order of `submit`. With no thread, `submit` runs the task itself."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._threads: list[Task[None]] = []
        self._idents: set[int] = set()
        self._process = os.getpid()
        self._is_closed = False
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def __len__(self) -> int:
        return len(self._threads)

    @property
    def include_this_thread(self) -> bool:
        """The garbage collector can run a user's finalizer on one of them, which must not wait for itself."""
        return threading.get_ident() in self._idents

    def add_thread(self) -> None:
        """Start one more, unless the interpreter is shutting down or has none to spare."""
        self.refuse_fork()
        thread = Task(partial(_work, self._tasks, self._idents))
        try:
            _thread.start_new_thread(thread.run, ())
        except RuntimeError:
            return
        self._threads.append(thread)

    def submit(self, function: Callable[[], T]) -> Task[T]:
        task = Task(function)
        if self._threads:
            self.refuse_fork()
            self._tasks.put(task)
        # Asked after the put, since a signal handler can close us at any moment before it.
        if self._is_closed or not self._threads:
            task.run()
        return task

    def refuse_fork(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("This writer was started before a fork. Make a new one in this process.")

    def close(self) -> None:
        """End the threads, after the tasks that were submitted."""
        self._is_closed = True
        self._tasks.put(None)
        if self._process == os.getpid() and not self.include_this_thread:
            for thread in self._threads:
                thread.wait()


def _program_handles_signals() -> bool:
    handlers = map(signal.getsignal, _SIGNALS)
    return any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)


class StepRunner:
    """The runner of one writer's steps. After one has raised, what it was changing is unsound, and no other runs."""

    def __init__(self, root: str, expect_handlers: bool) -> None:
        self.are_allowed = True
        self.failure: str | None = None
        self._root = root
        self._expect_handlers = expect_handlers
        self._own_thread = WriterThreads()
        self._running_on: int | None = None

    @property
    def run_on_this_thread(self) -> bool:
        return self._own_thread.include_this_thread

    def run(self, step: Callable[[], object]) -> None:
        self.refuse_inside_step()
        if self._expect_handlers and not self._own_thread and self.are_allowed and _program_handles_signals():
            # A handler that interrupts this starts one too, and is done with it by the time that ours replaces it.
            own_thread = WriterThreads()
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
