"""Frames, of which a shard file is a sequence, and the summaries in its first frame and its index."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_BLOCK_BYTES, MAX_BLOCK_ELEMENTS, MAX_METADATA_BYTES, MIB
from snapshot_io._catalog.metadata import COLUMNAR_FEATURES, COLUMNAR_VERSION, NewerFormatError, check_readable
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._proto.snapshot_pb2 import Features, ShardSummary
from snapshot_io._storage.base import InputFile

_MAGIC = b"\x89SIOfr\r\n"
# Blocks of version 1002 have a kind of their own, so that no earlier release reads one under another schema.
START, BLOCK_1001, INDEX, BLOCK, DICTIONARY = 1, 2, 3, 4, 5
_FIELDS = struct.Struct("<8sQIIQIIQI")
FRAME_BYTES = _FIELDS.size + 4
# Readers of version 1001 never ask a shard for its version. Where they expect its schema they find this, whose kind
# they refuse by name. Otherwise they would resume a run of later shards, and publish it as their own version.
_STOP_FOR_1001 = f'{{"declared":false,"spec":{{"kind":"format version {COLUMNAR_VERSION}"}}}}'


class Frame(NamedTuple):
    """The fixed-size start of a frame, which gives the sizes and checksums of its header and body."""

    token: int  # The same random number throughout a shard, so that a shard stored as data is not taken for its frames.
    kind: int
    num_elements: int
    first_element: int
    header_bytes: int
    header_crc32c: int
    body_bytes: int
    body_crc32c: int

    @property
    def total_bytes(self) -> int:
        return FRAME_BYTES + self.header_bytes + self.body_bytes

    def encode(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self)
        return fields + checksum(fields).to_bytes(4, "little")


def decode_frame(data: bytes) -> Frame:
    if len(data) < FRAME_BYTES:
        raise Malformed("the file ends inside a frame")
    magic, *fields = _FIELDS.unpack_from(data)
    if magic != _MAGIC or checksum(data[: _FIELDS.size]) != int.from_bytes(data[_FIELDS.size : FRAME_BYTES], "little"):
        raise Malformed("a frame's checksum is wrong")
    frame = Frame(*fields)
    if frame.header_bytes > MAX_METADATA_BYTES or frame.body_bytes > MAX_BLOCK_BYTES:
        raise Malformed("a frame claims a size over the limit")
    if frame.num_elements > MAX_BLOCK_ELEMENTS or (frame.kind in (BLOCK, BLOCK_1001) and not frame.num_elements):
        raise Malformed(f"a frame claims {frame.num_elements} elements")
    return frame


def read_header(file: InputFile, offset: int, frame: Frame) -> bytes:
    header = bytes(file.read(offset + FRAME_BYTES, frame.header_bytes))
    if len(header) != frame.header_bytes or checksum(header) != frame.header_crc32c:
        raise Malformed("a header's checksum is wrong", offset + FRAME_BYTES)
    return header


def walk_frames(file: InputFile, token: int | None = None) -> Iterator[tuple[int, Frame | Malformed]]:
    """Each frame with its offset. A damaged stretch gives one error, and the walk goes on at the next frame."""
    offset, size = 0, file.size()
    while offset < size:
        try:
            frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)))
            if token not in (None, frame.token):
                raise Malformed("a frame belongs to another shard")
        except Malformed as error:
            yield offset, error
            offset = _find_frame(file, offset + 1, size, token)
        else:
            yield offset, frame
            token = frame.token
            following = offset + frame.total_bytes
            # If bytes were lost from this frame, the next one starts early.
            if following != size and bytes(file.read(following, len(_MAGIC))) != _MAGIC:
                following = min(
                    following, _find_frame(file, offset + FRAME_BYTES, min(following, size), token, following)
                )
            offset = following


def _find_frame(file: InputFile, start: int, stop: int, token: int | None, otherwise: int | None = None) -> int:
    pattern = _MAGIC if token is None else _MAGIC + token.to_bytes(8, "little")
    for window in range(start, stop, MIB):
        data = bytes(file.read(window, MIB + FRAME_BYTES))
        at = -1
        while 0 <= (at := data.find(pattern, at + 1)) < MIB:
            try:
                decode_frame(data[at : at + FRAME_BYTES])
            except Malformed:
                continue
            return window + at
    return stop if otherwise is None else otherwise


def new_summary(metadata_json: str, compression: str) -> ShardSummary:
    return ShardSummary(
        version=COLUMNAR_VERSION,
        features=Features(to_read=COLUMNAR_FEATURES),
        schema_1001=_STOP_FOR_1001,
        metadata=metadata_json,
        compression=compression,
    )


def parse_summary(header: bytes, where: str) -> ShardSummary:
    summary = wire.parse(ShardSummary, header)
    if summary.version > COLUMNAR_VERSION:
        raise NewerFormatError(
            f"{where} says version {summary.version}, and this release reads up to {COLUMNAR_VERSION}. "
            "Upgrade snapshot_io."
        )
    if summary.version not in (0, COLUMNAR_VERSION):
        raise Malformed(f"it says version {summary.version}")
    check_readable(summary.features, where)
    return summary


def is_1001(summary: ShardSummary) -> bool:
    return not summary.version


def schema_text(summary: ShardSummary) -> str:
    """The JSON of the schema that fits all the elements up to the summary."""
    return summary.schema_1001 if is_1001(summary) else summary.schema
