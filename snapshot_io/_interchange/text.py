"""The text of a file, in whichever of the encodings of Unicode it was saved."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO

from snapshot_io._errors import Malformed

# UTF-32's mark starts like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def encoding_of(start: bytes) -> tuple[str, int]:
    """And the size of its byte order mark. Without one, JSON's first character is ASCII, so its zeros tell."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding, len(mark)
    zeros = tuple(byte == 0 for byte in start[:4])
    if zeros in ((False, True, True, True), (True, True, True, False)):
        return "utf-32-be" if zeros[0] else "utf-32-le", 0
    if zeros[:2] in ((False, True), (True, False)):
        return "utf-16-be" if zeros[0] else "utf-16-le", 0
    return "utf-8", 0


def text_pieces(stream: BinaryIO, size: int) -> Iterator[str]:
    """The text, about `size` bytes at a time. All that is sound is yielded before a Malformed is raised."""
    data = stream.read(max(size, 4))
    encoding, mark_bytes = encoding_of(data)
    decoder = codecs.getincrementaldecoder(encoding)()
    is_last, data = not data, data[mark_bytes:]
    while True:
        try:
            text = decoder.decode(data, is_last)
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(encoding)
            raise Malformed(
                f"it is not valid {encoding.upper()}, at the byte 0x{error.object[error.start]:02x}"
            ) from None
        yield text
        if is_last:
            return
        data = stream.read(size)
        is_last = not data
