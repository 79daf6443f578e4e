"""Reading our own output in the TensorFlow format, whose metadata lists where each block is."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from snapshot_io._codecs import deflate, snappy
from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import Malformed, SnapshotError, corrupt, missing
from snapshot_io._formats.interface import Findings, Gap
from snapshot_io._formats.listed_source import BlockPart, ListedSource, check_size
from snapshot_io._formats.metadata import METADATA_NAME
from snapshot_io._formats.runs import stray_notes, unlisted_files
from snapshot_io._formats.tensorflow.dataset_spec import SPEC_NAME, component_code, encode_spec
from snapshot_io._formats.tensorflow.decoding import Decoder, Encoding
from snapshot_io._formats.tensorflow.salvage import in_turn, salvage_stream
from snapshot_io._formats.tensorflow.sink import wrapper_for
from snapshot_io._formats.tensorflow.streams import COMPRESSIONS, DataFile, SeekPoint, open_stream
from snapshot_io._limits import MAX_BLOCK_BYTES, MAX_METADATA_BYTES, MIB
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._threads import run_ahead
from snapshot_io._values.columns import Chunk
from snapshot_io._values.containers import offsets_of
from snapshot_io._values.dtypes import INT64, Array
from snapshot_io._values.schema import Schema
from snapshot_io._values.specs import TensorSpec


def schema_for_tensorflow(schema: Schema) -> Schema:
    """An empty snapshot may have no spec, and TensorFlow loads nothing without one."""
    return schema if schema.fields else Schema(TensorSpec((), INT64))


def describe_to_tensorflow(record: SnapshotMetadataRecord, schema: Schema) -> dict[str, bytes]:
    """Fill in the record's dtypes, and return the files that TensorFlow needs beside it."""
    schema = schema_for_tensorflow(schema)
    record.dtype[:] = map(component_code, schema.fields)
    return {SPEC_NAME: encode_spec(schema.spec)}


