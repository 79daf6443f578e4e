"""From columns to TFRecords."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._codecs.varints import varint
from snapshot_io._crc32c import crc32c
from snapshot_io._formats.tensorflow.field_specs import ValueSpec
from snapshot_io._formats.tensorflow.records import HEADER_BYTES, TRAILER_BYTES, mask, record_header
from snapshot_io._formats.tensorflow.refusals import beyond_tensorflow
from snapshot_io._formats.tensorflow.tensors import join_strings
from snapshot_io._formats.tensorflow.variants import encode_variant
from snapshot_io._limits import MAX_PROTOBUF_BYTES
from snapshot_io._profiling.stages import timed
from snapshot_io._types import dtypes, nests
from snapshot_io._types.columns import Chunk, Column, as_varlen, encoded_strings
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import TensorSpec

_SMALL_CONTENT_BYTES = 512


@functools.lru_cache(20_000)
def _head(code: int, shape: tuple[int, ...], size: int, is_one_string: bool = False) -> tuple[bytes, int]:
    """A record up to the `size` bytes of its values, and the CRC of its payload that far."""
    lengths = varint(size) if is_one_string else b""
    prefix = wire.tensor_start(code, shape, len(lengths) + size) + lengths
    return record_header(len(prefix) + size) + prefix, checksum_of(prefix)


@timed("encode")
def encode_records(chunk: Chunk, schema: Schema, indices: range) -> tuple[list[Any], Array]:
    """The pieces of all the records, the same number for each element, and the bytes that each element takes."""
    by_place: list[Sequence[Any]] = []
    element_bytes = np.zeros(chunk.size, INT64)
    for path, field, span in zip(schema.paths, schema.fields, schema.spans, strict=True):
        if (records := _small_records(field, chunk.columns[span.start])) is not None:
            by_place.append(records)
            element_bytes += len(records[0])
            continue
        described, contents = _heads_and_contents(field, chunk.columns[span])
        heads, seeds = zip(*described, strict=True)
        sizes = np.fromiter(map(len, heads), INT64, chunk.size) + np.fromiter(map(len, contents), INT64, chunk.size)
        if sizes.max() - HEADER_BYTES > MAX_PROTOBUF_BYTES:
            where = f"Element {indices[sizes.argmax()]}, {nests.field_name(path)}"
            raise beyond_tensorflow(f"{where}: TensorFlow can't hold a tensor past protobuf's 2 GiB.", "Split it")
        element_bytes += sizes + TRAILER_BYTES
        by_place += [heads, contents, _trailers(contents, seeds, checksum_of).tolist()]
    pieces: list[Any] = [None] * (len(by_place) * chunk.size)
    for place, own in enumerate(by_place):
        pieces[place :: len(by_place)] = own
    return pieces, element_bytes


@timed("checksum", lambda result, contents, seeds, function: sum(map(len, contents)))
def _trailers(contents: list[Any], seeds: Iterable[int], function: Callable[[Any, int], int]) -> Array:
    return np.asarray(mask(np.fromiter(map(function, contents, seeds), np.uint32, len(contents)))).view("V4")


def _small_records(field: ValueSpec, column: Column) -> list[bytes] | None:
    """Whole records, built side by side in one array, for a few numbers of one shape."""
    if not isinstance(field, TensorSpec) or isinstance(column, VarLen) or dtypes.is_string(field.dtype):
        return None
    if not 0 < (size := column.nbytes // len(column)) <= _SMALL_CONTENT_BYTES:
        return None
    head, seed = _head(dtypes.code_of(field.dtype), column.shape[1:], size)
    contents = dtypes.as_bytes(column).view(f"V{size}")
    records = np.empty(len(column), f"V{len(head)},V{size},V{TRAILER_BYTES}")
    records["f0"], records["f1"], records["f2"] = head, contents, _trailers(contents.tolist(), repeat(seed), crc32c)
    return list(records.view(f"V{records.itemsize}").tolist())


def _heads_and_contents(field: ValueSpec, columns: list[Column]) -> tuple[list[tuple[bytes, int]], list[Any]]:
    if not isinstance(field, TensorSpec):
        boxed = [encode_variant(arrays, field) for arrays in zip(*columns, strict=True)]
        return [_head(dtypes.VARIANT_CODE, shape, len(content)) for shape, content in boxed], [c for _, c in boxed]
    (column,), code = columns, dtypes.code_of(field.dtype)
    contents: list[Any]
    if dtypes.is_string(field.dtype) and not isinstance(column, VarLen) and column.ndim == 1:
        contents = encoded_strings(column, field.dtype)
        return [_head(code, (), len(content), True) for content in contents], contents
    rows = as_varlen(column)
    if dtypes.is_string(field.dtype):
        strings, bounds = encoded_strings(rows, field.dtype), rows.offsets.tolist()
        contents = [join_strings(strings[span]) for span in map(slice, bounds, bounds[1:])]
    else:
        data, bounds = dtypes.as_bytes(rows.values).data, (rows.offsets * rows.values.itemsize).tolist()
        contents = list(map(data.__getitem__, map(slice, bounds, bounds[1:])))
    shapes = rows.shapes.tolist()
    if rows.shapes.min(initial=0) < 0:
        shapes = [[size for size in shape if size >= 0] for shape in shapes]
    return [_head(code, tuple(shape), len(content)) for shape, content in zip(shapes, contents, strict=True)], contents
