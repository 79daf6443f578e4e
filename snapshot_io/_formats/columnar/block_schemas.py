"""Reading blocks, each of which has a schema of its own, as columns of the snapshot's schema."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from snapshot_io._codecs import wire
from snapshot_io._errors import Malformed, UnsupportedError
from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._formats.columnar.block_decoding import StoredBlock
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.shard_index import BlockPlace
from snapshot_io._formats.columnar.tensors import Body
from snapshot_io._limits import KIB, MIB
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata
from snapshot_io._storage.base import InputFile
from snapshot_io._types.columns import Chunk
from snapshot_io._types.conversion import Conversion
from snapshot_io._types.dtypes import Array
from snapshot_io._types.schema import Schema

_CACHE_BYTES = 32 * MIB


class _Source:
    """A schema that blocks were stored under, and the ways from it to the snapshot's."""

    def __init__(self, schema: Schema, target: Schema) -> None:
        self.schema = schema
        self._target = target
        self._conversions: BoundedCache[Conversion] = BoundedCache(16)
        columns = range(len(target.columns))
        whole = self.conversion(columns)
        self.is_like_target = whole.changes_nothing and list(whole.source_columns) == list(columns)

    def conversion(self, columns: Sequence[int]) -> Conversion:
        key = tuple(columns)
        return self._conversions.get(key) or self._conversions.put(key, Conversion(self.schema, self._target, key), 1)


class ConvertedBlock:
    """Like a StoredBlock, for one whose own columns are not the snapshot's."""

    def __init__(self, block: StoredBlock, source: _Source) -> None:
        self.num_elements = block.num_elements
        self._block = block
        self._source = source

    def stored_ranges(self, start: int, stop: int, columns: Sequence[int]) -> list[tuple[int, int]]:
        return self._block.stored_ranges(start, stop, self._source.conversion(columns).source_columns)

    def read(self, file: InputFile, start: int, stop: int, columns: Sequence[int]) -> Chunk:
        conversion = self._source.conversion(columns)
        return conversion.apply(self._block.read(file, start, stop, conversion.source_columns))

    def take(self, file: InputFile, rows: Array, columns: Sequence[int]) -> Chunk:
        conversion = self._source.conversion(columns)
        return conversion.apply(self._block.take(file, rows, conversion.source_columns))

    def read_one(self, file: InputFile, row: int, columns: Sequence[int]) -> list[Any]:
        conversion = self._source.conversion(columns)
        if conversion.changes_nothing:
            return self._block.read_one(file, row, conversion.source_columns)
        return [column[0] for column in self.read(file, row, row + 1, columns).columns]

    def ranges_of_shapes(self, column: int) -> list[tuple[int, int]]:
        return self._block.ranges_of_shapes(self._own_column(column))

    def item_counts(self, file: InputFile, rows: Array, column: int) -> Array:
        return self._block.item_counts(file, rows, self._own_column(column))

    def _own_column(self, column: int) -> int:
        """A field that is one column was one before it widened, with the same number of items."""
        own = self._source.conversion([column]).source_columns
        if len(own) != 1:
            raise Malformed("a block's spec doesn't fit the snapshot's")
        return own[0]


Block: TypeAlias = StoredBlock | ConvertedBlock


class BlockOpener:
    """Opens the blocks of one snapshot. In one that `is_all_1001`, every block has the `outline`'s columns."""

    def __init__(self, outline: Schema, is_all_1001: bool) -> None:
        self.outline = outline
        self._is_all_1001 = is_all_1001
        self._sources: BoundedCache[_Source] = BoundedCache(_CACHE_BYTES)

    def open(self, header: bytes, place: BlockPlace, shard_schema: str, find: FindDictionary) -> Block:
        """`shard_schema` is the JSON for a block of version 1001, which has none itself, or "" if it isn't known."""
        described = wire.parse(SnapshotTensorMetadata, header)
        text, count = described.schema, place.num_elements
        body = Body(place.record_offset, place.record_bytes, find)
        if not text and self._is_all_1001:
            return StoredBlock(described, count, body, self.outline)
        source = self._source(text or shard_schema)
        # The outline's shapes may be the narrower, and then the block is checked against them.
        if source.is_like_target:
            return StoredBlock(described, count, body, self.outline)
        return ConvertedBlock(StoredBlock(described, count, body, source.schema), source)

    def columns_in(self, text: bytes, columns: Sequence[int]) -> list[int] | None:
        """The numbers that a block with this schema has for some columns, if they need no conversion."""
        if not text and self._is_all_1001:
            return list(columns)
        try:
            conversion = self._source(text.decode()).conversion(columns)
        except (Malformed, UnicodeDecodeError):
            return None
        return list(conversion.source_columns) if conversion.changes_nothing else None

    def _source(self, text: str) -> _Source:
        if (source := self._sources.get(text)) is not None:
            return source
        if not text:
            raise Malformed("nothing tells a block's spec")
        try:
            schema = Schema.from_json(text)
        except UnsupportedError as error:
            # The snapshot's own schema holds every block's, and that one was understood.
            raise Malformed(f"a block's spec is not the snapshot's ({error})") from None
        return self._sources.put(text, _Source(schema, self.outline), 4 * len(text) + KIB)
