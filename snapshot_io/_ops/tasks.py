"""A job's tasks as a worker does them: a range of the source goes through the function, and into a part."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from types import GeneratorType
from typing import Any, NamedTuple

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, SpecError, UnsupportedError, problem_of
from snapshot_io._catalog.runs import read_run_marker
from snapshot_io._interchange.sources import Hints, Reading, Rows, Source, as_batch, located
from snapshot_io._schema.schema import Schema
from snapshot_io._write.parts import KeyedPart, PartWriter, Position, Written
from snapshot_io._write.shard_writer import ShardWriter

# A task that had to read its way to its start works for at least so many times as long, unless that was no time at all.
_WORK_FOR_SKIPPING = 10
_FREE_SECONDS = 0.1
_ORIGIN = "_snapshot_io_origin"  # The attribute in which an exception carries its _Origin to the caller.


class Range(NamedTuple):
    """The task to write a part from `start` on. It ends at `stop`, after `most` elements, or after `seconds`."""

    start: Position
    stop: Position
    schema: Schema | None  # Of some elements before it, to which its own are added.
    most: int = sys.maxsize
    seconds: float = 0
    rows: list[Rows] | Reading | None = None  # Unless the worker reads for itself.


class Outcome(NamedTuple):
    """A Range's part, with the time that its elements took and what each takes in the source, if that is known."""

    part: KeyedPart
    seconds: float
    bytes_each: float


class _Origin(NamedTuple):
    """The element, or the first of a batch, that an exception is about. `place` is None if only the caller knows it."""

    position: Position
    place: str | None
    is_refusal: bool


def is_refusal(error: BaseException) -> bool:
    """Whether a task's exception is its writer's refusal of an element."""
    return _ORIGIN in vars(error) and vars(error)[_ORIGIN].is_refusal


@dataclasses.dataclass(frozen=True)
class Work:
    """What the tasks of a job have in common. Without a function, the elements are stored as they are."""

    writer: PartWriter
    source: Source | None  # Unless only the caller can read it.
    identity: dict[str, str]
    function: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    hints: Hints = dataclasses.field(default_factory=dict)  # Of the source.

    def __call__(self, task: Range | KeyedPart) -> Outcome | KeyedPart:
        """A part as the task is written again in fewer shards."""
        result = self._write(task) if isinstance(task, Range) else self.writer.joined(task)
        # An executor can't be told to stop, so its tasks may outlast their job.
        if read_run_marker(self.writer.storage, self.writer.run_id) is None:
            self.writer.remove([result.part if isinstance(result, Outcome) else result])
            what = f"A worker doesn't find its job's folder in {self.writer.storage.root}."
            raise IncompleteSnapshotError(Problem(what, "All must share one file system or object store."))
        return result

    def _write(self, task: Range) -> Outcome:
        with ExitStack() as stack:
            began = time.monotonic()
            reading = task.rows if isinstance(task.rows, Reading) else stack.enter_context(closing(self._reading(task)))
            reading.peek()
            opened = time.monotonic()
            reading.skip_to(task.start)
            skipped = time.monotonic()
            least = skipped + _WORK_FOR_SKIPPING * (skipped - opened if task.start[1] else 0) - _FREE_SECONDS
            writer = stack.enter_context(closing(self.writer.open(task.schema)))
            done = _Pass(self, reading, writer, task.most, least, max(least, began + task.seconds))
            done.run()
            seconds, stop = time.monotonic() - skipped, rows.start if (rows := reading.peek()) else task.stop
            part = KeyedPart(task.start, stop, done.count, Written.by(writer), self.identity)
        return Outcome(self.writer.with_receipt(part), seconds, done.bytes_each)

    def _reading(self, task: Range) -> Reading:
        if isinstance(task.rows, list):
            return Reading(iter(task.rows), task.stop, self.hints)
        assert self.source is not None
        if self.function is None and self.source.importer is not None and task.schema is not None:
            self.source.importer.doubts(task.schema)
        return self.source.reading(task.start, task.stop, self.function is not None)

    def explained(self, error: BaseException, rows: list[Rows] | None, appends: bool) -> BaseException:
        """In the caller: what a task has raised, with the place in the source. `rows` are those that it was sent."""
        if (origin := vars(error).pop(_ORIGIN, None)) is None:
            return error
        position, place, is_refusal = origin
        if place is None:
            place = next(one.place(position[1]) for one in rows or () if one.place and position < one.stop)
        if self.batch_size is not None:
            place = f"the batch that starts at {place}"
        if is_refusal:
            assert isinstance(error, SpecError | UnsupportedError)
            return located(error, f"The function's result for {place}" if self.function else place, appends)
        note = Problem(f"The function was given {place}.")
        if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
            error.args, before = (f"{error.args[0]}\n{note}",), error.args
            if str(error) == error.args[0]:
                return error
            error.args = before
        # As add_note does, which Python 3.10 lacks.
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), str(note)]
        if sys.version_info < (3, 11):
            error.__cause__, cause = RuntimeError(note), error.__cause__ or error.__context__
            error.__cause__.__cause__ = cause
        return error


