"""TensorProtos as arrays, and the ragged and sparse tensors that TensorFlow boxes in variants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_RANK, MIB
from snapshot_io._codecs import wire
from snapshot_io._codecs.wire import read_varint, varint
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import TensorSpec, encoded_strings, object_array
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, Array, DType
from snapshot_io._formats.tensorflow.dataset_spec import LeafSpec, ValueSpec
from snapshot_io._proto.tensor_pb2 import TensorFloatBits, TensorProto, VariantTensorDataProto
from snapshot_io._schema.field_type import type_of
from snapshot_io._schema.kinds.empty import OpaqueSpec
from snapshot_io._schema.kinds.ragged import RaggedSpec
from snapshot_io._schema.kinds.sparse import SparseSpec

# A typed field may hold fewer values than the shape, and its last then repeats. Snapshots hardly use that.
_MAX_REPEATED_BYTES = 64 * MIB
_TYPED_FIELDS = {
    "float64": ("double_val", "<f8"), "complex128": ("dcomplex_val", "<f8"), "int64": ("int64_val", "<i8"),
    "uint32": ("uint32_val", "<u4"), "uint64": ("uint64_val", "<u8"), "bool": ("bool_val", "?"),
}  # fmt: skip
_RAGGED = "RaggedTensorVariant"
_TENSOR = "tensorflow::Tensor"


def element_shape(proto: Any) -> tuple[int, ...]:
    shape = wire.tensor_shape(proto.tensor_shape)
    if len(shape) > MAX_RANK:
        raise Malformed(f"a tensor's rank is over the limit of {MAX_RANK}")
    return shape


def decode_tensor(proto: TensorProto) -> tuple[Array, DType]:
    """The values and their dtype. The array may be read-only."""
    dtype, shape = dtypes.from_code(proto.dtype), element_shape(proto)
    if dtype is None:
        raise Malformed(f"a tensor has the unexpected DataType {proto.dtype}")
    count, content = math.prod(shape), proto.tensor_content
    if dtypes.is_string(dtype):
        values = object_array(_split_strings(content, count) if content else proto.string_val)
    elif content:
        return from_content(content, dtype, shape), dtype
    else:
        values = _typed_values(proto, dtype)
    if len(values) > count or (count - len(values)) * values.itemsize > _MAX_REPEATED_BYTES:
        raise Malformed(f"a tensor of shape {shape} holds {len(values)} values")
    if len(values) < count:
        last = values[-1:] if len(values) else object_array([b""]) if values.dtype == object else np.zeros(1, dtype)
        values = np.concatenate([values, np.repeat(last, count - len(values))])
    return values.reshape(shape), dtype


def from_content(content: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise Malformed(f"a {dtype} tensor of shape {shape} holds {len(content)} bytes")
    return np.frombuffer(content, dtype).reshape(shape)


def _typed_values(proto: TensorProto, dtype: DType) -> Array:
    name = dtypes.name_of(dtype)
    if name in ("float32", "complex64"):
        bits = wire.parse(TensorFloatBits, proto.SerializeToString())
        stored = np.array(bits.float_val if name == "float32" else bits.scomplex_val, "<u4")
    elif name in ("float16", "bfloat16"):
        stored = np.array(proto.half_val, np.int32).astype("<u2")
    elif name in _TYPED_FIELDS:
        field, kind = _TYPED_FIELDS[name]
        stored = np.array(getattr(proto, field), kind)
    elif name.startswith("float"):
        stored = np.frombuffer(proto.float8_val, np.uint8)
    else:
        return np.array(proto.int_val, np.int32).astype(dtype)
    if stored.nbytes % dtype.itemsize:
        raise Malformed("a complex tensor holds half a number")
    return stored.view(dtype)


def _split_strings(content: bytes, count: int) -> list[bytes]:
    """Strings and variants are stored as all their lengths, in varints, and then all their bytes."""
    if count > len(content):
        raise Malformed(f"a tensor claims {count} strings in {len(content)} bytes")
    lengths: Any = content[:count]
    position = count
    if not lengths.isascii():
        lengths, position = [], 0
        for _ in range(count):
            length, position = read_varint(content, position)
            lengths.append(length)
    strings = [content[position : (position := position + length)] for length in lengths]
    if position != len(content):
        raise Malformed("the lengths of a tensor's strings don't add up to its bytes")
    return strings


def join_strings(strings: list[bytes]) -> bytes:
    return b"".join([*map(varint, map(len, strings)), *strings])


def _unbox(proto: TensorProto) -> tuple[Sequence[VariantTensorDataProto], tuple[int, ...]]:
    shape, content = element_shape(proto), proto.tensor_content
    count = math.prod(shape)
    boxes: Sequence[VariantTensorDataProto] = proto.variant_val
    if content:
        boxes = [wire.parse(VariantTensorDataProto, box) for box in _split_strings(content, count)]
    if len(boxes) != count or (not count and math.prod(size or 1 for size in shape) > 2**20):
        raise Malformed(f"a variant tensor of shape {shape} holds {len(boxes)} values")
    return boxes, shape


def infer_variant_spec(proto: TensorProto) -> LeafSpec:
    """What a variant component holds, for a snapshot that stores no spec."""
    try:
        boxes, shape = _unbox(proto)
    except Malformed:
        return OpaqueSpec("variant tensor")
    name = boxes[0].type_name if boxes else ""
    if name == _RAGGED and boxes[0].tensors:
        *splits, (_, dtype) = map(decode_tensor, boxes[0].tensors)
        rank = len(splits) + len(shape)
        narrow = splits and splits[0][1] == np.int32
        return RaggedSpec(None, dtype, rank, np.int32 if narrow else INT64) if rank else TensorSpec(None, dtype)
    if name == _TENSOR and shape[-1:] == (3,) and boxes[1].tensors:
        return SparseSpec(None, decode_tensor(boxes[1].tensors[0])[1])
    return OpaqueSpec("nested dataset" if "Dataset" in name else f"variant of {name or 'an unknown type'}")


def decode_variant(proto: TensorProto, spec: ValueSpec) -> list[Array]:
    """One element's arrays, one for each column."""
    boxes, shape = _unbox(proto)
    sparse = isinstance(spec, SparseSpec)
    if any(box.type_name != (_TENSOR if sparse else _RAGGED) or not box.tensors for box in boxes):
        raise Malformed(f"a variant doesn't hold the {spec} that it should")
    unboxed = [[decode_tensor(tensor)[0] for tensor in box.tensors] for box in boxes]
    try:
        if sparse:
            return _stack_sparse([arrays[0] for arrays in unboxed], shape, spec)
        return _stack_ragged(unboxed, shape, spec) if shape else unboxed[0]
    except (ValueError, IndexError, TypeError) as error:
        raise Malformed(f"the parts of a {spec} don't agree ({error})") from None


