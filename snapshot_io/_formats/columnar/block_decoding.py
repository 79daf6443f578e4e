"""The decoding of a block, from its header and its bytes to columns of the snapshot's types."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.caches import Cache
from snapshot_io._base.errors import Malformed, UnsupportedError
from snapshot_io._base.limits import KIB, MAX_RANK
from snapshot_io._base.profiling import timed
from snapshot_io._codecs import wire
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import (
    Chunk,
    Column,
    TensorSpec,
    common_shape_of,
    flat_values,
    object_array,
    shape_fits,
)
from snapshot_io._columns.containers import VarLen, offsets_of, ranges_joined, ranges_of, shaped
from snapshot_io._columns.dtypes import INT64, UINT8, Array
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.fragments import Fields
from snapshot_io._formats.columnar.pages import Request, read_streams
from snapshot_io._formats.columnar.shard_files import DICTIONARY, KEPT, ONCE, SMALL_BLOCK_BYTES, SMALL_STREAM_BYTES
from snapshot_io._formats.columnar.shards import BlockPlace
from snapshot_io._formats.columnar.tensors import BlockBody, StoredTensor
from snapshot_io._formats.table import Range, covering, places_in
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, TensorMetadata
from snapshot_io._schema.schema import Conversion, Schema
from snapshot_io._schema.selection import edited
from snapshot_io._storage.base import InputFile, Prefetched, merged

_ROLES = (TensorMetadata.VALUES, TensorMetadata.LENGTHS, TensorMetadata.SHAPES)
# Decoding this many stored bytes costs about as much as finding one more row's pages.
_WORTH_SKIPPING = 8 * KIB
# Gives the values [start, stop) of a tensor.
_Values = Callable[[StoredTensor, int, int], Array]
_Needs = Iterator[tuple[int, int, int]]  # The offset, size and kind of each Need.


class ItemRanges(NamedTuple):
    """The items [start, stop) of each of some rows' arrays in one column."""

    column: int
    rows: Array
    starts: Array
    stops: Array


def bytes_in(chunk: Chunk, *arguments: Any) -> int:
    return sum(flat_values(column).nbytes for column in chunk.columns)


