"""Changing what a columnar snapshot says, with its checksums made right again."""

import struct

from crc32c import crc32c

from snapshot_io._formats.columnar.frames import FRAME_BYTES, decode_frame
from snapshot_io._proto.snapshot_pb2 import ShardSummary, SnapshotTensorMetadata, Stream
from snapshot_io._store.metadata import encode_metadata
from tests.support.native import read_record


def write_record(path, record):
    record.ClearField("crc32c")
    (path / "snapshot.metadata").write_bytes(encode_metadata(record))


def repair_pages(header, body):
    for tensor in header.tensor_metadata:
        offset = tensor.offset
        for stream in tensor.streams:
            size = tensor.tensor_size_bytes if not tensor.byte_planes else len(body)
            raw_pages = [
                min(stream.page_bytes, size - n * stream.page_bytes) for n in range(len(stream.running_crc32c) // 4)
            ]
            crc, crcs = 0, []
            for length in stream.stored_page_bytes if stream.codec == Stream.ZSTD else raw_pages:
                crcs.append(crc := crc32c(body[offset : offset + max(0, length)], crc))
                offset += max(0, length)
            stream.running_crc32c = struct.pack(f"<{len(crcs)}I", *crcs)


def forge_block(path, change):
    """`change(header, body)` gives the new body of the only block, and may change its SnapshotTensorMetadata."""
    record = read_record(path)
    shard = record.manifest.shards[0]
    data = (path / shard.name).read_bytes()
    index_frame = decode_frame(data[shard.index_offset :][:FRAME_BYTES])
    index = ShardSummary.FromString(data[shard.index_offset + FRAME_BYTES :])
    (entry,) = index.blocks
    start = entry.record_offset - len(entry.tensor_metadata) - FRAME_BYTES
    header = SnapshotTensorMetadata.FromString(entry.tensor_metadata)
    body = change(header, data[entry.record_offset : shard.index_offset])
    repair_pages(header, body)
    entry.tensor_metadata = header.SerializeToString()
    entry.record_offset, entry.record_bytes = start + FRAME_BYTES + len(entry.tensor_metadata), len(body)

    def framed(frame, header, body):
        sizes = {"header_bytes": len(header), "body_bytes": len(body)}
        return frame._replace(header_crc32c=crc32c(header), body_crc32c=crc32c(body), **sizes).encode() + header + body

    data = data[:start] + framed(decode_frame(data[start:][:FRAME_BYTES]), entry.tensor_metadata, body)
    shard.index_offset, shard.index_crc32c = len(data), crc32c(index.SerializeToString())
    data += framed(index_frame, index.SerializeToString(), b"")
    shard.stored_bytes = len(data)
    (path / shard.name).write_bytes(data)
    write_record(path, record)
