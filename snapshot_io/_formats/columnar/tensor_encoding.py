"""Writing one tensor of a block as it was planned: its streams, their pages and the pages' checksums."""

from typing import Any

import numpy as np

from snapshot_io._codecs import wire, zstd
from snapshot_io._formats.columnar.choosing import WORTHWHILE, Plan
from snapshot_io._formats.columnar.planes import split_planes
from snapshot_io._kernels.encoding import Encoding
from snapshot_io._kernels.pages import encode_pages, running_checksums
from snapshot_io._limits import MIB
from snapshot_io._proto.snapshot_pb2 import Stream, TensorMetadata
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import Array

# An encoder sets aside room for the worst case, so a very large tensor goes through it in slices.
_SLICE_BYTES = 8 * MIB

_Pages = tuple[Any, Array]  # Some pages end to end, and the size of each.


def encode_tensor(array: Array, plan: Plan) -> tuple[TensorMetadata, list[Any]]:
    """A tensor's description, and the pieces of its tensor_content."""
    data = dtypes.as_bytes(array)
    streams = split_planes(data, array.itemsize) if plan.in_planes else [data] * bool(len(data))
    metadata = TensorMetadata(
        tensor_shape=wire.shape_proto(array.shape), tensor_size_bytes=len(data), byte_planes=plan.in_planes
    )
    content = []
    for stream, level in zip(streams, plan.levels, strict=False):
        content += _encode_stream(stream, plan, level, metadata.streams.add())
    return metadata, content


def _encode_stream(data: Array, plan: Plan, level: int | None, described: Stream) -> list[Any]:
    encoding, runs = plan.encoding, []
    if level is not None:
        step = _SLICE_BYTES // encoding.page_bytes * encoding.page_bytes
        runs = [_encode_run(data[at : at + step], plan, level) for at in range(0, len(data), step)]
    # The sample can have promised more than the whole keeps.
    if runs and sum(len(stored) for stored, _ in runs) < WORTHWHILE * len(data):
        described.value_bytes, described.parameter = encoding.width, encoding.parameter
        described.dictionary = plan.dictionary.id if plan.dictionary else 0
        for _, sizes in runs:
            described.stored_page_bytes.extend(sizes.tolist())
    else:
        encoding = Encoding(Stream.RAW, plan.raw_page_bytes)
        sizes = np.full(-(-len(data) // encoding.page_bytes), encoding.page_bytes, np.uint32)
        sizes[-1] = (len(data) - 1) % encoding.page_bytes + 1
        runs = [(data.data, sizes)]
    checksums: list[Array] = []
    for stored, sizes in runs:
        checksums.append(running_checksums(stored, sizes, int(checksums[-1][-1]) if checksums else 0))
    described.codec, described.page_bytes = encoding.codec, encoding.page_bytes  # type: ignore[assignment]
    described.running_crc32c = b"".join(run.tobytes() for run in checksums)
    return [stored for stored, _ in runs]


def _encode_run(data: Array, plan: Plan, level: int) -> _Pages:
    if plan.encoding.codec != Stream.ZSTD:
        return encode_pages(data, plan.encoding, plan.dictionary.successors if plan.dictionary else None)
    view, step = data.data, plan.encoding.page_bytes
    codec = plan.dictionary.codec if plan.dictionary else zstd.PLAIN
    frames = codec.compress_pages([view[at : at + step] for at in range(0, len(view), step)], level)
    return b"".join(frames), np.fromiter(map(len, frames), np.uint32, len(frames))