class IndexedSource(ListedSource):
    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self._compression = self.record.manifest.compression
        self.decodes_in_python = self._compression == "none"
        self._decoder = Decoder(self.outline, Encoding(2, ()))
        wrapper = wrapper_for(self._compression)
        self._layout = self._layout._replace(lanes=[sum(shard.block_elements) for shard in self.shards])
        self._offsets = []
        self._sizes_checked: set[int] = set()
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

    def files(self) -> list[str]:
        return [*super().files(), SPEC_NAME]

    def block_bytes(self, blocks: Array) -> Array:
        return np.array([self.shards[shard].block_raw_bytes[n] for shard, own in self._by_shard(blocks) for n in own])

    def _span(self, shard: int, block: int) -> tuple[int, int]:
        start, stop = self._offsets[shard][block : block + 2].tolist()
        return start, stop - start

    def _read_parts(self, file: InputFile, parts: list[BlockPart], columns: Sequence[int]) -> list[Chunk]:
        shard = parts[0].shard
        if shard not in self._sizes_checked:
            check_size(file, self.shards[shard], self.storage.describe(self._names[shard]))
            self._sizes_checked.add(shard)
        return [self._read_blocks(file, parts, columns)[0]]

    def _read_blocks(self, file: InputFile, parts: list[BlockPart], columns: Sequence[int]) -> tuple[Chunk, bytes]:
        """The elements, and the records of the whole blocks. Consecutive blocks decompress and decode as one."""
        shard, blocks = self.shards[parts[0].shard], slice(parts[0].block, parts[-1].block + 1)
        offsets = self._offsets[parts[0].shard][blocks.start : blocks.stop + 1].tolist()
        step, raw_bytes = self._decoder.framing.records_per_element, sum(shard.block_raw_bytes[blocks])
        stored = file.read(offsets[0], offsets[-1] - offsets[0])
        try:
            for (start, stop), crc in zip(pairwise(offsets), shard.block_crc32c[blocks], strict=True):
                block = memoryview(stored)[start - offsets[0] : stop - offsets[0]]
                if len(block) != stop - start or checksum(block) != crc:
                    reason = f"the checksum of the {stop - start} bytes there is wrong"
                    raise corrupt(self.storage.describe(shard.name), start, reason)
            data = self._decompress(stored, raw_bytes)
            bounds = self._decoder.framing.find_records(data)
            if len(bounds) != sum(shard.block_elements[blocks]) * step + 1 or bounds[-1] != raw_bytes:
                raise Malformed("a block doesn't hold the elements that the index says")
            first, count = parts[0].start, sum(part.stop - part.start for part in parts)
            return self._decoder.decode(data, bounds[first * step : (first + count) * step + 1], columns), data
        except Malformed as error:
            raise corrupt(self.storage.describe(shard.name), offsets[0], error) from None

    def _decompress(self, stored: bytes, size: int) -> bytes:
        if self._compression == "none":
            return bytes(stored)
        return (
            snappy.decompress_framed(stored)
            if self._compression == "snappy"
            else deflate.decompress_block(stored, size)
        )

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        spec, where = self.storage.read_small(SPEC_NAME, MAX_METADATA_BYTES), self.storage.describe(SPEC_NAME)
        if spec != encode_spec(schema_for_tensorflow(self.outline).spec):
            fault = missing(where) if spec is None else corrupt(where, 0, f"it is not the spec in {METADATA_NAME}")
            findings.report(f"{fault} Only TensorFlow needs this file.")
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
        # A file of another size may be another file, whose sound records must not pass for these.
        is_listed_file = size == shard.stored_bytes or self._is_cut_copy(number, size)
        tasks = (
            partial(self._try_block, BlockPart(number, block, 0, n)) for block, n in enumerate(shard.block_elements)
        )
        for block, result in enumerate(run_ahead(tasks, threads)):
            if isinstance(result, SnapshotError):
                findings.report(result)
                yield from self._salvage_block(number, block, size, is_listed_file)
            else:
                if wrapper is not None:
                    wrapper.include(result[1])
                yield result[0]
        if wrapper is not None and len(findings.problems) == problems:
            with self.storage.open(shard.name) as file:
                for offset, expected in ((0, wrapper.header), (int(self._offsets[number][-1]), wrapper.trailer())):
                    if file.read(offset, len(expected)) != expected:
                        findings.report(corrupt(where, offset, f"the {self._compression} header or trailer is wrong"))

    def _is_cut_copy(self, number: int, size: int) -> bool:
        other_sizes = {shard.stored_bytes for shard in self.shards}
        return size < self.shards[number].stored_bytes and size not in other_sizes

    def _try_block(self, part: BlockPart) -> tuple[Chunk, bytes] | SnapshotError:
        try:
            with self.storage.open(self._names[part.shard]) as file:
                return self._read_blocks(file, [part], range(len(self.outline.columns)))
        except SnapshotError as error:
            return error

    def _salvage_block(self, number: int, block: int, file_size: int, trusted: bool) -> Iterator[Chunk | Gap]:
        """The records have checksums of their own, which pick out the intact elements of a damaged block."""
        (offset, size), count = self._span(number, block), self.shards[number].block_elements[block]
        file = DataFile(self._names[number], min(offset + size, file_size), count)
        compression = "raw" if wrapper_for(self._compression) else self._compression
        stream = open_stream(self.storage, file, compression, SeekPoint(0, offset), seekable=True)
        findings = Findings()
        items = list(salvage_stream(stream, self._decoder, findings, MIB))
        unknown, known = sum(item.size is None for item in items), sum(item.size or 0 for item in items)
        # Sound records under a wrong block checksum are those of another file.
        if not trusted or not findings.problems or known > count:
            items = [Gap(count)]
        elif unknown:
            share = iter([count - known] + [0] * unknown)
            items = [Gap(next(share)) if item.size is None else item for item in items]
        yield from items