class StoredBlock:
    """A block in a file. Columns are looked into when they are first asked for."""

    def __init__(self, header: SnapshotTensorMetadata, num_elements: int, body: BlockBody, schema: Schema) -> None:
        self.num_elements = num_elements
        self._body = body
        self._specs = schema.columns
        self._described = {(tensor.column, tensor.role): tensor for tensor in header.tensor_metadata}
        self._columns: dict[int, _StoredColumn] = {}

    def _column(self, number: int) -> "_StoredColumn":
        if (column := self._columns.get(number)) is None:
            described = [self._described.get((number, role)) for role in _ROLES]
            column = _StoredColumn(described, self._specs[number], self.num_elements, self._body)
        return self._columns.setdefault(number, column)

    def table_bytes(self) -> int:
        """The most that it comes to hold of lengths and shapes, and of the offsets that those give."""
        tables = (tensor for (_, role), tensor in self._described.items() if role != TensorMetadata.VALUES)
        return 2 * sum(max(0, tensor.tensor_size_bytes) for tensor in tables)

    def first_needs(self, rows: list[Range], columns: Sequence[int]) -> _Needs:
        """What can be asked for from the header alone: the shapes and lengths, small streams, or all that there is."""
        share = sum(stop - start for start, stop in rows) / self.num_elements
        is_whole = share >= (1 / 4 if self._body.size <= SMALL_BLOCK_BYTES else 1)
        for number in columns:
            *tables, _ = tensors = self._column(number).tensors
            for tensor in tensors:
                for stream in tensor.streams:
                    offset, size = stream.whole_range()
                    if stream.dictionary:
                        yield stream.dictionary, 0, DICTIONARY
                    if is_whole or tensor in tables or size <= SMALL_STREAM_BYTES:
                        yield offset, size, ONCE if is_whole else KEPT

    def page_needs(self, file: Prefetched, rows: list[Range], columns: Sequence[int]) -> _Needs:
        """What `take` reads besides."""
        starts, stops = np.array([(rows[0][0], rows[-1][1])] if self._are_close(rows) else rows).T
        for number in columns:
            column = self._column(number)
            yield from _page_needs(file, column.requests(file, *column.items_in(file, starts, stops)))

    def item_needs(self, file: Prefetched, wanted: ItemRanges) -> _Needs:
        """What `read_items` reads besides the first needs."""
        column = self._column(wanted.column)
        return _page_needs(file, column.requests(file, *covering(*column.items_of(file, wanted))))

    @timed("decode", bytes_in)
    def read(self, file: InputFile, start: int, stop: int, columns: Sequence[int]) -> Chunk:
        stored = list(map(self._column, columns))
        # What is known beforehand is decompressed in one call. For a whole block that is everything.
        known = {tensor: rest for column in stored for tensor, *rest in column.known_values(start, stop)}
        requests = {tensor: tensor.requests(first, last) for tensor, (first, last) in known.items()}
        streams = iter(read_streams(file, [request for own in requests.values() for request in own]))
        arrays = {tensor: tensor.assemble(list(islice(streams, len(own)))) for tensor, own in requests.items()}

        def values(tensor: StoredTensor, first: int, last: int) -> Array:
            if tensor not in known:
                return tensor.read(file, first, last)
            return arrays[tensor][first - known[tensor][0] : last - known[tensor][0]]

        return Chunk(stop - start, [column.read(values, start, stop) for column in stored])

    def _are_close(self, rows: list[Range]) -> bool:
        """Whether to decode what lies between them too."""
        skipped = rows[-1][1] - rows[0][0] - sum(stop - start for start, stop in rows)
        return skipped * self._body.size / self.num_elements <= len(rows) * _WORTH_SKIPPING

    def take(self, file: InputFile, rows: list[Range], columns: Sequence[int]) -> Chunk:
        """Some ascending ranges of rows, end to end."""
        if len(rows) == 1:
            return self.read(file, *rows[0], columns)
        starts, stops = np.array(rows).T
        wanted = ranges_joined(starts, stops)
        if self._are_close(rows):
            return self.read(file, rows[0][0], rows[-1][1], columns).take(wanted - rows[0][0])
        return self._take_apart(file, starts, stops, wanted, columns)

    @timed("decode", bytes_in)
    def _take_apart(self, file: InputFile, starts: Array, stops: Array, rows: Array, columns: Sequence[int]) -> Chunk:
        return Chunk(len(rows), [self._column(number).take(file, starts, stops, rows) for number in columns])

    def read_one(self, file: InputFile, row: int, columns: Sequence[int]) -> list[Any]:
        return [(self._columns.get(number) or self._column(number)).read_one(file, row) for number in columns]

    def has_items_of(self, column: int) -> bool:
        return True

    def shapes(self, file: InputFile, rows: Array, column: int, in_bytes: bool) -> Array:
        return self._column(column).shapes(file, rows, in_bytes)

    @timed("decode", lambda items, *arguments: items.nbytes)
    def read_items(self, file: InputFile, wanted: ItemRanges) -> Array:
        column = self._column(wanted.column)
        starts, stops = column.items_of(file, wanted)
        if len(starts) == 1:
            return column.read_items(partial(_read_tensor, file), int(starts[0]), int(stops[0]))
        lows, highs = covering(starts, stops)
        return ranges_of(column.take_items(file, lows, highs), places_in(lows, highs, starts), stops - starts)


def _page_needs(file: Prefetched, requests: list[Request]) -> _Needs:
    pages = (stream.stored_range(start, stop) for stream, start, stop in requests)
    return ((*own, ONCE) for own in merged(own for own in pages if not file.holds(*own)))


def _read_tensor(file: InputFile, tensor: StoredTensor, start: int, stop: int) -> Array:
    return tensor.read(file, start, stop)


