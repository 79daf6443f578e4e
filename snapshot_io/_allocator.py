"""A hint to the C library's allocator."""

import numpy as np

from snapshot_io._limits import MIB


def keep_freed_buffers(size: int = 8 * MIB) -> None:
    """Call this before a stream of buffers of up to `size` bytes, which would otherwise each be faulted in anew.

    glibc keeps as much freed memory as twice the largest block that it has unmapped, up to 64 MiB. So it is shown one
    such block, which is never touched. Any program that has dropped a large array is in that state already.
    """
    np.empty(size, np.uint8)
