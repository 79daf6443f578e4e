"""Job: the division of a source into parts as the work goes on, for `map` and for an import by several processes.

Theory of operation. The source is a line of positions. Each position lies in a finished part, in a task that is under
way, or in a gap. A task is cut from the first gap, and may end early, which leaves a new gap. Tasks start small and
grow with the job, up to what takes some seconds. So a slow function keeps every worker busy, and a kill loses little.

A worker reads for itself where it can. It is sent its rows instead if only the caller can read the source, or if one
section is all that is left and the workers have to share it.

The finished parts are taken in order. Each one's schema is joined to that of those before it, which later tasks start
from. A part that clashes is done again from that schema, and then fails at the very element that one writer would
refuse. Runs of parts are joined into full shards along the way, by tasks that leave a receipt like any other.
"""

import bisect
import dataclasses
import hashlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress

from snapshot_io._base.errors import SpecError, problem_of
from snapshot_io._base.limits import MIB
from snapshot_io._formats.format import GrowingFormat, Layout
from snapshot_io._formats.registry import FORMATS
from snapshot_io._interchange.importer import Importer, StartOver
from snapshot_io._interchange.importing import refuse_to_replace_with_nothing
from snapshot_io._interchange.sources import Reading, Rows, Source, lives_in_memory, suggested_hints
from snapshot_io._ops.fingerprint import users_module_of
from snapshot_io._ops.tasks import Outcome, Range, Work, is_refusal
from snapshot_io._ops.workers import Workers, pickled
from snapshot_io._schema.schema import Schema
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.options import Options, Progress
from snapshot_io._write.parts import START, KeyedPart, PartWriter, Position, Written, without_overlaps
from snapshot_io._write.run import Run
from snapshot_io._write.run_writer import RunWriter

SECTION_BYTES = 4 * MIB
MAP = "map"  # The source that the marker of its run names.
GUESS = "what is assumed about the source"
_SENT_BYTES = 2 * MIB  # Of the rows in one task.
_MOST_IMPORTED_BYTES = 256 * MIB
# A task is meant to take this share of the job's time so far, within limits. A store is slower to write to.
_SHARE_OF_TIME, _LEAST_SECONDS, _LEAST_REMOTE_SECONDS, _MOST_SECONDS = 0.05, 0.25, 2.0, 30.0
# Parts are joined once they fill so many shards, of which the last stays short, or once they are so many.
_JOINED_SHARDS, _JOINED_PARTS = 4, 512
_TASKS_AFTER_REFUSAL = 8  # For each worker.


