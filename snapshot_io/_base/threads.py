"""Tasks on threads, with results in order and a bounded number under way."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

from snapshot_io._base.arguments import integer
from snapshot_io._base.limits import MIB

T = TypeVar("T")

_THREAD_NAME = "snapshot_io"
_MAX_DEFAULT_THREADS = 8
_AHEAD_BYTES_PER_THREAD = 10 * MIB


def thread_count(threads: int | None, at_least: int = 1) -> int:
    """The number asked for, or by default the cores that this process may use."""
    if threads is not None:
        return integer("threads", threads, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(at_least, min(cores, _MAX_DEFAULT_THREADS))


class _TaskQueue(Generic[T]):
    """A queue of tasks whose results come out in the same order. With one thread, `pop` runs the task itself."""

    def __init__(self, threads: int, one_at_a_time: bool = False) -> None:
        self._pool = ThreadPoolExecutor(1 if one_at_a_time else threads, _THREAD_NAME) if threads > 1 else None
        self._capacity = 1 if threads == 1 else 2 if one_at_a_time else 2 * threads + 1
        self._queued: deque[Future[T] | Callable[[], T]] = deque()
        self._process = os.getpid()
        self._python_is_exiting = sys.is_finalizing

    def __len__(self) -> int:
        return len(self._queued)

    @property
    def full(self) -> bool:
        return len(self._queued) >= self._capacity

    def push(self, task: Callable[[], T]) -> None:
        if self._pool is not None:
            self._refuse_fork()
            try:
                self._queued.append(self._pool.submit(task))
                return
            except RuntimeError:
                # The interpreter is shutting down, or has no thread to spare.
                self._pool.shutdown()
                self._pool, self._capacity = None, 1
        self._queued.append(task)

    def pop(self) -> T:
        first = self._queued.popleft()
        if not isinstance(first, Future):
            return first()
        self._refuse_fork()
        return first.result()

    def close(self) -> None:
        # An unfinished iterator is closed at exit, when the threads have ended and any module may have been emptied.
        if self._python_is_exiting():
            return
        self._queued.clear()
        if self._pool is not None and self._process == os.getpid():
            # The garbage collector may close us from one of our own threads, which can't wait for itself.
            ours = threading.current_thread().name.startswith(_THREAD_NAME)
            self._pool.shutdown(wait=not ours, cancel_futures=True)

    def _refuse_fork(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("This iterator or writer was started before a fork. Make a new one in this process.")


def run_ahead(
    tasks: Iterable[Callable[[], T]], threads: int, size_of: Callable[[Any], float] = lambda task: 0
) -> Generator[T, None, None]:
    """The tasks' results in order. An error from `tasks` itself comes after the results that precede it.

    `size_of(task)` is the bytes that its result will hold. They count from when the task is queued, so the bound on
    them holds however quick the threads are.
    """
    queue: _TaskQueue[T] = _TaskQueue(threads)
    upcoming = iter(tasks)
    # Found now, because at exit the name Generator may be gone.
    close_upcoming = upcoming.close if isinstance(upcoming, Generator) else None
    sizes: deque[float] = deque()
    max_bytes = threads * _AHEAD_BYTES_PER_THREAD
    try:
        while True:
            try:
                task = next(upcoming, None)
            except Exception:
                while queue:
                    yield queue.pop()
                raise
            if task is None:
                break
            size = size_of(task)
            # Two tasks may be under way whatever their size, or very large blocks would never be read ahead.
            while len(queue) > 1 and sum(sizes) + size > max_bytes:
                sizes.popleft()
                yield queue.pop()
            queue.push(task)
            sizes.append(size)
            if queue.full:
                sizes.popleft()
                yield queue.pop()
        while queue:
            yield queue.pop()
    finally:
        queue.close()
        if close_upcoming is not None:
            close_upcoming()


def run_together(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of a few short tasks. This thread runs the first, which is quicker than waking one more."""
    queue: _TaskQueue[T] = _TaskQueue(len(tasks))
    try:
        for task in tasks[1:]:
            queue.push(task)
        return [tasks[0](), *(queue.pop() for _ in tasks[1:])]
    finally:
        queue.close()


def in_background(items: Iterator[T], threads: int) -> Generator[T, None, None]:
    """The items, none of which is None, produced a little ahead by one other thread."""
    queue: _TaskQueue[T | None] = _TaskQueue(threads, one_at_a_time=True)
    try:
        while True:
            while not queue.full:
                queue.push(partial(next, items, None))
            if (item := queue.pop()) is None:
                return
            yield item
    finally:
        queue.close()
