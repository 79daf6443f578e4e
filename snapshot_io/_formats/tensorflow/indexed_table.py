"""The table that reads our own output in the TensorFlow format."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np

from snapshot_io._base.errors import (
    CorruptSnapshotError,
    Malformed,
    Problem,
    SnapshotError,
    corrupt,
    missing,
    problem_of,
)
from snapshot_io._base.limits import MAX_BLOCK_BYTES, MAX_METADATA_BYTES, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import METADATA_NAME, SPEC_NAME
from snapshot_io._catalog.runs import stray_notes, unlisted_files
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.containers import offsets_of
from snapshot_io._formats.listed_table import ListedTable, ShardFault, check_size
from snapshot_io._formats.table import Blocks, Findings, Gap, Placement, ReadCosts, Visit, fetched_together, in_runs
from snapshot_io._formats.tensorflow.dataset_spec import encode_spec, loadable
from snapshot_io._formats.tensorflow.decoding import RecordDecoder, RecordEncoding
from snapshot_io._formats.tensorflow.records import Data
from snapshot_io._formats.tensorflow.salvage import FoundShard, in_turn, salvage_stream
from snapshot_io._formats.tensorflow.streams import COMPRESSIONS, decompress, wrapper_for
from snapshot_io._kernels import crc32c
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import FileRange, Storage

# Unlike `checksum`, this lets go of the GIL for a block, since the other threads have much to do in Python.
_checksum = timed("checksum", lambda result, block: len(block))(crc32c)


class IndexedTable(ListedTable):
    """A snapshot in the TensorFlow format whose manifest lists where each block is."""

    format_name = "tensorflow"

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self._compression = self.record.manifest.compression
        self.costs = ReadCosts.of(storage, reads_parts_of_blocks=False, decodes_in_python=self._compression == "none")
        self._decoder = RecordDecoder(self.outline, RecordEncoding(2, ()))
        wrapper = wrapper_for(self._compression)
        self._blocks = []
        self._offsets = []
        for shard in self.shards:
            tables = (shard.block_stored_bytes, shard.block_raw_bytes, shard.block_crc32c)
            if (
                self._compression not in COMPRESSIONS
                or not self.outline.fields
                or any(len(table) != len(shard.block_elements) for table in tables)
                or sum(shard.block_stored_bytes) > shard.stored_bytes
                or max(shard.block_raw_bytes, default=0) > MAX_BLOCK_BYTES
            ):
                raise corrupt(storage.describe(METADATA_NAME), 0, f"its index of {shard.name} makes no sense")
            self._offsets.append(offsets_of(list(shard.block_stored_bytes)) + (len(wrapper.header) if wrapper else 0))
            sizes = np.array(list(shard.block_raw_bytes), float)
            self._blocks.append(Blocks(offsets_of(list(shard.block_elements)), sizes.take))

    def files(self) -> list[str]:
        return [*super().files(), SPEC_NAME]

    def placement(self) -> Placement:
        placement = super().placement()
        return placement._replace(dealt_to=np.diff(placement.file_starts).tolist())

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        return [self._blocks[file] for file in files]

    def read_visits(self, visits: list[Visit], columns: Sequence[int], in_a_pass: bool) -> list[Chunk]:
        chunks = []
        runs = in_runs(visits, lambda shard: self._blocks[shard].starts.data)
        for group in fetched_together(runs, lambda visit: self._range_of(visit).size):
            fetched = self.storage.read_ranges(list(map(self._range_of, group)), in_a_pass)
            for visit, stored in zip(group, fetched, strict=True):
                try:
                    chunks.append(visit.picked(self._decode(visit, stored, columns)[0]))
                except CorruptSnapshotError as error:
                    raise ShardFault(visit.file, error) from None
        return chunks

    def _range_of(self, visit: Visit) -> FileRange:
        offsets = self._offsets[visit.file].data
        start, stop = offsets[visit.blocks.start], offsets[visit.blocks.stop]
        return FileRange(self._names[visit.file], self._sizes[visit.file], start, stop - start)

    def _decode(self, visit: Visit, stored: Any, columns: Sequence[int], verifies: bool = False) -> tuple[Chunk, Data]:
        """The elements from the first wanted one to the last, and the records of the whole blocks.

        A block's checksum covers its records. Their own are for TensorFlow, and are checked only if it `verifies`.
        """
        shard, blocks = self.shards[visit.file], slice(visit.blocks.start, visit.blocks.stop)
        offsets = self._offsets[visit.file][blocks.start : blocks.stop + 1].tolist()
        step, raw_bytes = self._decoder.framing.records_per_element, sum(shard.block_raw_bytes[blocks])
        try:
            for (start, stop), crc in zip(pairwise(offsets), shard.block_crc32c[blocks], strict=True):
                block = memoryview(stored)[start - offsets[0] : stop - offsets[0]]
                if len(block) != stop - start or _checksum(block) != crc:
                    reason = f"the checksum of the {stop - start} bytes there is wrong"
                    raise corrupt(self.storage.describe(shard.name), start, reason)
            data = decompress(stored, self._compression, raw_bytes)
            bounds = self._decoder.framing.find_records(data)
            if len(bounds) != sum(shard.block_elements[blocks]) * step + 1 or bounds[-1] != raw_bytes:
                raise Malformed("a block doesn't hold the elements that the index says")
            wanted = bounds[visit.rows[0][0] * step : visit.rows[-1][1] * step + 1]
            return self._decoder.decode(data, wanted, columns, not verifies), data
        except Malformed as error:
            raise corrupt(self.storage.describe(shard.name), offsets[0], error) from None

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        spec, where = self.storage.read_small(SPEC_NAME, MAX_METADATA_BYTES), self.storage.describe(SPEC_NAME)
        if spec != encode_spec(loadable(self.outline).spec):
            fault = missing(where) if spec is None else corrupt(where, 0, f"it is not the spec in {METADATA_NAME}")
            findings.report(Problem(f"{problem_of(fault).what} Only TensorFlow needs this file."))
        # Many shards are read side by side, and each having threads of its own would multiply them.
        threads = threads if len(self.shards) == 1 else 1
        yield from in_turn([self._salvage_shard(n, findings, threads) for n in range(len(self.shards))], findings)

    def _salvage_shard(self, number: int, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        shard, where = self.shards[number], self.storage.describe(self._names[number])
        problems = len(findings.problems)
        try:
            with self.storage.open(shard.name) as file:
                size = file.size()
                check_size(file, shard, where)
        except SnapshotError as error:
            findings.report(error)
            if not self.storage.is_file(shard.name):
                yield Gap(sum(shard.block_elements))
                return
        wrapper = wrapper_for(self._compression)
        found = FoundShard(self.storage, shard, self._offsets[number].tolist(), self._compression, size)
        visits = [
            Visit(number, range(block, block + 1), [(0, count)]) for block, count in enumerate(shard.block_elements)
        ]
        for block, result in enumerate(run_ahead((partial(self._try_block, own) for own in visits), threads)):
            if isinstance(result, SnapshotError):
                findings.report(result)
                yield from self._salvage_block(visits[block], found, findings)
            else:
                if wrapper is not None:
                    wrapper.include(result[1])
                yield result[0]
        if wrapper is not None and len(findings.problems) == problems:
            with self.storage.open(shard.name) as file:
                for offset, expected in ((0, wrapper.header), (int(self._offsets[number][-1]), wrapper.trailer())):
                    if file.read(offset, len(expected)) != expected:
                        findings.report(corrupt(where, offset, f"the {self._compression} header or trailer is wrong"))

    def _try_block(self, visit: Visit, shift: int = 0) -> tuple[Chunk, Data] | SnapshotError:
        name, _, offset, size = self._range_of(visit)
        try:
            with self.storage.open(name) as file:
                stored = file.read(offset + shift, size)
            return self._decode(visit, stored, range(len(self.outline.columns)), verifies=True)
        except SnapshotError as error:
            return error

    def _salvage_block(self, visit: Visit, found: FoundShard, findings: Findings) -> list[Chunk | Gap]:
        """The records have checksums of their own, which pick out the intact elements of a damaged block."""
        block, count = visit.blocks.start, visit.rows[0][1]
        if (shift := found.shift_of(block)) is not None:
            moved = self._try_block(visit, shift)
            return [Gap(count) if isinstance(moved, SnapshotError) else moved[0]]
        if not found.owns_records_of(block):
            note = (
                f"Where a block of {self.storage.describe(self._names[visit.file])} fails its checksum, its records "
                "may be another snapshot's, and count as lost. To take them on trust, recover the run's folder."
            )
            if note not in findings.notes:
                findings.notes.append(note)
            return [Gap(count)]
        items = list(salvage_stream(found.stream_of(block, count), self._decoder, Findings(), MIB))
        known = sum(item.size or 0 for item in items)
        if known > count:
            return [Gap(count)]
        share = chain([count - known], repeat(0))
        return [Gap(next(share)) if item.size is None else item for item in items]