def digest_of(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def digest_of_types(options: Options, *others: object) -> str:
    """Of the options that decide which types the elements get."""
    hints = sorted(ascii((path, Schema(field).to_json())) for path, field in options.hints.items())
    return digest_of(options.schema and options.schema.to_json(), hints, options.widen, options.round_floats, *others)


def guess_of(importer: Importer, parts: Sequence[KeyedPart], *others: object) -> str:
    """The digest of what an importer has made of its source. It finds out again what it had for the finished parts."""

    def guess() -> str:
        hints = sorted(ascii((path, field.spec)) for path, field in suggested_hints(importer).items())
        return digest_of(importer.form, hints, *others)

    if any(part.identity[GUESS] != guess() for part in parts[:1]):
        with suppress(StartOver):
            deque(importer.pieces(0), maxlen=0)
        if parts[0].identity[GUESS] != guess():
            raise StartOver
    return guess()


def part_writer_for(run: Run) -> PartWriter:
    """Parts are columnar. Those of another format are copied to it at the end."""
    writer = PartWriter.of(run)
    if isinstance(run.options.format, GrowingFormat):
        return writer
    return writer.changed(format=FORMATS["columnar"], layout=Layout(), num_shards=1)


@dataclasses.dataclass(order=True)
class _Gap:
    """A range that is yet to be done, with the caller's own reading of it, if it has begun one."""

    start: Position
    stop: Position
    reading: Reading | None = dataclasses.field(default=None, compare=False)


class Job:
    """One attempt at a run's parts. `parts` are those that are done already."""

    def __init__(
        self,
        run: Run,
        source: Source,
        work: Work,
        parts: Iterable[KeyedPart],
        processes: int | None,
        executor: Executor | None = None,
    ) -> None:
        is_shared = not lives_in_memory(run.storage) and (source.is_portable or not source.can_seek)
        if executor is None and not (is_shared and (source.is_portable or work.function)):
            processes = 1
        self._run, self._source, self._work = run, source, work
        is_sent = source.is_portable or (executor is None and processes == 1)
        sent = work if is_sent else dataclasses.replace(work, source=None)
        self._workers = Workers(sent, users_module_of(work.function), processes, executor)
        self._began = time.monotonic()
        self._rate = 0.0  # In elements a second, of the latest task.
        self._sampled = [0, 0.0]  # Some elements, and their bytes in the source.
        self._size = sum(source.sizes)
        self._waiting = {part.start: part for part in without_overlaps(parts)}  # For the parts before them.
        self._done = sum(part.count for part in self._waiting.values())
        starts = [START, *(part.stop for part in self._waiting.values())]
        stops = [*self._waiting, (len(source.sizes), 0)]
        self._gaps = [_Gap(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
        # Of the parts that have been taken in order: where they end, their schema, and the last few and all the others.
        self._end, self._schema = START, run.schema
        self._group: list[KeyedPart] = []
        self._group_bytes = 0
        self._ordered: dict[Position, KeyedPart] = {}
        self._redone: set[Position] = set()
        # The earliest refusal so far, with its task's start. A few more tasks may look for one before it.
        self._refusal: tuple[Position, BaseException] | None = None
        self._tasks_since = 0

    @property
    def may_run_here(self) -> bool:
        return self._workers.may_run_here

    def run(self) -> Snapshot:
        run = self._run
        run.rounds_order_bytes = isinstance(run.options.format, GrowingFormat)
        run.write_marker()
        waits = True
        try:
            self._write_parts()
            # Those that were joined because they were many may still be small.
            ordered, self._ordered = self._ordered, {}
            for part in [*(ordered[start] for start in sorted(ordered)), *self._take_group()]:
                self._add_to_group(part, sys.maxsize)
            self._join_group()
            while self._workers.is_busy:
                self._receive()
        except StartOver:
            self._workers.close()
            if self._source.importer is not None:
                self._source.importer.reconsider()
            raise
        except KeyboardInterrupt:
            waits = False
            raise
        finally:
            self._workers.close(waits)
            for gap in self._gaps:
                if gap.reading is not None:
                    gap.reading.close()
        if not self._done and self._source.importer is not None:
            refuse_to_replace_with_nothing(run)
        return self._commit([self._ordered[start].written for start in sorted(self._ordered)])

    def _write_parts(self) -> None:
        first = self._run.firsts[0]
        label, reported = os.path.basename(self._run.storage.root), self._done
        with closing(Progress(self._run.options.progress, label, first + reported)) as progress:
            self._take_in_order()
            while self._gaps or self._workers.is_busy:
                progress.expect(first + total if (total := self._total()) else None)
                while self._gaps and self._may_begin(self._gaps[0]):
                    self._submit(self._gaps[0])
                if self._refusal is not None and not self._workers.is_busy:
                    raise self._refusal[1]
                self._receive()
                self._take_in_order()
                if self._done > reported:
                    progress.report(first + (reported := self._done))
            progress.expect(first + self._done)

    def _may_begin(self, gap: _Gap) -> bool:
        if self._refusal is not None:
            is_before = gap.start < self._refusal[0] or gap.start == self._end
            return (
                is_before and self._workers.has_room and self._tasks_since < _TASKS_AFTER_REFUSAL * self._workers.count
            )
        # Without `widen` the first element decides the spec, so no other task can begin before it is known.
        is_alone = self._schema is None and not self._run.options.widen
        return not self._workers.is_busy if is_alone else self._workers.has_room

    def _bytes_each(self) -> float:
        if self._source.count:
            return self._size / self._source.count
        return self._sampled[1] / max(1, self._sampled[0])

    def _total(self) -> int:
        """An estimate of the number of the source's elements, or 0."""
        estimate = round(self._size / bytes_each) if (bytes_each := self._bytes_each()) else 0
        return self._source.count or (estimate and max(self._done, estimate))

    def _next_size(self) -> tuple[int, float]:
        """The number of elements for the next task, and the seconds after which it stops even so."""
        if self._work.function is None:
            return sys.maxsize, 2 * _MOST_SECONDS
        least = _LEAST_SECONDS if self._run.storage.parallel_reads == 1 else _LEAST_REMOTE_SECONDS
        seconds = min(max(least, _SHARE_OF_TIME * (time.monotonic() - self._began)), _MOST_SECONDS)
        count = max(self._done / 2, self._total() / 32) / self._workers.count
        if self._rate:
            count = min(count, self._rate * seconds)
        unit = self._work.batch_size or 1
        return max(1, round(count / unit)) * unit, 2 * seconds

    def _submit(self, gap: _Gap) -> None:
        """The next task, from the start of a gap."""
        source, (most, seconds), (section, offset) = self._source, self._next_size(), gap.start
        is_last = len(self._gaps) == 1 and gap.stop <= (section + 1, 0)
        most = sys.maxsize if gap.start in self._redone else most
        task, kept = Range(gap.start, gap.stop, self._schema, most, seconds), None
        if self._work.function and self._workers.is_caller:
            task = task._replace(rows=gap.reading or source.reading(gap.start, gap.stop, True))
        elif source.can_seek and source.is_portable:
            stop = (section, offset + most) if offset + most < source.sizes[section] else (section + 1, 0)
            task = task._replace(stop=min(stop, gap.stop))
        elif self._work.function and (gap.reading or is_last or not source.is_portable):
            kept, stop = self._read_rows(gap, most)
            task = task._replace(stop=stop, rows=[dataclasses.replace(rows, place=None) for rows in kept])
        else:
            task = self._with_whole_sections(task, leaves_last=bool(self._work.function) and len(self._gaps) == 1)
        gap.start = task.stop
        if gap.start >= gap.stop:
            self._gaps.pop(0)
        self._tasks_since += self._refusal is not None
        self._workers.submit(task, (task, kept))

    def _read_rows(self, gap: _Gap, most: int) -> tuple[list[Rows], Position]:
        """Whole batches of one section, and where they end."""
        gap.reading = reading = gap.reading or self._source.reading(gap.start, gap.stop, True)
        reading.skip_to(gap.start)
        kept: list[Rows] = []
        count = size = 0
        while (following := reading.peek()) and count < most and (not kept or following.start == kept[-1].stop):
            kept.append(reading.take(most - count))
            count, size = count + kept[-1].size, size + kept[-1].estimated_bytes(lambda value: len(pickled(value)))
            if size >= _SENT_BYTES:
                most = count + -count % (self._work.batch_size or 1)
        if following is None:
            reading.close()
        return kept, gap.stop if following is None else following.start

    def _with_whole_sections(self, task: Range, leaves_last: bool) -> Range:
        sizes, stop = self._source.sizes, task.start[0] + 1
        wanted = task.most * self._bytes_each()
        if self._work.function is None:
            wanted = min(self._size / (4 * self._workers.count), _MOST_IMPORTED_BYTES)
        wanted -= sizes[stop - 1]
        if wanted >= 0 and sizes[stop - 1]:
            task = task._replace(most=sys.maxsize)
        while (stop + leaves_last, 0) < task.stop and (wanted := wanted - sizes[stop]) >= 0:
            stop += 1
        return task._replace(stop=min((stop, 0), task.stop))

    def _receive(self) -> None:
        (task, kept), result = self._workers.next_result()
        if isinstance(result, BaseException):
            self._failed(task, kept, result)
            return
        if not isinstance(result, Outcome):
            self._ordered[result.start] = result
            self._work.writer.remove(kept)
            return
        part = self._waiting[task.start] = result.part
        self._done += part.count
        self._rate = part.count / result.seconds if part.count and result.seconds else self._rate
        if result.bytes_each:
            self._sampled = [self._sampled[0] + part.count, self._sampled[1] + part.count * result.bytes_each]
        reading = task.rows if kept is None else Reading(iter(kept), task.stop, self._work.hints)
        if part.stop < task.stop:
            bisect.insort(self._gaps, _Gap(part.stop, task.stop, reading))
        elif reading is not None:
            reading.close()

    def _failed(self, task: Range | None, rows: list[Rows] | None, error: BaseException) -> None:
        refusal, importer = problem_of(error).refusal if is_refusal(error) else None, self._source.importer
        if refusal and importer and (refusal.needs_json or self._work.function is None) and importer.reconsider():
            raise StartOver
        error = self._work.explained(error, rows, self._run.start.appended_to is not None)
        if not refusal or task is None or (task.start == self._end and task.schema is self._schema):
            raise error
        if self._refusal is None or task.start < self._refusal[0]:
            self._refusal = task.start, error
        self._redo(task.start, task.stop)

    def _redo(self, start: Position, stop: Position) -> None:
        self._redone.add(start)
        bisect.insort(self._gaps, _Gap(start, stop))

    def _take_in_order(self) -> None:
        writer, importer = self._work.writer, self._source.importer
        while (part := self._waiting.pop(self._end, None)) is not None:
            if part.written.entries and (own := part.written.schema) is not None:
                if importer and self._work.function is None and importer.doubts(own) and importer.reconsider():
                    raise StartOver
                try:
                    self._schema = writer.joined_schema(self._schema, own, "A part of the result") or own
                except SpecError:
                    if part.start in self._redone:
                        raise
                    self._done -= part.count
                    writer.remove([part])
                    self._redo(part.start, part.stop)
                    return
                self._run.options.format.check_schema(self._schema)
            self._end = part.stop
            self._add_to_group(part, _JOINED_PARTS)

    def _add_to_group(self, part: KeyedPart, most_parts: int) -> None:
        self._group.append(part)
        self._group_bytes += sum(shard.stored_bytes for shard in part.written.shards)
        is_full = self._group_bytes >= _JOINED_SHARDS * self._work.writer.options.sink.shard_bytes
        if is_full or len(self._group) >= most_parts:
            self._join_group(is_needed=not is_full)

    def _take_group(self) -> list[KeyedPart]:
        group, self._group, self._group_bytes = self._group, [], 0
        return group

    def _join_group(self, is_needed: bool = False) -> None:
        """Unless it has hardly more shards than it would have then."""
        full = self._group_bytes // self._work.writer.options.sink.shard_bytes
        group = self._take_group()
        num_shards = sum(len(part.written.entries) for part in group)
        has_too_many = num_shards > 1 + full + full // _JOINED_SHARDS
        if is_needed or (has_too_many and isinstance(self._run.options.format, GrowingFormat)):
            self._workers.submit(merged(group, self._schema, self._work.identity), (None, group))
        else:
            self._ordered |= {part.start: part for part in group}

    def _commit(self, parts: list[Written]) -> Snapshot:
        run, writer = self._run, self._work.writer
        if isinstance(run.options.format, GrowingFormat):
            return writer.commit(run, writer.checked(run, parts, self._schema))
        run.schema, run.options = self._schema, dataclasses.replace(run.options, progress=False)
        with RunWriter(run) as copy:
            if self._schema is not None:
                writer.copy_elements([shard for part in parts for shard in part.shards], self._schema, copy)
        return copy.close()


def merged(parts: Sequence[KeyedPart], schema: Schema | None, identity: dict[str, str]) -> KeyedPart:
    """Consecutive parts as one, which has no receipt yet."""
    written = Written.together((part.written for part in parts), schema, parts[0].written.unmet_hints)
    return KeyedPart(parts[0].start, parts[-1].stop, sum(part.count for part in parts), written, identity)