class _FunctionFailed(Exception):
    """The carrier of the function's exception through the writer, which might take it for one of its own."""


class _Pass:
    """The way of one task's elements into its writer. It does at least one element or batch, and no half."""

    def __init__(
        self, work: Work, reading: Reading, writer: ShardWriter, most: int, least_time: float, deadline: float
    ) -> None:
        self.count = 0
        self.bytes_each = 0.0
        self._work, self._reading, self._writer = work, reading, writer
        self._most, self._least_time, self._deadline = most, least_time, deadline
        self._rows: Rows | None = None  # The latest that have been taken, and the one among them that is being done.
        self._row = 0

    def run(self) -> None:
        function, size, failure = self._work.function, self._work.batch_size, None
        try:
            while self._reading.peek() is not None and not self._is_over():
                if function is None:
                    self._copy()
                elif size is None:
                    self._writer.write_more(self._results_of_elements(function))
                else:
                    for batch in self._results(function, self._next_batch(size)):
                        self._writer.write_batch(batch)
        except _FunctionFailed as failed:
            failure = self._marked(failed.args[0], is_refusal=False)
        except (SpecError, UnsupportedError) as error:
            if problem_of(error).refusal is not None:
                self._marked(error, is_refusal=True)
            raise
        if failure is not None:
            raise failure

    def _is_over(self) -> bool:
        return bool(self.count) and time.monotonic() > (
            self._least_time if self.count >= self._most else self._deadline
        )

    def _take(self, most: int = sys.maxsize) -> Rows:
        rows = self._reading.take(most)
        self.count, self.bytes_each = self.count + rows.size, rows.bytes_each
        return rows

    def _copy(self) -> None:
        first, self._rows = self._writer.buffer.num_elements, self._take()
        try:
            self._rows.write_to(self._writer)
        except (SpecError, UnsupportedError) as error:
            self._row = refusal.element - first if (refusal := problem_of(error).refusal) else 0
            raise

    def _results_of_elements(self, function: Callable[[Any], Any]) -> Iterator[Any]:
        self._rows = rows = self._take(self._most - self.count if self.count < self._most else sys.maxsize)
        now, deadline = time.monotonic, self._deadline
        for self._row, element in enumerate(rows.elements()):
            if self._row and now() > deadline:
                self._reading.put_back(rows.cut(self._row, rows.size))
                self.count -= rows.size - self._row
                return
            yield from self._results(function, element)

    def _next_batch(self, size: int) -> Any:
        """A batch ends with its section, so that it never depends on what another worker reads."""
        self._rows = self._take(size)
        held, size = [self._rows], size - self._rows.size
        while size and (following := self._reading.peek()) is not None and following.start == held[-1].stop:
            held.append(self._take(size))
            size -= held[-1].size
        try:
            return as_batch(held, self._work.hints)
        except (SpecError, UnsupportedError) as error:
            raise _FunctionFailed(
                SpecError(Problem(f"A batch can't be made: {error}", "Leave batch_size out."))
            ) from None

    def _results(self, function: Callable[[Any], Any], given: Any) -> Iterator[Any]:
        try:
            result = function(given)
            if type(result) is GeneratorType:
                yield from result
            elif result is None and given is not None:
                raise TypeError(
                    "The function returned None. It must return what to store. To leave some elements out, "
                    "make it a generator that yields the others."
                )
            else:
                yield result
        except Exception as error:
            raise _FunctionFailed(error) from None

    def _marked(self, error: Exception, is_refusal: bool) -> Exception:
        rows = self._rows
        assert rows is not None
        section, number = rows.start[0], rows.start[1] + self._row
        vars(error)[_ORIGIN] = _Origin((section, number), rows.place(number) if rows.place else None, is_refusal)
        return error
