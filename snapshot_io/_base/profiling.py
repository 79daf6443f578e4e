"""Profiling: the hooks by which the package reports its stages, and the public Profile that totals them."""

import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
STAGES = ("storage", "checksum", "codec", "encode", "decode", "user")
_MAX_TRACE_EVENTS = 200_000
_DEVICE = "/job:localhost/replica:0/task:0/device:cpu:0"


class Event(NamedTuple):
    """One timed call in a stage."""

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


class Stage(NamedTuple):
    """The totals of one stage."""

    seconds: float
    bytes: int
    calls: int


class Profile:
    """The measurements of `profile`. Printing it gives a table.

    Attributes:
        stages: For each stage its `seconds`, `bytes` and `calls`. The stages are storage, checksum, codec, encode,
            decode, and user, which is your own code. Seconds are summed over threads, so they can exceed the wall time.
        seconds: The wall time, once the `with` block has ended.
    """

    def __init__(self) -> None:
        self.stages = dict.fromkeys(STAGES, Stage(0.0, 0, 0))
        self.seconds = 0.0
        self._start = time.perf_counter()
        self._events: list[Event] = []
        self._lock = threading.RLock()
        self._process = os.getpid()

    def __enter__(self) -> "Profile":
        self._start = time.perf_counter()
        listeners.append(self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.remove(self._record)
        self.seconds = time.perf_counter() - self._start

    def _record(self, event: Event) -> None:
        # A forked child may have been given the lock as another thread held it.
        if os.getpid() != self._process:
            return
        with self._lock:
            seconds, size, calls = self.stages[event.stage]
            self.stages[event.stage] = Stage(seconds + event.own_seconds, size + event.size, calls + 1)
            if len(self._events) < _MAX_TRACE_EVENTS:
                self._events.append(event)

    def __str__(self) -> str:
        total = sum(stage.seconds for stage in self.stages.values()) or 1.0
        lines = [f"{'stage':<10}{'seconds':>9}{'share':>7}{'MB':>10}{'calls':>10}"]
        for name, (seconds, size, calls) in self.stages.items():
            lines.append(f"{name:<10}{seconds:>9.3f}{seconds / total:>7.0%}{size / 1e6:>10.1f}{calls:>10,}")
        return "\n".join([*lines, f"{'wall time':<10}{self.seconds:>9.3f}"])

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the first 200,000 calls to the local file `path`, as a trace that Perfetto opens."""
        events = [
            {
                "name": event.stage,
                "ph": "X",
                "pid": os.getpid(),
                "tid": event.thread % 2**31,
                "ts": (event.start - self._start) * 1e6,
                "dur": event.seconds * 1e6,
                "args": {"bytes": event.size},
            }
            for event in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def save_tfprof(self, path: str | os.PathLike[str]) -> None:
        """Write a tfprof ProfileProto, with one node for each stage, to the local file `path`."""
        from snapshot_io._proto.tfprof_pb2 import ProfileProto

        proto = ProfileProto(has_trace=True, steps=[0])
        for number, (name, stage) in enumerate(self.stages.items()):
            micros = round(stage.seconds * 1e6)
            node = proto.nodes[number]
            node.id, node.name, node.op = number, name, name
            node.canonical_device = node.host_device = _DEVICE
            node.op_types.append(name)
            run = node.execs[0]
            # tfprof divides times by run_count, and takes a start of 0 for "never ran".
            run.run_count, run.all_start_micros, run.latest_end_micros = 1, 1, 1 + micros
            run.devices.append(_DEVICE)
            run.cpu_execs[_DEVICE].times.add(int64_values=[1, micros])
            run.memory_execs.add(memory_micros=1, requested_bytes=stage.bytes, output_bytes=stage.bytes)
        Path(path).write_bytes(proto.SerializeToString(deterministic=True))


@contextmanager
def profile() -> Iterator[Profile]:
    """Measure where the time and the bytes go, in the reads and writes that this process starts in a `with` block.

    Example:
        >>> with sio.profile() as measured:
        ...     _ = sio.write("a.snap", range(1000))
        >>> measured.stages["storage"].bytes > 0
        True
    """
    with Profile() as result:
        yield result
