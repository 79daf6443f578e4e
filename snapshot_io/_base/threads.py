"""The process's one pool of threads, and the queues through which work reaches it.

A TaskQueue borrows threads as it needs them, up to its own limit, and keeps them until it is closed. The limit is the
cores for work on the CPU, and the storage's number of parallel reads for I/O. The pool has no limit of its own, so no
queue waits for another's threads, and a task may run tasks. A thread that nobody borrows for a second ends.

concurrent.futures and threading.Thread take locks on the thread that starts, submits and waits. A signal handler that
interrupts them and does the same hangs, and a Ctrl-C can leave one locked for good. Here the caller only makes single
calls into C, which are atomic, and may be stopped between any two. threading.enumerate doesn't list these threads.
"""

import _thread
import atexit
import contextvars
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from snapshot_io._base.arguments import integer
from snapshot_io._base.limits import MIB

T = TypeVar("T")
_Inbox: TypeAlias = "SimpleQueue[Task[Any] | None]"  # None sends a queue's threads back to the pool.

_MAX_DEFAULT_THREADS = 8
_AHEAD_BYTES_PER_THREAD = 10 * MIB
_IDLE_SECONDS = 1.0
_EXIT_GRACE_SECONDS = 1.0
# The garbage collector may close an iterator on the very thread that one of its tasks is waiting for.
CLOSING_SECONDS = 5.0
_FOREVER = -1.0
# Those of the task that a thread of the pool is running.
_cancellations: contextvars.ContextVar[tuple[list[bool], ...]] = contextvars.ContextVar("cancellations", default=())


