"""The writer's threads.

concurrent.futures and threading.Thread take locks on the thread that starts, submits and waits. A signal handler that
interrupts them and does the same hangs, and a Ctrl-C can leave one locked for good. Here the caller only makes single
calls into C, which are atomic. The threads are daemons, which threading.enumerate doesn't list.
"""

import _thread
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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


class Workers:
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
