"""verify and recover: scans of a snapshot that don't stop at the first fault."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snapshot_io._base.errors import CorruptSnapshotError, Problem, SnapshotError, escaped
from snapshot_io._base.threads import thread_count
from snapshot_io._catalog.history import History
from snapshot_io._catalog.metadata import read_metadata
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk
from snapshot_io._formats.columnar.shards import check_shards
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.registry import open_damaged
from snapshot_io._formats.table import Findings, Gap, Salvageable, Scannable
from snapshot_io._interchange.sources import json_fields_in
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.empty import NONE, OpaqueSpec
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._write.options import Progress, WriteOptions, check_options, taking_options
from snapshot_io._write.run import Run, target_at
from snapshot_io._write.run_writer import RunWriter
from snapshot_io._write.shard_writer import write_chunk

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Report:
    """The findings of `verify` or `recover`. Printing it gives all of them in words.

    Attributes:
        problems: A sentence for each fault, with its file and offset.
        notes: What else is worth knowing, such as files that are no part of the snapshot.
        num_elements: How many elements are intact.
        lost: The positions of the others, as ranges `(start, stop)`. If the files can't tell how many elements a range
            held, its stop is None, and the positions in later ranges are too low by that unknown number.
    """

    problems: list[str]
    notes: list[str]
    num_elements: int
    lost: list[tuple[int, int | None]]

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __str__(self) -> str:
        lines = [*self.problems, *self.notes]
        for start, stop in self.lost:
            if stop is None:
                lines.append(f"Lost: some elements at or after {start}")
            else:
                lines.append(f"Lost: element {start}" if stop == start + 1 else f"Lost: elements {start} to {stop - 1}")
        verdict = "No problems" if self.ok else f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)}"
        return "\n".join([*map(escaped, lines), f"{verdict}; {self.num_elements:,} elements are intact."])


def _report(findings: Findings, intact: int, lost: list[tuple[int, int | None]]) -> Report:
    # Whoever asks for a report needs no advice to recover after each line of it.
    return Report([problem.what for problem in findings.problems], findings.notes, intact, lost)


def verify(
    path: PathLike,
    *,
    revision: int | str | None = None,
    threads: int | None = None,
    progress: bool | Callable[[int], object] = False,
    storage_options: dict[str, Any] | None = None,
) -> Report:
    """Check every byte of a snapshot, and report every problem. Damage raises no error here.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        revision: The number or the tag of the one revision to check. By default all the kept ones are checked, and the
            report counts the elements of the latest.
        threads: How many threads read. The default is the number of cores, at most 8.
        progress: True for a progress bar, or a function that is called with the number of elements so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotNotFoundError: There is no snapshot at the path.
        OSError: The disk or the network has failed.

    Example:
        >>> _ = sio.write("a.snap", range(10))
        >>> print(sio.verify("a.snap"))
        No problems; 10 elements are intact.
    """
    storage, findings = storage_at(path, storage_options), Findings()
    threads = thread_count(threads, storage.parallel_reads)
    source = open_damaged(storage, findings, revision)
    if source is None:
        return _report(findings, 0, [(0, None)])
    with closing(Progress(progress, "verify")) as bar:
        bar.expect(source.stated_length)
        if not findings.problems and isinstance(source, Scannable):
            count = source.count_if_sound(threads, bar.report)
            if count is not None:
                return Report([], [], count, [])
        scan = _DamageScan(source, findings)
        for _ in scan.intact_chunks(threads):
            bar.report(scan.intact)
    if revision is None and isinstance(source, ListedTable) and source.record.manifest.HasField("revision"):
        _check_history(source, findings)
    return scan.report()


def _check_history(latest: ListedTable, findings: Findings) -> None:
    storage = latest.storage
    history = History(storage, read_metadata(storage))
    checked = set(latest.files())
    try:
        earlier = [
            shard for _, _, own in history.own_shards(history.kept) for shard in own if shard.name not in checked
        ]
        check_shards(storage, earlier, findings)
        history.check_files()
    except SnapshotError as error:
        findings.report(error)


@taking_options(WriteOptions)
def recover(
    source: PathLike,
    target: PathLike,
    *,
    revision: int | str | None = None,
    source_storage_options: dict[str, Any] | None = None,
    **options: "Unpack[WriteOptions]",
) -> Report:
    """Copy every intact element of a damaged or unfinished snapshot to a new one, and report on the source.

    The copy keeps the source's compression, level and sizes, unless you give others.

    Args:
        source: The snapshot, or one run folder inside it. It is never changed.
        target: The folder to make, or an fsspec URL. It must lie outside the source.
        revision: The number or the tag of the revision to copy. The default is the latest.
        spec: The spec of the copy. By default it is the source's.
        mode: "create" refuses an existing target, and "overwrite" replaces it.
        metadata: Keys to add to the source's metadata.
        source_storage_options: The same for the source alone. By default `storage_options` serves both.

    Raises:
        SnapshotNotFoundError: There is no snapshot at the source.
        CorruptSnapshotError: Nothing can be recovered.
        SnapshotExistsError: There is already a snapshot at the target.

    Example:
        >>> _ = sio.write("a.snap", range(10))
        >>> sio.recover("a.snap", "saved.snap").lost
        []
    """
    checked = check_options(**options)
    storage = storage_at(source, checked.storage_options if source_storage_options is None else source_storage_options)
    target_storage = target_at(target, checked.storage_options)
    findings = Findings()
    damaged = open_damaged(storage, findings, revision)
    if damaged is None:
        problems = " ".join(problem.what for problem in findings.problems)
        raise CorruptSnapshotError(f"Nothing in {storage.root} can be recovered. {problems}")
    if _is_inside(target_storage, damaged.storage) or target_storage.root == storage.root:
        what = f"recover() never changes its source, so the target must be outside {damaged.storage.root}."
        raise ValueError(Problem(what))
    if checked.mode in ("append", "resume"):
        raise ValueError('recover() writes a new snapshot, so mode must be "create" or "overwrite".')
    schema = _without_opaque_fields(damaged.outline, findings)
    # Where the stored shapes are only an outline, the writer finds the real ones.
    keeps_spec = (schema.declared or damaged.knows_shapes) and not checked.hints
    if not keeps_spec:
        checked = dataclasses.replace(checked, hints=json_fields_in(schema) | checked.hints)
    run = Run(target_storage, checked, [damaged], json.loads(damaged.metadata_json))
    if run.schema is None and keeps_spec and (schema.fields or damaged.stated_length):
        run.schema = schema
    scan = _DamageScan(damaged, findings)
    with RunWriter(run) as writer:
        writer.progress.expect(damaged.stated_length)
        for chunk in scan.intact_chunks(thread_count(checked.threads, storage.parallel_reads)):
            write_chunk(writer, schema, chunk)
        if not scan.intact and run.replaces_elements():
            what = f"Nothing in {storage.root} can be recovered, so {target_storage.root} stays as it is."
            raise CorruptSnapshotError(what)
    return scan.report()


def _is_inside(inner: Storage, outer: Storage) -> bool:
    step: tuple[Storage, str] | None = (inner, "")
    while step is not None and step[0].root != outer.root:
        step = step[0].parent()
    return step is not None


def _without_opaque_fields(schema: Schema, findings: Findings) -> Schema:
    def keep(path: nests.Path, field: FieldType) -> FieldType:
        if isinstance(field.spec, OpaqueSpec):
            findings.notes.append(f"{nests.field_name(path)} is a {field.spec.kind}, and is None in the copy.")
            return NONE.declared(schema.declared)
        return field

    return schema.with_types(list(map(keep, schema.paths, schema.types)))


class _DamageScan:
    """One scan of a snapshot that may be damaged, which counts the intact elements and the gaps between them."""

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
        try:
            for field, own in self._source.outline.by_field(chunk.columns):
                if field.columns and not field.is_its_column:
                    for _ in field.elements(own, chunk.size):
                        pass
        except SnapshotError as error:
            self._findings.report(Problem(f"{self._source.storage.root}: {error}"))
            rows = [chunk.cut(row, row + 1) for row in range(chunk.size)]
            return [Gap(1)] if chunk.size == 1 else [item for row in rows for item in self._consistent_parts(row)]
        return [chunk]

    def _add_gap(self, size: int | None) -> None:
        if self._gaps and self._gaps[-1][0] == self.intact:
            before = self._gaps.pop()[1]
            size = None if size is None or before is None else before + size
        self._gaps.append((self.intact, size))

    def report(self) -> Report:
        findings, sizes = self._findings, [size for _, size in self._gaps]
        if self._source.stated_length is not None:
            unaccounted = self._source.stated_length - self.intact - sum(filter(None, sizes))
            one_gap_holds_them = sizes.count(None) == 1 and findings.gaps_are_placed
            if unaccounted == 0 or (unaccounted > 0 and one_gap_holds_them):
                sizes = [unaccounted if size is None else size for size in sizes]
            elif unaccounted > 0:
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
        return _report(findings, self.intact, lost)
