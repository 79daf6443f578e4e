"""The hooks by which the package reports its stages to whichever profiles are running."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

STAGES = ("storage", "checksum", "codec", "encode", "decode", "user")


class Event(NamedTuple):
    stage: str
    thread: int
    start: float
    seconds: float
    own_seconds: float  # Without the stages inside it.
    size: int


listeners: list[Callable[[Event], None]] = []
_per_thread = threading.local()


@contextmanager
def _measure(stage: str) -> Iterator[list[int]]:
    size = [0]
    measured_before = getattr(_per_thread, "seconds", 0.0)
    python_is_exiting = sys.is_finalizing
    start = time.perf_counter()
    try:
        yield size
    finally:
        # An unfinished iterator is closed at exit, when any module may have been emptied.
        if not python_is_exiting():
            seconds = time.perf_counter() - start
            inside = getattr(_per_thread, "seconds", 0.0) - measured_before
            _per_thread.seconds = measured_before + seconds
            event = Event(stage, threading.get_ident(), start, seconds, max(0.0, seconds - inside), size[0])
            for listener in tuple(listeners):
                listener(event)


def report(stage: str, seconds: float, size: int) -> None:
    """For time that a kernel has measured itself, and that has just passed."""
    _per_thread.seconds = getattr(_per_thread, "seconds", 0.0) + seconds
    event = Event(stage, threading.get_ident(), time.perf_counter() - seconds, seconds, seconds, size)
    for listener in tuple(listeners):
        listener(event)


def timed(stage: str, size: Callable[..., int] | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Count a function's time towards `stage`. `size(result, *arguments)` gives the bytes that it handled."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            if not listeners:
                return function(*args, **kwargs)
            with _measure(stage) as handled:
                result = function(*args, **kwargs)
                handled[0] = size(result, *args) if size else 0
                return result

        return wrapper

    return decorate


def from_user(elements: Iterable[T]) -> Iterable[T]:
    """`elements`, with the time that it takes to produce them counted as the user's."""
    if not listeners:
        return elements
    end: Any = object()
    step = timed("user")(functools.partial(next, iter(elements), end))
    return _until(step, end)


def _until(step: Callable[[], T], end: T) -> Iterator[T]:
    # iter(step, end) would compare arrays with ==.
    while (element := step()) is not end:
        yield element


def to_user(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """`items`, with the time between one and the request for the next counted as the user's."""
    return _watch_consumer(items) if listeners else items


def _watch_consumer(items: Generator[T, None, None]) -> Generator[T, None, None]:
    try:
        for item in items:
            with _measure("user"):
                yield item
    finally:
        items.close()