class _StoredColumn:
    """One column of a stored block. Its items are the numbers or the strings of all its elements, end to end."""

    def __init__(self, described: list[TensorMetadata | None], spec: TensorSpec, count: int, body: BlockBody) -> None:
        is_string = dtypes.is_string(spec.dtype)
        values, self._lengths, self._shapes = (
            None if tensor is None else StoredTensor(tensor, dtype, body)
            for tensor, dtype in zip(described, (UINT8 if is_string else spec.dtype, INT64, INT64), strict=True)
        )
        if values is None or is_string != (self._lengths is not None):
            raise Malformed("a block lacks a column's tensors")
        self._values = values
        self.tensors = [tensor for tensor in (self._shapes, self._lengths, values) if tensor is not None]
        self._spec = spec
        self._count = count
        self._is_text = spec.dtype.kind == "U"
        self._items = self._lengths or values
        self._shape = self._items.shape[1:]
        self._items_per_row = math.prod(self._shape)
        self._rows: VarLen | None = None
        self._string_offsets: Array | None = None
        if self._shapes is None:
            if self._items.shape[:1] != (count,) or not shape_fits(self._shape, spec.shape):
                raise Malformed(f"a column of shape {self._items.shape} doesn't fit {count} elements of {spec}")
        elif len(shape := self._shapes.shape) != 2 or shape[0] != count or shape[1] > MAX_RANK:
            raise Malformed(f"a block of {count} elements has a table of shapes of shape {shape}")

    def known_values(self, start: int, stop: int) -> list[tuple[StoredTensor, int, int]]:
        """The values that some rows need of each tensor, as far as they are known before any is read."""
        if len(self.tensors) == 1:
            return [(self._values, start * self._items_per_row, stop * self._items_per_row)]
        if stop - start == self._count:
            return [(tensor, 0, tensor.size) for tensor in self.tensors]
        if self._rows is not None or self._string_offsets is not None:
            return []
        return [(tensor, 0, tensor.size) for tensor in self.tensors[:-1]]

    def items_in(self, file: InputFile, starts: Array, stops: Array) -> tuple[Array, Array]:
        if self._shapes is None:
            return starts * self._items_per_row, stops * self._items_per_row
        offsets = self._rows_from(partial(_read_tensor, file), self._shapes).offsets
        return offsets[starts], offsets[stops]

    def items_of(self, file: InputFile, wanted: ItemRanges) -> tuple[Array, Array]:
        firsts, ends = self.items_in(file, wanted.rows, wanted.rows + 1)
        if ((wanted.starts < 0) | (wanted.starts > wanted.stops) | (wanted.stops > ends - firsts)).any():
            raise Malformed("an array has fewer items than its shape calls for")
        return firsts + wanted.starts, firsts + wanted.stops

    def requests(self, file: InputFile, starts: Array, stops: Array) -> list[Request]:
        """The values of some ranges of items."""
        if self._lengths is not None:
            offsets = self._offsets_of_strings(partial(_read_tensor, file))
            starts, stops = offsets[starts], offsets[stops]
        return [own for one in zip(starts.tolist(), stops.tolist(), strict=True) for own in self._values.requests(*one)]

    def read(self, values: _Values, start: int, stop: int) -> Column:
        if self._shapes is None:
            items = self.read_items(values, start * self._items_per_row, stop * self._items_per_row)
            return items.reshape(stop - start, *self._shape)
        rows = self._rows_from(values, self._shapes)
        offsets = rows.offsets[start : stop + 1]
        items = self.read_items(values, int(offsets[0]), int(offsets[-1]))
        return VarLen(items, rows.shapes[start:stop].copy(), offsets - offsets[0])

    def take(self, file: InputFile, starts: Array, stops: Array, rows: Array) -> Column:
        items = self.take_items(file, *self.items_in(file, starts, stops))
        if self._rows is None:
            return items.reshape(len(rows), *self._shape)
        return VarLen(items, self._rows.shapes[rows])

    def take_items(self, file: InputFile, starts: Array, stops: Array) -> Array:
        if self._lengths is None:
            return self._values.read_ranges(file, starts, stops)
        offsets, items = self._offsets_of_strings(partial(_read_tensor, file)), ranges_joined(starts, stops)
        data = self._values.read_ranges(file, offsets[starts], offsets[stops])
        return object_array(self._cut(data, offsets_of(offsets[items + 1] - offsets[items]).tolist()))

    def read_one(self, file: InputFile, row: int) -> Any:
        if len(self.tensors) == 1:
            items = self._values.read(file, row * self._items_per_row, (row + 1) * self._items_per_row)
            return items.reshape(self._shape) if self._shape else items[0]
        values = partial(_read_tensor, file)
        if self._shapes is not None:
            rows = self._rows_from(values, self._shapes)
            start, stop = rows.offsets[row : row + 2].tolist()
            return shaped(self.read_items(values, start, stop), rows.shapes[row].tolist())
        if self._shape:
            return self.read(values, row, row + 1)[0]
        return self._read_strings(values, row, row + 1)[0]

    def shapes(self, file: InputFile, rows: Array, in_bytes: bool) -> Array:
        values = partial(_read_tensor, file)
        if in_bytes and self._lengths is not None:  # Empty lists are stored as numbers.
            (starts, stops), offsets = self.items_in(file, rows, rows + 1), self._offsets_of_strings(values)
            return np.asarray(offsets[stops] - offsets[starts])[:, None]
        if self._shapes is None:
            return np.full((len(rows), len(self._shape)), self._shape, INT64)
        return np.asarray(self._rows_from(values, self._shapes).shapes[rows])

    def read_items(self, values: _Values, start: int, stop: int) -> Array:
        if self._lengths is None:
            return values(self._values, start, stop)
        return object_array(self._read_strings(values, start, stop))

    def _read_strings(self, values: _Values, start: int, stop: int) -> list[Any]:
        bounds = self._offsets_of_strings(values)[start : stop + 1].tolist()
        return self._cut(values(self._values, bounds[0], bounds[-1]), bounds)

    def _offsets_of_strings(self, values: _Values) -> Array:
        if self._string_offsets is None:
            self._string_offsets = _checked_offsets(values(self._items, 0, self._items.size), self._values.size)
        return self._string_offsets

    def _cut(self, joined: Array, bounds: list[int]) -> list[Any]:
        """The first of the bounds is where `joined` starts."""
        data, first = joined.data, bounds[0]
        strings = [data[a - first : b - first].tobytes() for a, b in pairwise(bounds)]
        return dtypes.decode_texts(strings) if self._is_text else strings

    def _rows_from(self, values: _Values, table: StoredTensor) -> VarLen:
        if self._rows is not None:
            return self._rows
        shapes = values(table, 0, table.size).reshape(table.shape)
        if self._spec.shape == (None,) and table.shape[1] == 1:
            self._rows = VarLen(np.empty(0), shapes, _checked_offsets(shapes[:, 0], self._items.size))
            return self._rows
        absent = shapes < 0
        # In floats first, since a product of damaged dimensions could wrap around to look right.
        largest = np.maximum(shapes, 1).prod(axis=1, dtype=np.float64).max()
        if largest > 2**58 or shapes.min(initial=0) < -1 or (absent[:, :-1] > absent[:, 1:]).any():
            raise Malformed("an element claims an impossible shape")
        rows = VarLen(np.empty(0), shapes, _checked_offsets(np.abs(shapes).prod(axis=1), self._items.size))
        shape = common_shape_of(rows)
        if self._spec.shape is not None and (shape is None or not shape_fits(shape, self._spec.shape)):
            raise Malformed(f"a column of shape {shape} doesn't fit {self._spec}")
        self._rows = rows
        return rows