def thread_count(threads: int | None, at_least: int = 1) -> int:
    """The number asked for, or by default the cores that this process may use."""
    if threads is not None:
        return integer("threads", threads, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(at_least, min(cores, _MAX_DEFAULT_THREADS))


def _refuse_fork(process: int) -> None:
    if process != os.getpid():
        raise RuntimeError("This iterator or writer was started before a fork. Make a new one in this process.")


class Cancelled(Exception):
    """The error that ends a task whose result nobody wants any more."""


def raise_if_cancelled() -> None:
    """For a task that waits long: raise if it was cancelled, or the task that submitted it was."""
    if any(_cancellations.get()):
        raise Cancelled


class Task(Generic[T]):
    """A function that runs at most once, on the first thread to call `run`."""

    _result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self.is_done = False
        self.thread: int | None = None  # While it runs.
        # A list for each task that led to this one, and its own. One that isn't empty says that its task was cancelled.
        self.cancellations: tuple[list[bool], ...] = (*_cancellations.get(), [])
        self._unclaimed = [function]
        self._errors: list[BaseException] = []
        self._process = os.getpid()
        self._finished = _thread.allocate_lock()
        self._finished.acquire()

    def run(self) -> None:
        try:
            function = self._unclaimed.pop()
        except IndexError:
            return
        self.thread = _thread.get_ident()
        try:
            if self.cancellations[-1]:
                self._errors.append(Cancelled())
            else:
                self._result = function()
        except BaseException as error:
            self._errors.append(error)
        del function  # It would keep a writer alive that its user has let go of.
        self.thread, self.is_done = None, True
        self._finished.release()

    @property
    def was_interrupted(self) -> bool:
        """Whether it ended in KeyboardInterrupt, SystemExit or the like."""
        return any(not isinstance(error, Exception) for error in self._errors)

    def cancel(self) -> None:
        """If it has not begun, its result will be the error Cancelled."""
        if not self.is_done:
            self.cancellations[-1].append(True)

    def wait(self, seconds: float = _FOREVER) -> None:
        """Wait for its end, unless that can't come: in a forked child, at exit, or in a finalizer on its own thread."""
        if self.is_done or sys.is_finalizing() or self._process != os.getpid() or self.thread == _thread.get_ident():
            return
        if self._finished.acquire(timeout=seconds):
            self._finished.release()

    def result(self) -> T:
        """Wait for the function, and return or raise what it did. An error is raised only once."""
        _refuse_fork(self._process)
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._result


class _Loan(Task[None]):
    """One thread's work for a queue. The thread is among the idle ones again by the time that this is done."""

    def __init__(self, inbox: _Inbox, unfinished: set[Task[Any]], only_reads: bool) -> None:
        super().__init__(self._work)
        self.inbox, self.unfinished, self.only_reads = inbox, unfinished, only_reads
        self._next: dict[str, _Loan | None] = {}  # One setdefault decides between a borrower and the thread's end.
        self._alarm = _thread.allocate_lock()
        self._alarm.acquire()

    def _work(self) -> None:
        while (task := self.inbox.get()) is not None:
            _cancellations.set(task.cancellations)
            task.run()
            self.unfinished.discard(task)
            del task
        self.inbox.put(None)  # For the next thread.
        _POOL.idle.append(self)

    def follow_with(self, loan: "_Loan") -> bool:
        """Give the idle thread its next loan, unless it has ended."""
        is_taken = self._next.setdefault("loan", loan) is loan
        self._alarm.release()
        return is_taken

    def await_next(self) -> "_Loan | None":
        self._alarm.acquire(timeout=_IDLE_SECONDS)
        loan = self._next.setdefault("loan", None)
        self._next["loan"] = None  # Or whatever keeps this loan would keep all the later ones.
        return loan


def _serve(loan: _Loan | None) -> None:
    while loan is not None:
        contextvars.Context().run(loan.run)  # What a user's transform sets, such as numpy's error state, ends here.
        _POOL.busy.discard(loan)
        loan = loan.await_next()


class _Pool:
    """The threads of this process, each known by its latest loan."""

    def __init__(self) -> None:
        self.is_closed = False
        self.idle: list[_Loan] = []
        self.busy: set[_Loan] = set()

    def start(self, loan: _Loan) -> bool:
        """Give it a thread, unless the interpreter is shutting down or has none to spare."""
        if self.is_closed:
            return False
        try:
            while not self.idle.pop().follow_with(loan):
                pass
        except IndexError:
            try:
                _thread.start_new_thread(_serve, (loan,))
            except RuntimeError:
                return False
        self.busy.add(loan)
        if loan.is_done:
            self.busy.discard(loan)
        return True

    def close(self) -> None:
        """Let the tasks end. One that is inside a C++ library when the interpreter ends would abort the process.

        Reads get a moment, since a later exit handler may still want them, but may not hold up the exit for long.
        """
        self.is_closed = True
        loans = self.busy.copy()
        for loan in loans:
            loan.inbox.put(None)
        reading = [loan for loan in loans if loan.only_reads]
        _wait_for_all(reading, _EXIT_GRACE_SECONDS)
        for loan in reading:
            for task in loan.unfinished.copy():
                task.cancel()
        _wait_for_all(reading, CLOSING_SECONDS)
        _wait_for_all(loans.difference(reading), _FOREVER)


def _wait_for_all(loans: Iterable[_Loan], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for loan in loans:
        loan.wait(seconds if seconds == _FOREVER else max(0.0, deadline - time.monotonic()))


_POOL = _Pool()
atexit.register(_POOL.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.idle.clear)
    os.register_at_fork(after_in_child=_POOL.busy.clear)


class TaskQueue:
    """Tasks that start in the order of `submit`, on up to `threads` threads. With none, `submit` runs the task.

    The interpreter's exit waits for them, unless the queue `only_reads`. Then slow ones are cancelled.
    """

    def __init__(self, threads: int, only_reads: bool = False) -> None:
        self._limit, self._only_reads = threads, only_reads
        self._inbox: _Inbox = SimpleQueue()
        self._unfinished: set[Task[Any]] = set()
        self._loans: list[_Loan] = []
        self._process = os.getpid()
        self._is_closed = False
        self._python_is_exiting = sys.is_finalizing
        weakref.finalize(self, self._inbox.put, None).atexit = False

    @property
    def has_threads(self) -> bool:
        return bool(self._loans)

    @property
    def runs_on_this_thread(self) -> bool:
        """The garbage collector can run a user's finalizer on one of its threads, which must not wait for itself."""
        this = _thread.get_ident()
        return any(loan.thread == this for loan in self._loans) and self._process == os.getpid()

    def submit(self, function: Callable[[], T]) -> Task[T]:
        task = Task(function)
        if self._limit:
            _refuse_fork(self._process)
        if len(self._loans) < min(self._limit, len(self._unfinished) + 1):
            loan = _Loan(self._inbox, self._unfinished, self._only_reads)
            if _POOL.start(loan):
                self._loans.append(loan)
        if not self._loans:
            task.run()
            return task
        if not self._is_closed:
            self._unfinished.add(task)
            self._inbox.put(task)
        # Asked after the put, since a signal handler can close us at any moment before it.
        if self._is_closed or _POOL.is_closed:
            self.finish()
            task.run()
        return task

    def finish(self, seconds: float = _FOREVER) -> None:
        """Give the threads back after the tasks that were submitted, and wait up to that long for them."""
        self._is_closed = True
        self._inbox.put(None)
        # An unfinished iterator is closed at exit, when any module may have been emptied.
        if not self._python_is_exiting() and not self.runs_on_this_thread:
            _wait_for_all(self._loans, seconds)

    def cancel(self) -> None:
        """Drop the tasks that have not begun."""
        for task in self._unfinished.copy():
            task.cancel()

    def close(self, seconds: float = _FOREVER) -> None:
        """Drop the tasks that have not begun, and wait for the others."""
        self.cancel()
        self.finish(seconds)


def run_ahead(
    tasks: Iterable[Callable[[], T]], threads: int, size_of: Callable[[Any], float] = lambda task: 0
) -> Generator[T, None, None]:
    """The tasks' results in order. An error from `tasks` itself comes after the results that precede it.

    `size_of(task)` is the bytes that its result will hold. They count from when the task is queued, so the bound on
    them holds however quick the threads are.
    """
    upcoming = iter(tasks)
    # Found now, because at exit the name Generator may be gone.
    close_upcoming = upcoming.close if isinstance(upcoming, Generator) else None
    try:
        if threads == 1:
            for task in upcoming:
                yield task()
        else:
            yield from _on_threads(upcoming, threads, size_of)
    finally:
        if close_upcoming is not None:
            close_upcoming()


def _on_threads(
    tasks: Iterator[Callable[[], T]], threads: int, size_of: Callable[[Any], float]
) -> Generator[T, None, None]:
    queue, patience = TaskQueue(threads, only_reads=True), CLOSING_SECONDS
    queued: deque[Task[T]] = deque()
    sizes: deque[float] = deque()
    try:
        while True:
            try:
                task = next(tasks, None)
            except Exception:
                while queued:
                    yield queued.popleft().result()
                raise
            if task is None:
                break
            size = size_of(task)
            # Two tasks may be under way whatever their size, or very large blocks would never be read ahead.
            while len(queued) > 1 and sum(sizes) + size > threads * _AHEAD_BYTES_PER_THREAD:
                sizes.popleft()
                yield queued.popleft().result()
            queued.append(queue.submit(task))
            sizes.append(size)
            if len(queued) > 2 * threads:
                sizes.popleft()
                yield queued.popleft().result()
        queue.finish(0)
        while queued:
            yield queued.popleft().result()
    finally:
        queued.clear()
        queue.close(patience)


def run_together(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of a few short tasks. This thread runs the first, which is quicker than waking one more."""
    queue = TaskQueue(len(tasks) - 1, only_reads=True)
    try:
        others = [queue.submit(task) for task in tasks[1:]]
        queue.finish(0)
        return [tasks[0](), *(task.result() for task in others)]
    finally:
        queue.close()


def in_background(items: Generator[T, None, None], threads: int, ahead: int = 1) -> Generator[T, None, None]:
    """The items, none of which is None, produced up to `ahead` early by one other thread, which also closes `items`."""
    if threads == 1:
        yield from items
        return
    queue, produce = TaskQueue(1, only_reads=True), partial(next, items, None)
    process, python_is_exiting = os.getpid(), sys.is_finalizing
    try:
        queued = deque(queue.submit(produce) for _ in range(ahead))
        while True:
            queued.append(queue.submit(produce))
            if (item := queued.popleft().result()) is None:
                return
            yield item
    finally:
        if not python_is_exiting() and process == os.getpid():
            queue.cancel()
            queue.submit(items.close)
            queue.finish(CLOSING_SECONDS)
