"""verify and recover: going through a snapshot without stopping at the first fault."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from snapshot_io._errors import CorruptSnapshotError, SnapshotError
from snapshot_io._formats.damaged import open_damaged
from snapshot_io._formats.interface import Findings, Gap, Salvageable
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._threads import thread_count
from snapshot_io._tools.copying import write_chunk
from snapshot_io._values import nests
from snapshot_io._values.columns import Chunk
from snapshot_io._values.fields import each_value
from snapshot_io._values.schema import Schema
from snapshot_io._values.specs import OpaqueSpec, TensorSpec
from snapshot_io._writer.options import check_options
from snapshot_io._writer.progress import Progress
from snapshot_io._writer.run import Run
from snapshot_io._writer.writer import Writer


@dataclass(frozen=True)
class Report:
    """What `verify` or `recover` found in a snapshot.

    `lost` holds the ranges of positions, as (start, stop), whose elements are not intact. Where the files can't tell
    how many a stretch held, its stop is None, and the later ranges count it as empty.
    """

    problems: list[str]
    notes: list[str]
    num_elements: int  # Those that are intact.
    lost: list[tuple[int, int | None]]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = [*self.problems, *self.notes]
        for start, stop in self.lost:
            if stop is None:
                lines.append(f"Lost: some elements at or after {start}")
            else:
                lines.append(f"Lost: element {start}" if stop == start + 1 else f"Lost: elements {start} to {stop - 1}")
        verdict = "No problems" if self.ok else f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)}"
        return "\n".join([*lines, f"{verdict}; {self.num_elements:,} elements are intact."])


def verify(
    path: PathLike,
    *,
    threads: int | None = None,
    progress: bool | Callable[[int], object] = False,
    storage_options: dict[str, Any] | None = None,
) -> Report:
    """Check every byte of a snapshot, and report every problem."""
    storage, findings = storage_at(path, storage_options), Findings()
    threads = thread_count(threads, storage.parallel_reads)
    source = open_damaged(storage, findings)
    if source is None:
        return Report(findings.problems, findings.notes, 0, [(0, None)])
    with closing(Progress(progress, "verify")) as bar:
        bar.expect(source.stated_length)
        if not findings.problems and source.is_sound(threads, bar.report):
            return Report([], [], source.stated_length or 0, [])
        tally = _Tally(source, findings)
        for _ in tally.intact_chunks(threads):
            bar.report(tally.intact)
    return tally.report()


def recover(source: PathLike, target: PathLike, **options: Any) -> Report:
    """Copy every intact element to a new snapshot, with the Writer's options. The report is about the source."""
    checked, findings = check_options(**options), Findings()
    storage, target_storage = (storage_at(path, checked.storage_options) for path in (source, target))
    damaged = open_damaged(storage, findings)
    if damaged is None:
        raise CorruptSnapshotError(f"Nothing in {storage.root} can be recovered. {' '.join(findings.problems)}")
    if f"{target_storage.root}/".startswith(f"{damaged.storage.root}/") or target_storage.root == storage.root:
        raise ValueError(f"recover() never changes its source, so the target must be outside {damaged.storage.root}.")
    if checked.mode in ("append", "resume"):
        raise ValueError('recover() writes a new snapshot, so mode must be "create" or "overwrite".')
    schema = _without_opaque_fields(damaged.outline, findings)
    if options.get("metadata") is None:
        options = options | {"metadata": json.loads(damaged.metadata_json)}
    run = Run(target_storage, check_options(**options))
    # Where the stored shapes are only an outline, the writer finds the real ones.
    if run.schema is None and (schema.declared or damaged.knows_shapes):
        run.schema = schema if schema.fields or damaged.stated_length else None
    tally = _Tally(damaged, findings)
    with Writer._for_run(run, admitted=schema if schema.fields else None) as writer:
        writer._progress.expect(damaged.stated_length)
        for chunk in tally.intact_chunks(thread_count(checked.threads, storage.parallel_reads)):
            write_chunk(writer, schema, chunk)
    return tally.report()


def _without_opaque_fields(schema: Schema, findings: Findings) -> Schema:
    def keep(path: nests.Path, field: Any) -> Any:
        if isinstance(field, OpaqueSpec):
            findings.notes.append(f"{nests.field_name(path)} is a {field.kind}, and is None in the copy.")
            return None
        return field

    return Schema(nests.map_leaves(keep, schema.spec), schema.declared)


class _Tally:
    def __init__(self, source: Salvageable, findings: Findings) -> None:
        self.intact = 0
        self._source = source
        self._findings = findings
        self._gaps: list[tuple[int, int | None]] = []  # The intact elements before each, and its size.

    def intact_chunks(self, threads: int) -> Iterator[Chunk]:
        for found in self._source.salvage(self._findings, threads):
            for item in [found] if isinstance(found, Gap) else self._consistent_parts(found):
                if isinstance(item, Chunk):
                    self.intact += item.size
                    yield item
                elif item.size != 0:
                    self._add_gap(item.size)

    def _consistent_parts(self, chunk: Chunk) -> list[Chunk | Gap]:
        """Checksums don't show whether the arrays of a Ragged or a Sparse agree with each other."""
        schema = self._source.outline
        try:
            for field, span in zip(schema.fields, schema.spans, strict=True):
                if not isinstance(field, TensorSpec | OpaqueSpec):
                    for _ in each_value(field, chunk.columns[span]):
                        pass
        except SnapshotError as error:
            self._findings.report(f"{self._source.storage.root}: {error}")
            rows = [chunk.cut(row, row + 1) for row in range(chunk.size)]
            return [Gap(1)] if chunk.size == 1 else [item for row in rows for item in self._consistent_parts(row)]
        return [chunk]

    def _add_gap(self, size: int | None) -> None:
        if self._gaps and self._gaps[-1][0] == self.intact:
            before = self._gaps.pop()[1]
            size = None if size is None or before is None else before + size
        self._gaps.append((self.intact, size))

    def report(self) -> Report:
        findings, sizes, stated = self._findings, [size for _, size in self._gaps], self._source.stated_length
        unaccounted = None if stated is None else stated - self.intact - sum(size or 0 for size in sizes)
        if (
            unaccounted is not None
            and unaccounted >= 0
            and (not unaccounted or (sizes.count(None) == 1 and findings.gaps_are_placed))
        ):
            sizes = [unaccounted if size is None else size for size in sizes]
        elif unaccounted and unaccounted > 0:
            findings.notes.append(f"{unaccounted:,} of the lost elements can't be placed.")
        lost: list[tuple[int, int | None]] = []
        shift = 0
        for (intact, _), size in zip(self._gaps, sizes, strict=True):
            if size != 0:
                lost.append((intact + shift, None if size is None else intact + shift + size))
            shift += size or 0
        if not findings.gaps_are_placed and None in sizes:
            # Each shard had its turn among the others, so the loss may reach back to the start.
            lost = [(0, None)]
        return Report(findings.problems, findings.notes, self.intact, lost)
