"""Protobuf's wire format by hand, for the places where a large payload must not be copied."""

import functools
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_RANK
from snapshot_io._proto.tensor_pb2 import TensorProto, TensorShapeProto

M = TypeVar("M", bound=Message)
_MAX_VALUES = 2**58  # Numpy refuses even an empty array whose other dimensions multiply past its address space.


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for place, byte in enumerate(data[position : position + 8]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, position + place + 1
    raise Malformed("a length is cut off")


def field_start(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a length-delimited field."""
    return varint(number << 3 | 2) + varint(size)


def shape_proto(shape: tuple[int | None, ...] | None) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=-1 if size is None else size) for size in shape])


@functools.lru_cache(8192)
def _tensor_head(code: int, shape: tuple[int, ...]) -> bytes:
    return TensorProto(dtype=code, tensor_shape=shape_proto(shape)).SerializeToString()


def tensor_start(code: int, shape: tuple[int, ...], content_bytes: int) -> bytes:
    """A TensorProto up to the first byte of its tensor_content, which is its last field."""
    head = _tensor_head(code, shape)
    return head + field_start(4, content_bytes) if content_bytes else head


def tensor_shape(proto: TensorShapeProto) -> tuple[int, ...]:
    shape = tuple([dim.size for dim in proto.dim])
    product = 1
    for size in shape[: MAX_RANK + 1]:
        product *= size or 1
    if len(shape) > MAX_RANK + 1 or min(shape, default=0) < 0 or product > _MAX_VALUES:
        raise Malformed(f"a tensor claims the impossible shape {shape[: MAX_RANK + 2]}")
    return shape


def parse(message_type: type[M], data: Any) -> M:
    try:
        return message_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Malformed(f"a {message_type.__name__} can't be parsed") from None
