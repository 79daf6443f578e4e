"""Encoding and decoding runs of pages in the light encodings, by the extension or by its twins."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from snapshot_io import _kernels
from snapshot_io._crc32c import crc32c
from snapshot_io._kernels import differences, packing
from snapshot_io._kernels.encoding import UNSIGNED, Array, Encoding, malformed_page
from snapshot_io._limits import KIB
from snapshot_io._profiling.stages import timed
from snapshot_io._proto.snapshot_pb2 import Stream

# The twins make several passes, which are quickest over what the processor's cache holds.
_TWIN_STEP_BYTES = 512 * KIB


def _runs(size: int, page_bytes: int) -> list[tuple[int, int, int]]:
    """Runs of equally long pages: the first, the one after the last, and their length in bytes."""
    whole, rest = divmod(size, page_bytes)
    cuts = [*range(0, whole, max(1, _TWIN_STEP_BYTES // page_bytes)), whole]
    runs = [(first, last, page_bytes) for first, last in pairwise(cuts)]
    return [*runs, (whole, whole + 1, rest)] if rest else runs


@timed("codec", lambda result, data, encoding: len(data))
def encode_pages(data: Array, encoding: Encoding) -> tuple[Any, Array]:
    """The stored bytes of the pages of some uint8 `data`, and the size of each as uint32."""
    if _kernels.compiled is not None:
        sizes = np.empty(-(-len(data) // encoding.page_bytes), np.uint32)
        # Even a page of nothing but exceptions fits. Memory that isn't written to costs nothing.
        stored = np.empty(3 * len(data) + 256 * len(sizes), np.uint8)
        if _kernels.compiled.encode_pages(encoding, data, stored, sizes):
            return stored[: int(sizes.sum())].data, sizes
    twin = differences if encoding.codec == Stream.DIFFERENCES else packing
    pages: list[bytes] = []
    for first, last, page_bytes in _runs(len(data), encoding.page_bytes):
        run = data[first * encoding.page_bytes :][: (last - first) * page_bytes]
        pages += twin.encode(run.view(UNSIGNED[encoding.width]).reshape(last - first, -1), encoding)
    return b"".join(pages), np.fromiter(map(len, pages), np.uint32, len(pages))


@timed("codec", lambda result, *arguments: len(result))
def decode_pages(stored: Any, bounds: Sequence[int], size: int, encoding: Encoding) -> Array:
    """The `size` bytes in the pages between `bounds`, the first of which is where `stored` starts."""
    if _kernels.compiled is not None:
        data = np.empty(size, np.uint8)
        if not _kernels.compiled.decode_pages(encoding, stored, np.diff(bounds).astype(np.uint32), data):
            raise malformed_page()
        return data
    twin = differences if encoding.codec == Stream.DIFFERENCES else packing
    stored, bounds = np.frombuffer(stored, np.uint8), [bound - bounds[0] for bound in bounds]
    if len(bounds) == 2:
        page: Array = twin.decode(stored, bounds, size // encoding.width, encoding)
        return page[0].view(np.uint8)  # type: ignore[no-any-return]
    values = np.empty(size // encoding.width, UNSIGNED[encoding.width])
    for first, last, page_bytes in _runs(size, encoding.page_bytes):
        run = twin.decode(stored, bounds[first : last + 1], page_bytes // encoding.width, encoding)
        values[first * encoding.page_bytes // encoding.width :][: run.size].reshape(run.shape)[:] = run
    return values.view(np.uint8)


@timed("checksum", lambda result, stored, *arguments: len(stored))
def running_checksums(stored: Any, sizes: Array, previous: int) -> Array:
    """For each page, the checksum of all the pages up to its end. `previous` is that of the pages before them."""
    checksums = np.empty(len(sizes), "<u4")
    if _kernels.compiled is None or not _kernels.compiled.running_checksums(previous, stored, sizes, checksums):
        view, bounds = memoryview(stored), pairwise(accumulate(sizes.tolist(), initial=0))
        checksums[:] = [previous := crc32c(view[start:stop], previous, 0) for start, stop in bounds]
    return checksums
