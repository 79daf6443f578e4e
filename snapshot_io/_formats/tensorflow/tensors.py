"""From a TensorProto to an array."""

import math
from typing import Any

import numpy as np

from snapshot_io._codecs import wire
from snapshot_io._codecs.varints import read_varint, varint
from snapshot_io._errors import Malformed
from snapshot_io._limits import MAX_RANK, MIB
from snapshot_io._proto.tensor_pb2 import TensorFloatBits, TensorProto
from snapshot_io._types import dtypes
from snapshot_io._types.columns import object_array
from snapshot_io._types.dtypes import Array, DType

# A typed field may hold fewer values than the shape, and its last then repeats. Snapshots hardly use that.
_MAX_REPEATED_BYTES = 64 * MIB

_TYPED_FIELDS = {
    "float64": ("double_val", "<f8"), "complex128": ("dcomplex_val", "<f8"), "int64": ("int64_val", "<i8"),
    "uint32": ("uint32_val", "<u4"), "uint64": ("uint64_val", "<u8"), "bool": ("bool_val", "?"),
}  # fmt: skip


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
        values = object_array(split_strings(content, count) if content else proto.string_val)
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


def split_strings(content: bytes, count: int) -> list[bytes]:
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