def _stack_ragged(rows: list[list[Array]], shape: tuple[int, ...], spec: ValueSpec) -> list[Array]:
    """`batch` and `ragged_batch` leave each row in a variant of its own."""
    if not isinstance(spec, RaggedSpec):
        return [np.stack([row[0] for row in rows]).reshape(*shape, *rows[0][0].shape)]
    lengths = [np.full(math.prod(shape[:axis]), shape[axis]) for axis in range(1, len(shape))]
    if rows:
        lengths.append(np.array([len(row[0]) - (len(row) > 1) for row in rows]))
        *levels, values = zip(*rows, strict=True)
        lengths += [np.concatenate([np.diff(splits) for splits in level]) for level in levels]
        flat = np.concatenate([piece for piece in values if len(piece)] or values[:1], casting="no")
    else:
        lengths += [np.empty(0, INT64)] * (spec.ragged_rank - len(lengths))
        flat = _empty(type_of(spec).columns[-1])
    return [*(offsets_of(level).astype(spec.row_splits_dtype) for level in lengths), flat]


def _stack_sparse(arrays: list[Array], shape: tuple[int, ...], spec: ValueSpec) -> list[Array]:
    """`batch` leaves each row as its own indices, values and dense shape."""
    *outer, three = shape
    if three != 3:
        raise ValueError(f"it has {three} parts")
    if not outer:
        return arrays
    if not arrays:
        inner = [size or 0 for size in (spec.shape or ())[len(outer) :]]
        return [
            np.empty((0, len(outer) + len(inner)), INT64),
            _empty(type_of(spec).columns[1]),
            np.array(outer + inner),
        ]
    indices, values, shapes = arrays[::3], arrays[1::3], arrays[2::3]
    rows = np.repeat(np.array(list(np.ndindex(*outer))), [len(piece) for piece in indices], axis=0)
    dense_shape = np.concatenate([outer, np.max(shapes, axis=0)])
    return [np.hstack([rows, np.concatenate(indices)]), np.concatenate(values, casting="no"), dense_shape]


def _empty(spec: TensorSpec) -> Array:
    return np.empty([size or 0 for size in spec.shape or (0,)], dtypes.in_memory(spec.dtype))


def encode_variant(arrays: Sequence[Any], spec: ValueSpec) -> tuple[tuple[int, ...], bytes]:
    """The shape and the tensor_content of the variant tensor for one element."""
    tensors = []
    for array, column in zip(arrays, type_of(spec).columns, strict=True):
        content = join_strings(encoded_strings(array, column.dtype)) if array.dtype == object else array.tobytes()
        start = wire.tensor_start(dtypes.code_of(column.dtype), array.shape, len(content))
        tensors.append(wire.field_start(3, len(start) + len(content)) + start + content)
    if isinstance(spec, SparseSpec):
        return (3,), join_strings([_box(_TENSOR, [tensor]) for tensor in tensors])
    return (), join_strings([_box(_RAGGED, tensors)])


def _box(type_name: str, tensor_fields: list[bytes]) -> bytes:
    return b"".join([wire.field_start(1, len(type_name)), type_name.encode(), *tensor_fields])
