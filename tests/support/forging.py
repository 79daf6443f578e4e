"""Changing what a columnar snapshot says, with its checksums made right again."""

import math
import struct

from crc32c import crc32c

from snapshot_io._catalog.metadata import encode_metadata
from snapshot_io._formats.columnar.frames import FRAME_BYTES, decode_frame
from snapshot_io._proto.snapshot_pb2 import ShardSummary, SnapshotTensorMetadata, Stream
from tests.support.native import read_record


def write_record(path, record):
    record.ClearField("crc32c")
    (path / "snapshot.metadata").write_bytes(encode_metadata(record))


def repair_pages(header, body):
    for tensor in header.tensor_metadata:
        offset = tensor.offset
        for stream in tensor.streams:
            plane_bytes = math.prod(dim.size for dim in tensor.tensor_shape.dim)
            size = plane_bytes if tensor.byte_planes else tensor.tensor_size_bytes
            raw_pages = [
                min(stream.page_bytes, size - n * stream.page_bytes) for n in range(len(stream.running_crc32c) // 4)
            ]
            crc, crcs = 0, []
            for length in stream.stored_page_bytes if stream.codec != Stream.RAW else raw_pages:
                crcs.append(crc := crc32c(body[offset : offset + max(0, length)], crc))
                offset += max(0, length)
            stream.running_crc32c = struct.pack(f"<{len(crcs)}I", *crcs)


def framed(frame, header, body):
    sizes = {"header_bytes": len(header), "body_bytes": len(body)}
    return frame._replace(header_crc32c=crc32c(header), body_crc32c=crc32c(body), **sizes).encode() + header + body


def frames_in(file):
    """Each frame of a sound shard, with its header and body."""
    data, frames = file.read_bytes(), []
    while data:
        frame = decode_frame(data[:FRAME_BYTES])
        body_start = FRAME_BYTES + frame.header_bytes
        frames.append((frame, data[FRAME_BYTES:body_start], data[body_start : frame.total_bytes]))
        data = data[frame.total_bytes :]
    return frames


def _end_shard(path, record, shard, data, index_frame, summary, copies):
    header = summary.SerializeToString()
    shard.index_offset, shard.index_crc32c, shard.index_body_bytes = len(data), crc32c(header), len(copies)
    data += framed(index_frame, header, copies)
    shard.stored_bytes = len(data)
    (path / shard.name).write_bytes(data)
    write_record(path, record)


def forge_index(path, change):
    """`change(summary)` changes the ShardSummary in the index of the first shard."""
    record = read_record(path)
    shard = record.manifest.shards[0]
    frame, header, copies = frames_in(path / shard.name)[-1]
    summary = ShardSummary.FromString(header)
    change(summary)
    _end_shard(path, record, shard, (path / shard.name).read_bytes()[: shard.index_offset], frame, summary, copies)


def forge_block(path, change):
    """`change(header, body)` gives the new body of the only block, and may change its SnapshotTensorMetadata."""
    record = read_record(path)
    shard = record.manifest.shards[0]
    start, (block_frame, header, body), (index_frame, summary, _) = frames_in(path / shard.name)
    header, summary = SnapshotTensorMetadata.FromString(header), ShardSummary.FromString(summary)
    body = change(header, body)
    repair_pages(header, body)
    header = header.SerializeToString()
    data = framed(*start) + framed(block_frame, header, body)
    if summary.version:
        directory = summary.directory
        directory.record_offset[0], directory.record_bytes[0] = len(data) - len(body), len(body)
        directory.header_bytes[0], directory.header_crc32c[0] = len(header), crc32c(header)
    else:
        (entry,) = summary.blocks
        entry.record_offset, entry.record_bytes, entry.tensor_metadata = len(data) - len(body), len(body), header
    _end_shard(path, record, shard, data, index_frame, summary, header if summary.version else b"")