def _checked_offsets(sizes: Array, total: int) -> Array:
    offsets = offsets_of(sizes)
    if offsets[-1] != total or sizes.min(initial=0) < 0 or offsets.min() < 0:
        raise Malformed("the lengths in a column don't add up to its values")
    return offsets


class _BlockSchema:
    """A schema that blocks were stored under, and the ways from it to the snapshot's."""

    def __init__(self, schema: Schema, target: Schema, fields: Fields | None) -> None:
        self.schema = schema
        shown, self._stored_columns = fields.shown(schema.root) if fields else edited(schema.root, {})
        self._shown = schema.with_root(shown)
        self._target = target
        self._conversions: Cache[Conversion] = Cache()
        columns = range(len(target.columns))
        whole = self.conversion(columns)
        self.is_like_target = whole.changes_nothing and list(whole.source_columns) == list(columns)

    def conversion(self, columns: Sequence[int]) -> Conversion:
        key = tuple(columns)
        if (conversion := self._conversions.get(key)) is None:
            conversion = Conversion(self._shown, self._target, key)
            conversion.source_columns = [self._stored_columns[number] for number in conversion.source_columns]
            self._conversions.put(key, conversion)
        return conversion


class _ConvertedBlock:
    """A stored block whose own columns are not the snapshot's, and are converted as they are read."""

    def __init__(self, block: StoredBlock, source: _BlockSchema) -> None:
        self.num_elements = block.num_elements
        self._block = block
        self._source = source

    def table_bytes(self) -> int:
        return self._block.table_bytes()

    def first_needs(self, rows: list[Range], columns: Sequence[int]) -> _Needs:
        return self._block.first_needs(rows, self._source.conversion(columns).source_columns)

    def page_needs(self, file: Prefetched, rows: list[Range], columns: Sequence[int]) -> _Needs:
        return self._block.page_needs(file, rows, self._source.conversion(columns).source_columns)

    def read(self, file: InputFile, start: int, stop: int, columns: Sequence[int]) -> Chunk:
        conversion = self._source.conversion(columns)
        return conversion.apply(self._block.read(file, start, stop, conversion.source_columns))

    def take(self, file: InputFile, rows: list[Range], columns: Sequence[int]) -> Chunk:
        conversion = self._source.conversion(columns)
        return conversion.apply(self._block.take(file, rows, conversion.source_columns))

    def read_one(self, file: InputFile, row: int, columns: Sequence[int]) -> list[Any]:
        conversion = self._source.conversion(columns)
        if conversion.changes_nothing:
            return self._block.read_one(file, row, conversion.source_columns)
        return [column[0] for column in self.read(file, row, row + 1, columns).columns]

    def has_items_of(self, column: int) -> bool:
        """Whether the next three methods can be asked about it."""
        return self._source.conversion([column]).column_of_items is not None

    def _own(self, column: int) -> int:
        own = self._source.conversion([column]).column_of_items
        assert own is not None
        return own

    def shapes(self, file: InputFile, rows: Array, column: int, in_bytes: bool) -> Array:
        return self._block.shapes(file, rows, self._own(column), in_bytes)

    def item_needs(self, file: Prefetched, wanted: ItemRanges) -> _Needs:
        return self._block.item_needs(file, wanted._replace(column=self._own(wanted.column)))

    def read_items(self, file: InputFile, wanted: ItemRanges) -> Array:
        return self._block.read_items(file, wanted._replace(column=self._own(wanted.column)))


