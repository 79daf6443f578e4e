"""The decoding of TensorFlow's records into columns."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import add, itemgetter
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._base.profiling import timed
from snapshot_io._codecs import snappy, wire
from snapshot_io._codecs.wire import varint
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import (
    Chunk,
    Column,
    TensorSpec,
    flat_values,
    from_shapes,
    object_array,
    shape_fits,
    shape_fitting,
    stack,
)
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import BYTES, UINT8, Array
from snapshot_io._formats.tensorflow.records import HEADER_BYTES, TRAILER_BYTES, Data, Framing, check_records
from snapshot_io._formats.tensorflow.tensors import decode_tensor, decode_variant, element_shape, from_content
from snapshot_io._proto.snapshot_pb2 import SnapshotRecord, SnapshotTensorMetadata
from snapshot_io._proto.tensor_pb2 import TensorProto
from snapshot_io._schema.field_type import type_of
from snapshot_io._schema.schema import Schema

_MAX_KNOWN_HEADS = 4096
_PREFIX = itemgetter(0)
_STRING_START = wire.tensor_start(dtypes.code_of(BYTES), (), 1)[:-1]


class RecordEncoding(NamedTuple):
    """The way that an element's components become records."""

    version: int
    codes: tuple[int, ...]  # The DataType of each component, where the metadata gives them.
    tensors_in_snappy: bool = False

    def framing(self, components: int) -> Framing:
        return Framing(True, components) if self.version == 2 else Framing(False, 1 + self.tensors_in_snappy)

    def components(self, data: bytes, bounds: Sequence[int]) -> Sequence[TensorProto]:
        """The tensors of the one element whose records lie between `bounds`."""
        if self.version == 2:
            return [wire.parse(TensorProto, data[a + HEADER_BYTES : b - TRAILER_BYTES]) for a, b in pairwise(bounds)]
        records = [data[start + 8 : stop] for start, stop in pairwise(bounds)]
        return list(self._unpack(*records)) if self.tensors_in_snappy else wire.parse(SnapshotRecord, records[0]).tensor

    def _unpack(self, header: bytes, block: bytes) -> Iterator[TensorProto]:
        described = wire.parse(SnapshotTensorMetadata, header).tensor_metadata
        sizes, content = [tensor.tensor_size_bytes for tensor in described], snappy.decompress_raw(block)
        if len(described) != len(self.codes) or min(sizes, default=0) < 0 or sum(sizes) != len(content):
            raise Malformed("an element's tensors don't match their description")
        for code, tensor, (start, stop) in zip(
            self.codes, described, pairwise(accumulate(sizes, initial=0)), strict=True
        ):
            dtype = dtypes.from_code(code)
            if dtype is None or dtypes.is_string(dtype):
                yield wire.parse(TensorProto, bytes(content[start:stop]))
            else:
                from_content(content[start:stop], dtype, element_shape(tensor))
                yield TensorProto(
                    dtype=code, tensor_shape=tensor.tensor_shape, tensor_content=bytes(content[start:stop])
                )


class _Head(NamedTuple):
    """The start of a record of some length. Any other that starts so has the same dtype and shape."""

    prefix: bytes
    shape: tuple[int, ...]


