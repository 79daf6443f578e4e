"""The CRC32C checksum."""

from typing import Any

from snapshot_io._base.profiling import timed
from snapshot_io._kernels import crc32c

# Up to this size the checksum takes less time than getting the GIL back would.
_SHORT_BYTES = 2 << 20


def checksum_of(data: Any, previous: int = 0) -> int:
    """For callers that are timed as a whole; the others use `checksum`."""
    return crc32c(data, previous, len(data) > _SHORT_BYTES)


checksum = timed("checksum", lambda result, data, previous=0: len(data))(checksum_of)
