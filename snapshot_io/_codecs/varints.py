"""The variable-length integers of protobuf, which snappy uses too."""

from snapshot_io._errors import Malformed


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
