"""The encoding and decoding of many pages at once in the light encodings, by the extension or by its twins."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._kernels import crc32c, differences, packing, patches, phrases
from snapshot_io._kernels.encoding import UNSIGNED, Array, Encoding, malformed_page
from snapshot_io._proto.snapshot_pb2 import Stream

# Each of numpy's calls hands the GIL to another thread and waits for it, so the twins take a whole block at a time.
_TWIN_STEP_BYTES = 2 * MIB


def _page_groups(data: Array, encoding: Encoding) -> Iterator[tuple[int, int, Array]]:
    """Groups of equally long pages: the first, the one after the last, and their values, with a row for each page."""
    values, per_page = data.view(UNSIGNED[encoding.width]), encoding.page_bytes // encoding.width
    whole, step = len(values) // per_page, _TWIN_STEP_BYTES // encoding.page_bytes
    for first in range(0, whole, step):
        last = min(first + step, whole)
        yield first, last, values[first * per_page : last * per_page].reshape(-1, per_page)
    if len(values) % per_page:
        yield whole, whole + 1, values[None, whole * per_page :]


def _twin_for(encoding: Encoding, table: "Array | None") -> tuple[Any, Any]:
    """A module with `encode` and `decode`, and the last argument of those."""
    if encoding.codec == Stream.PHRASES:
        return phrases, table
    if encoding.codec == Stream.PATCHED:
        return patches, encoding
    return differences if encoding.codec == Stream.DIFFERENCES else packing, encoding


@timed("codec", lambda result, data, *arguments: len(data))
def encode_pages(
    data: Array, encoding: Encoding, successors: "Array | None" = None, checksums: "Array | None" = None, crc: int = 0
) -> tuple[Any, Array]:
    """The stored bytes of the pages of some uint8 `data`, and the size of each as uint32. Phrases need their table.

    Any `checksums` are filled with the running ones after `crc`, which the kernel then computes without the GIL.
    """
    if _kernels.compiled is not None:
        sizes = np.empty(-(-len(data) // encoding.page_bytes), np.uint32)
        # Even a page of nothing but exceptions fits. Memory that isn't written to costs nothing.
        stored = np.empty(3 * len(data) + 256 * len(sizes), np.uint8)
        if _kernels.compiled.encode_pages(encoding, data, stored, sizes, successors, checksums, crc):
            # Left whole while the block waits to be stored, these would spread over ever more of the heap.
            stored.resize(int(sizes.sum()), refcheck=False)
            return stored.data, sizes
    twin, guide = _twin_for(encoding, successors)
    pages = [page for _, _, values in _page_groups(data, encoding) for page in twin.encode(values, guide)]
    joined, sizes = b"".join(pages), np.fromiter(map(len, pages), np.uint32, len(pages))
    if checksums is not None:
        checksums[:] = running_checksums(joined, sizes, crc)
    return joined, sizes


@timed("codec", lambda result, *arguments: len(result))
def decode_pages(
    stored: Any, bounds: Sequence[int], size: int, encoding: Encoding, spellings: "Array | None" = None
) -> Array:
    """The `size` bytes in the pages between `bounds`, the first of which is where `stored` starts."""
    data = np.empty(size, np.uint8)
    if _kernels.compiled is not None:
        if not _kernels.compiled.decode_pages(encoding, stored, np.diff(bounds).astype(np.uint32), data, spellings):
            raise malformed_page()
        return data
    twin, guide = _twin_for(encoding, spellings)
    stored, origin = np.frombuffer(stored, np.uint8), bounds[0]
    bounds = [bound - origin for bound in bounds]
    for first, last, values in _page_groups(data, encoding):
        twin.decode(stored, bounds[first : last + 1], values, guide)
    return data


@timed("checksum", lambda result, stored, *arguments: len(stored))
def running_checksums(stored: Any, sizes: Array, previous: int) -> Array:
    """For each page, the checksum of all the pages up to its end. `previous` is that of the pages before them."""
    checksums = np.empty(len(sizes), "<u4")
    if _kernels.compiled is None or not _kernels.compiled.running_checksums(previous, stored, sizes, checksums):
        view, bounds = memoryview(stored), pairwise(accumulate(sizes.tolist(), initial=0))
        checksums[:] = [previous := crc32c(view[start:stop], previous, 0) for start, stop in bounds]
    return checksums
