"""The blocks of a stored shard as a sink takes them, so that shards are joined without being decoded."""

from collections.abc import Iterator

from snapshot_io._base.errors import Malformed, corrupt
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.columnar.block_encoding import EncodedBlock
from snapshot_io._formats.columnar.dictionaries import TrainedDictionary, id_of
from snapshot_io._formats.columnar.frames import BLOCK, DICTIONARY, FRAME_BYTES, decode_frame, read_header
from snapshot_io._formats.columnar.shards import read_index
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotTensorMetadata
from snapshot_io._storage.base import Prefetched, Storage


def encoded_blocks(storage: Storage, shard: Shard) -> Iterator[EncodedBlock]:
    """Of a shard that this release has written. Every byte is checked."""
    where, offset = storage.describe(shard.name), 0
    dictionaries: dict[int, TrainedDictionary] = {}
    with storage.open(shard.name) as stored:
        file = Prefetched(stored)
        try:
            sizes = iter(read_index(file, shard, where).summary.directory.raw_bytes)
            while offset < shard.index_offset:
                if not file.holds(offset, FRAME_BYTES):
                    file = Prefetched(stored, [(offset, min(storage.task_bytes, shard.index_offset - offset))])
                frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)))
                header = read_header(file, offset, frame)
                if frame.kind == DICTIONARY:
                    dictionaries[id_of(header)] = TrainedDictionary(id_of(header), header)
                elif frame.kind == BLOCK:
                    body = file.read(offset + FRAME_BYTES + len(header), frame.body_bytes)
                    if checksum(body) != frame.body_crc32c:
                        raise Malformed("a block's checksum is wrong")
                    tensors = wire.parse(SnapshotTensorMetadata, header).tensor_metadata
                    ids = sorted({stream.dictionary for tensor in tensors for stream in tensor.streams} - {0})
                    used, record = tuple(map(dictionaries.__getitem__, ids)), ([body], len(body), frame.body_crc32c)
                    yield EncodedBlock(frame.num_elements, next(sizes), header, *record, used, tuple(shard.features))
                offset += frame.total_bytes
        except Malformed as error:
            raise corrupt(where, error.offset or offset, error) from None