OpenedBlock: TypeAlias = StoredBlock | _ConvertedBlock


class BlockOpener:
    """The opener of one snapshot's blocks. In one that `is_all_1001`, every block has the `outline`'s columns.

    `fields` are those of a fragment, whose blocks may have others, under other names.
    """

    def __init__(self, outline: Schema, is_all_1001: bool, fields: Fields | None = None) -> None:
        self._fields = fields
        self.outline = outline
        self._is_all_1001 = is_all_1001
        self._sources: Cache[_BlockSchema] = Cache()

    def open(self, header: bytes, place: BlockPlace, shard_schema: str, find: FindDictionary) -> OpenedBlock:
        """`shard_schema` is the JSON for a block of version 1001, which has none itself, or "" if it isn't known."""
        described = wire.parse(SnapshotTensorMetadata, header)
        text, count = described.schema, place.num_elements
        body = BlockBody(place.record_offset, place.record_bytes, find)
        if not text and self._is_all_1001:
            return StoredBlock(described, count, body, self.outline)
        source = self._source(text or shard_schema)
        # The outline's shapes may be the narrower, and then the block is checked against them.
        if source.is_like_target:
            return StoredBlock(described, count, body, self.outline)
        return _ConvertedBlock(StoredBlock(described, count, body, source.schema), source)

    def columns_in(self, text: bytes, columns: Sequence[int]) -> list[int] | None:
        """The numbers that a block with this schema has for some columns, if they need no conversion."""
        if not text and self._is_all_1001:
            return list(columns)
        try:
            conversion = self._source(text.decode()).conversion(columns)
        except (Malformed, UnicodeDecodeError):
            return None
        return list(conversion.source_columns) if conversion.changes_nothing else None

    def _source(self, text: str) -> _BlockSchema:
        if (source := self._sources.get(text)) is not None:
            return source
        if not text:
            raise Malformed("nothing tells a block's spec")
        try:
            schema = Schema.from_json(text)
        except UnsupportedError as error:
            # The snapshot's own schema holds every block's, and that one was understood.
            raise Malformed(f"a block's spec is not the snapshot's ({error})") from None
        return self._sources.put(text, _BlockSchema(schema, self.outline, self._fields), 4 * len(text) + KIB)
