"""CRC32C."""

from typing import Any

from crc32c import crc32c

from snapshot_io._profiling.stages import timed


@timed("checksum", lambda result, data, previous=0: len(data))
def checksum(data: Any, previous: int = 0) -> int:
    return crc32c(data, previous)


@timed("checksum", lambda result, pieces: sum(map(len, pieces)))
def running_checksums(pieces: list[Any]) -> list[int]:
    """For each piece, the checksum of all the pieces up to its end."""
    value = 0
    # These are short, and getting the GIL back would take longer than they do.
    return [value := crc32c(piece, value, 0) for piece in pieces]