class RecordDecoder:
    """The decoder of one snapshot's records into columns."""

    def __init__(self, outline: Schema, encoding: RecordEncoding) -> None:
        self.outline = outline
        self.encoding = encoding
        counts = [getattr(field, "components", 1) for field in outline.fields]
        self._first_components = list(accumulate(counts, initial=0))
        self.framing = encoding.framing(self._first_components[-1])
        self._owners = [number for number, span in enumerate(outline.spans) for _ in range(span.stop - span.start)]
        self._heads: list[dict[int, _Head]] = [{} for _ in outline.fields]

    @timed("decode", lambda result, self, data, bounds, *others: int(bounds[-1] - bounds[0]))
    def decode(self, data: Data, bounds: Array, columns: Sequence[int], is_checked: bool = False) -> Chunk:
        """The whole elements, at least one, whose records lie between `bounds`.

        `is_checked` says that another checksum has covered those bytes, so that the records' own needn't be read.
        """
        step = self.framing.records_per_element
        count, fields = (len(bounds) - 1) // step, dict.fromkeys(self._owners[column] for column in columns)
        if self.framing.checksummed:
            if not is_checked:
                check_records(data, bounds, step)
            decoded = self._from_records(fields, data, bounds)
        else:
            data, edges = bytes(data), bounds.tolist()
            elements = [
                self._from_one_record(fields, data, edges[at : at + step + 1]) for at in range(0, count * step, step)
            ]
            decoded = {field: _stack_all([element[field] for element in elements]) for field in fields}
        result = []
        for column in columns:
            field = self._owners[column]
            values = decoded[field][column - self.outline.spans[field].start]
            result.append(
                _as_text(values, int(bounds[0])) if self.outline.columns[column].dtype.kind == "U" else values
            )
        return Chunk(count, result)

    def could_be(self, component: int, record: bytes) -> bool:
        """Whether a record's payload would fit as that component."""
        field = int(np.searchsorted(self._first_components, component, "right")) - 1
        try:
            return not type_of(self.outline.fields[field]).columns or bool(
                self._arrays(field, wire.parse(TensorProto, record))
            )
        except Malformed:
            return False

    def _from_one_record(self, fields: Any, data: bytes, bounds: list[int]) -> dict[int, list[Array]]:
        try:
            protos = self.encoding.components(data, bounds)
            if len(protos) != self._first_components[-1]:
                raise Malformed(f"an element has {len(protos)} components, not {self._first_components[-1]}")
            return {field: self._arrays(field, protos[self._first_components[field]]) for field in fields}
        except Malformed as error:
            raise Malformed(str(error), bounds[0]) from None

    def _arrays(self, field: int, proto: TensorProto) -> list[Array]:
        spec = self.outline.fields[field]
        arrays = decode_variant(proto, spec) if proto.dtype == dtypes.VARIANT_CODE else [decode_tensor(proto)[0]]
        expected = self.outline.columns[self.outline.spans[field]]
        if len(arrays) != len(expected) or not all(
            array.dtype == dtypes.in_memory(column.dtype) and shape_fits(array.shape, column.shape)
            for array, column in zip(arrays, expected, strict=True)
        ):
            found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
            raise Malformed(f"a record holds {found}, but the snapshot's spec there is {spec}")
        return arrays

    def _parse(self, field: int, data: bytes, start: int, stop: int) -> list[Array]:
        try:
            return self._arrays(field, wire.parse(TensorProto, memoryview(data)[start:stop]))
        except Malformed as error:
            raise Malformed(str(error), start - HEADER_BYTES) from None

    def _from_records(self, fields: Iterable[int], data: Data, bounds: Array) -> dict[int, list[Column]]:
        decoded, step = {}, self.framing.records_per_element
        for field in fields:
            spec, first = self.outline.fields[field], self._first_components[field]
            if isinstance(spec, TensorSpec) and (column := _cut_by_kernel(spec, data, bounds, first, step)) is not None:
                decoded[field] = [column]
            else:
                data = bytes(data)  # A view is copied for the first such field only.
                decoded[field] = self._cut_in_python(field, data, bounds)
        return decoded

    def _cut_in_python(self, field: int, data: bytes, bounds: Array) -> list[Column]:
        component, step = self._first_components[field], self.framing.records_per_element
        spec = self.outline.fields[field]
        starts, stops = bounds[component:-1:step] + HEADER_BYTES, bounds[component + 1 :: step] - TRAILER_BYTES
        if isinstance(spec, TensorSpec):
            column: Column | None
            if dtypes.is_string(spec.dtype):
                column = _single_strings(data, starts, stops) if shape_fits((), spec.shape) else None
            elif (column := self._of_one_shape(field, data, starts, stops)) is None:
                column = self._of_many_shapes(field, data, starts, stops)
            if column is not None:
                return [column]
        return _stack_all(
            [self._parse(field, data, a, b) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        )

    def _head(self, field: int, data: bytes, start: int, stop: int) -> _Head | None:
        """The head of a record of numbers, if it is in the form that TensorFlow gives those."""
        heads = self._heads[field]
        if (known := heads.get(stop - start)) is not None and data.startswith(known.prefix, start):
            return known
        (array,) = self._parse(field, data, start, stop)
        head = _Head(wire.tensor_start(dtypes.code_of(array.dtype), array.shape, array.nbytes), array.shape)
        if len(head.prefix) + array.nbytes != stop - start or not data.startswith(head.prefix, start):
            return None
        if len(heads) < _MAX_KNOWN_HEADS:
            heads[stop - start] = head
        return head

    def _of_one_shape(self, field: int, data: bytes, starts: Array, stops: Array) -> "Array | None":
        start, stop = int(starts[0]), int(stops[0])
        if (stops - starts != stop - start).any() or (head := self._head(field, data, start, stop)) is None:
            return None
        dtype, skip = self.outline.fields[field].dtype, len(head.prefix)
        if _gather(data, starts, skip).tobytes() != head.prefix * len(starts):
            return None
        values = _gather(data, starts + skip, stop - start - skip) if math.prod(head.shape) else np.empty(0, UINT8)
        return np.reshape(values.view(dtype), (len(starts), *head.shape))

    def _of_many_shapes(self, field: int, data: bytes, starts: Array, stops: Array) -> "Column | None":
        start_list, stop_list = starts.tolist(), stops.tolist()
        heads: list[Any] = list(map(self._heads[field].get, (stops - starts).tolist()))
        if None in heads or not all(map(data.startswith, map(_PREFIX, heads), start_list)):
            heads = [self._head(field, data, start, stop) for start, stop in zip(start_list, stop_list, strict=True)]
            if None in heads:
                return None
        prefixes, shapes = zip(*heads, strict=True)
        view = memoryview(data)
        contents = [view[a:b] for a, b in zip(map(add, start_list, map(len, prefixes)), stop_list, strict=True)]
        return from_shapes(np.frombuffer(bytearray().join(contents), self.outline.fields[field].dtype), shapes)


def _cut_by_kernel(spec: TensorSpec, data: Data, bounds: Array, first: int, step: int) -> "Column | None":
    """The tensors in every `step`th record, if they are numbers or single strings in TensorFlow's usual form."""
    if _kernels.compiled is None or spec.dtype.kind in "mM" or spec.dtype in dtypes.BOXES:
        return None
    dtype = dtypes.in_memory(spec.dtype)
    item_bytes = 0 if dtype.hasobject else dtype.itemsize
    if (
        cut := _kernels.compiled.cut_tensors(data, bounds, first, step, dtypes.code_of(spec.dtype), item_bytes)
    ) is None:
        return None
    shapes, values = cut[0], cut[1].view(dtype) if item_bytes else cut[1]
    shape = tuple(shapes[0].tolist())
    if shapes.tobytes() == shapes[0].tobytes() * len(shapes):
        return values.reshape(len(shapes), *shape) if shape_fits(shape, spec.shape) else None
    return VarLen(values, shapes) if shape_fits(shape_fitting(shapes) or (), spec.shape) else None


@functools.lru_cache(32_768)
def _string_prefix(record_bytes: int) -> bytes:
    """How TensorFlow starts a record of this length that holds one string."""
    for lengths_bytes in range(2, 11):
        if (size := record_bytes - len(_STRING_START) - lengths_bytes) >= 0:
            inner = varint(size)
            if len(lengths := varint(len(inner) + size) + inner) == lengths_bytes:
                return _STRING_START + lengths
    return b"\xff" * 16  # No message starts so.


def _single_strings(data: bytes, starts: Array, stops: Array) -> "Array | None":
    prefixes, start_list = list(map(_string_prefix, (stops - starts).tolist())), starts.tolist()
    if not all(map(data.startswith, prefixes, start_list)):
        return None
    return object_array(
        [data[a:b] for a, b in zip(map(add, start_list, map(len, prefixes)), stops.tolist(), strict=True)]
    )


def _gather(data: bytes, starts: Array, size: int) -> Array:
    """The `size` bytes at each of `starts`, end to end."""
    windows: Array = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)
    return windows[starts].view(UINT8)


def _stack_all(elements: list[list[Array]]) -> list[Column]:
    return [stack(arrays) for arrays in zip(*elements, strict=True)]


def _as_text(column: Column, offset: int) -> Column:
    try:
        texts = object_array(dtypes.decode_texts(flat_values(column).tolist()))
    except Malformed as error:
        raise Malformed(str(error), offset) from None
    return VarLen(texts, column.shapes, column.offsets) if isinstance(column, VarLen) else texts.reshape(column.shape)
