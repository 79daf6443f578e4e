"""The table that reads a snapshot which TensorFlow wrote."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from snapshot_io._base.allocator import RECYCLER, keep_freed_buffers
from snapshot_io._base.errors import (
    CorruptSnapshotError,
    Malformed,
    SnapshotError,
    corrupt,
    incomplete,
    refuse_lfs_pointer,
)
from snapshot_io._base.threads import in_background, run_ahead
from snapshot_io._catalog.metadata import METADATA_NAME, created_at
from snapshot_io._catalog.runs import stray_notes
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import (
    Blocks,
    Findings,
    Gap,
    Info,
    Placement,
    ReadCosts,
    Salvageable,
    Scannable,
    StoredTable,
    Table,
    Visit,
    in_runs,
)
from snapshot_io._formats.tensorflow.consistency import (
    POSITION_NOTE,
    REPEATS_ADVICE,
    UNCOUNTED_NOTE,
    PositionCheck,
    RepeatCheck,
)
from snapshot_io._formats.tensorflow.cursors import (
    FileCursor,
    FileIndex,
    Piece,
    Seeker,
    ShardCursor,
    deal_back,
    decode_rounds,
    reading_ahead,
    share_of_buffer,
)
from snapshot_io._formats.tensorflow.decoding import RecordDecoder
from snapshot_io._formats.tensorflow.layouts import FileLayout, detect
from snapshot_io._formats.tensorflow.salvage import in_turn, salvage_stream
from snapshot_io._formats.tensorflow.streams import (
    DataFile,
    FileStream,
    ReadAhead,
    StreamAhead,
    open_ahead,
    open_stream,
)
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage


class _ScanIndex(NamedTuple):
    """The positions of all the files and blocks, and the exact schema, as one pass through the files finds them."""

    files: list[FileIndex]
    file_starts: Array
    placement: Placement
    blocks: list[Blocks]
    schema: Schema


class ScannedTable(StoredTable, Scannable, Salvageable):
    """A snapshot with no stored index. It is scanned in order, or read through once to build an index."""

    def __init__(self, storage: Storage, layout: FileLayout, despite_faults: bool = False) -> None:
        if layout.faults and not despite_faults:
            raise layout.faults[0]
        self.fingerprint = layout.fingerprint
        self.storage = storage.for_version(self.fingerprint)
        self.name = storage.root
        self.costs = ReadCosts.of(storage, reads_parts_of_blocks=False, decodes_in_python=False)
        self.stated_length = layout.stated_length
        self._layout = layout
        self._files = layout.files
        self._names = [file.name for file in self._files]
        with self.storage.forgetting_on_damage(self._names):
            self._detected = detect(self.storage, layout)
            self._faults = [*layout.faults, *self._detected.faults]
            if self._faults and not despite_faults:
                raise self._faults[0]
        self.outline = self._detected.outline
        self._decoder = RecordDecoder(self.outline, self._detected.encoding)
        self._seeker = Seeker(self.storage, self._files, self._detected.stream_compression)
        self._positions = PositionCheck(self.storage, layout, self._decoder, self._cursor)
        self._repeats = RepeatCheck(self.storage, layout, self._cursor)
        self._built_index: _ScanIndex | None = None

    def __getstate__(self) -> dict[str, object]:
        # An inflater can't be pickled, and from a store it takes the pass that builds the index to get them back.
        if self.storage.parallel_reads > 1 and self._detected.stream_compression in ("gzip", "zlib"):
            return vars(self) | {"_built_index": None}
        return vars(self)

    def info(self) -> Info:
        record = self._layout.record
        return Info(
            path=self.storage.root,
            format="tensorflow",
            version=record.version,
            compression=self._detected.compression,
            num_elements=self.length(),
            num_shards=len(self._files),
            stored_bytes=sum(file.size for file in self._files),
            run_id=record.run_id,
            created=created_at(record),
            graph_hash=record.graph_hash,
            notes=self._notes(),
        )

    def _notes(self) -> tuple[str, ...]:
        if self._positions.step:
            return (POSITION_NOTE,)
        return (UNCOUNTED_NOTE,) if self._layout.is_uncounted else ()

    def files(self) -> list[str]:
        return self._names + self._layout.side_files

    def for_structure(self, num_leaves: int) -> tuple[Table, list[int]] | None:
        num_fields = len(self.outline.fields)
        if num_leaves == num_fields - 1 and num_leaves and self._positions.step:
            return self, list(range(1, num_fields))
        if num_leaves == num_fields and self._layout.may_hold_positions:
            # The user has said that the first component is their own.
            layout = dataclasses.replace(self._layout, may_hold_positions=False)
            return ScannedTable(self.storage, layout), list(range(num_fields))
        return super().for_structure(num_leaves)

    def schema(self) -> Schema:
        return self.outline if self._detected.has_stored_spec else self._index.schema

    def placement(self) -> Placement:
        return self._index.placement

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        return [self._index.blocks[file] for file in files]

    def _cursor(self, file: DataFile) -> FileCursor:
        return FileCursor(open_stream(self.storage, file, self._detected.stream_compression), self._decoder.framing)

    def _stream(self, file: DataFile, ahead: ReadAhead, to_index: bool = False) -> FileStream:
        """For a read from start to end. Fetching ahead pays only where a read is a round trip."""
        is_slow = self.storage.parallel_reads > 1
        # Reads that run side by side would each inflate from the start, unless the index leaves them seek points.
        stream = open_stream(self.storage, file, self._detected.stream_compression, seekable=is_slow and to_index)
        return stream.fetching(ahead if is_slow else None)

    def scan(self, columns: Sequence[int], threads: int) -> Generator[Chunk, None, None]:
        keep_freed_buffers()
        compression, num_shards = self._detected.stream_compression, len(self._layout.shards)
        # Snappy blocks keep all the threads busy. Inflating takes one for each shard.
        busy_threads = threads * num_shards if compression == "snappy" else num_shards
        decompresses_ahead = threads > 1 and compression != "none" and busy_threads <= threads
        # Not an ExitStack, which fails if an unfinished iterator is closed while Python exits.
        streams: list[StreamAhead] = []

        def cursor(file: DataFile) -> FileCursor:
            if decompresses_ahead:
                streams[:] = [stream for stream in streams if not stream.has_ended]
                streams.append(open_ahead(self.storage, file, compression, threads, ahead))
            stream = streams[-1] if decompresses_ahead else self._stream(file, ahead)
            return FileCursor(stream, self._decoder.framing, after_take=self._repeats.watcher(file))

        with self.storage.forgetting_on_damage(self._names), RECYCLER, reading_ahead(self.storage, num_shards) as ahead:
            tasks = self._scan(columns, cursor)
            if not decompresses_ahead:
                # One thread reads and decompresses, and the others decode.
                tasks, busy_threads = in_background(tasks, threads), 1
            try:
                yield from run_ahead(tasks, max(1, threads - busy_threads))
            finally:
                for stream in streams:
                    stream.close()

    def _scan(
        self, columns: Sequence[int], cursor: Callable[[DataFile], FileCursor]
    ) -> Generator[Callable[[], Chunk], None, None]:
        self._check_files()
        shards = [ShardCursor(files, cursor) for files in self._layout.shards.values()]
        for pieces, rounds in deal_back(shards, self.storage.task_bytes):
            yield partial(decode_rounds, pieces, rounds, self._decoder, columns)
        counts = [shard.taken for shard in shards]
        self._check_counts(counts)
        if self._positions.look_uneven(counts):
            self.placement()  # Building the index finds out whether a shard was cut.

    @property
    def _index(self) -> _ScanIndex:
        if self._built_index is None:
            with self.storage.forgetting_on_damage(self._names):
                self._built_index = self._build_index()
        return self._built_index

    def _build_index(self) -> _ScanIndex:
        self._check_files()
        files_at_once = min(len(self._files), self.storage.parallel_reads) or 1

        def index_of(file: DataFile) -> FileIndex:
            stream, watch = self._stream(file, ahead, to_index=True), self._repeats.watcher(file)
            return self._seeker.index(stream, self._decoder, not self._detected.has_stored_spec, watch)

        with reading_ahead(self.storage, files_at_once) as ahead:
            files = list(run_ahead((partial(index_of, file) for file in self._files), files_at_once))
        file_starts = offsets_of([file.first_elements[-1] for file in files])
        shard_files = offsets_of([len(shard) for shard in self._layout.shards.values()])
        counts = np.diff(file_starts[shard_files]).tolist()
        self._check_counts(counts)
        starts = [file.first_elements[:-1] + start for file, start in zip(files, file_starts, strict=False)]
        raw_bytes = sum(int(file.plain_offsets[-1]) for file in files)
        schemas = [file.schema for file in files if file.schema] or [self.outline]
        schema = reduce(Schema.widened, schemas)
        placement = Placement(file_starts, raw_bytes, np.concatenate([*starts, file_starts[-1:]]), counts)
        blocks = [Blocks(file.first_elements, np.diff(file.plain_offsets).take) for file in files]
        index = _ScanIndex(files, file_starts, placement, blocks, schema)
        if self._positions.look_uneven(counts):
            self._positions.check_ends(counts, [self._last_before(index, end) for end in np.cumsum(counts).tolist()])
        return index

    def _last_before(self, index: _ScanIndex, end: int) -> Chunk:
        """The first column of the element that ends a file."""
        file = int(index.file_starts.searchsorted(end)) - 1
        firsts = index.files[file].first_elements
        last = int(firsts[-1] - firsts[-2])
        return self._read(index, Visit(file, range(len(firsts) - 2, len(firsts) - 1), [(last - 1, last)]), [0])

    def read_visits(self, visits: list[Visit], columns: Sequence[int], in_a_pass: bool) -> list[Chunk]:
        # A block of a compressed stream has no byte range of its own, so each fetches for itself as it inflates.
        runs = in_runs(visits, lambda file: self._index.blocks[file].starts.data)
        tasks = [partial(self._read, self._index, visit, columns) for visit in runs]
        with self.storage.forgetting_on_damage(self._names):
            return list(run_ahead(tasks, min(len(tasks), self.costs.parallel_reads)))

    def _read(self, index: _ScanIndex, visit: Visit, columns: Sequence[int]) -> Chunk:
        firsts, offsets, _ = index.files[visit.file]
        low, high, step = visit.blocks.start, visit.blocks.stop, self._decoder.framing.records_per_element
        data, stream = self._seeker.read(self._files[visit.file], int(offsets[low]), int(offsets[high]))
        bounds = self._decoder.framing.find_records(data)
        if len(bounds) != (firsts[high] - firsts[low]) * step + 1:
            raise stream.located(Malformed("it has changed since it was first read"), int(offsets[low]))
        wanted = bounds[visit.rows[0][0] * step : visit.rows[-1][1] * step + 1]
        return visit.picked(Piece(data, wanted, int(offsets[low]), stream.located).decode(self._decoder, columns))

    def _check_files(self) -> None:
        for file in self._files[1:]:
            if file.size < 200:
                refuse_lfs_pointer(self.storage.describe(file.name), self.storage.read_small(file.name, 64) or b"")
        self._positions.check_shards()
        self._repeats.check()

    def _check_counts(self, counts: list[int]) -> None:
        found, stated, run = sum(counts), self.stated_length, self.storage.describe(self._layout.record.run_id)
        if stated is not None and found < stated:
            shortest = self._last_file(counts.index(min(counts)))
            raise incomplete(
                run,
                f"holds {found} elements, but should hold {stated}. A shard is missing, or is cut between two records: "
                f"the shortest, {self.storage.describe(shortest.name)}, ends at offset {shortest.size}",
            )
        if stated is not None and found > stated:
            where, surplus = self.storage.describe(METADATA_NAME), f"counts {stated} elements, but {run} holds {found}"
            if self._layout.is_checkpointed:
                raise CorruptSnapshotError(f"{where} {surplus}. {REPEATS_ADVICE}")
            raise corrupt(where, 0, f"it {surplus}")
        self._repeats.check()
        if self._layout.record.version == 2 and self._layout.record.run_id and 0 in counts:
            raise incomplete(self.storage.describe(self._last_file(counts.index(0)).name), "holds no element")

    def _last_file(self, shard: int) -> DataFile:
        return list(self._layout.shards.values())[shard][-1]

    def count_if_sound(self, threads: int, report: Callable[[int], None]) -> int | None:
        if self._layout.is_uncounted:
            return None  # There is a note to report.
        if self._faults or self._layout.strays or len(self.outline.columns) > len(self.outline.fields):
            return None
        found = 0
        try:
            with closing(self.scan(range(len(self.outline.columns)), threads)) as chunks:
                for chunk in chunks:
                    found += chunk.size
                    report(found)
        except SnapshotError:
            return None
        return found

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        findings.notes += stray_notes(self.storage, self._layout.strays)
        for fault in self._faults:
            findings.report(fault)
        size = share_of_buffer(len(self._layout.shards), self.storage.task_bytes)

        def salvage_shard(files: list[DataFile]) -> Iterator[Chunk | Gap]:
            for file in files:
                stream = open_stream(self.storage, file, self._detected.stream_compression, seekable=True)
                yield from salvage_stream(stream, self._decoder, findings, size)

        found = 0
        for item in in_turn([salvage_shard(files) for files in self._layout.shards.values()], findings):
            found += item.size or 0
            yield item
        # What no single file shows: shards that are missing, or cut between two elements.
        unnoticed = not findings.problems
        if unnoticed:
            try:
                self.placement()
            except SnapshotError as error:
                findings.report(error)
        if self._layout.is_uncounted:
            findings.notes.append(UNCOUNTED_NOTE)
        has_surplus = found > self.stated_length if self.stated_length is not None else bool(self._repeats.doubt())
        may_lack_some = self._faults or (unnoticed and findings.problems and not has_surplus)
        if may_lack_some and found != self.stated_length:
            findings.gaps_are_placed &= len(self._files) == 1 and list(self._layout.shards) == [0]
            yield Gap(None)
