"""Fetching ranges of one remote file, and telling a reply that is short from a file that is."""

from snapshot_io._storage.client import Client
from snapshot_io._storage.failures import http_status

# A read that ends this near the end of the file goes on to it, past a trailer.
_NEAR_END_BYTES = 64


class Download:
    """Ranges (offset, size) of a file that is thought to have `file_size` bytes. Each attempt fetches what is lacking.

    A read that reaches the end asks for one byte more, so the length of the reply confirms the size for free.
    """

    def __init__(self, ranges: list[tuple[int, int]], file_size: int) -> None:
        self.pieces = [b""] * len(ranges)
        self._ranges = ranges
        self._file_size = file_size
        self._extra_bytes = 1

    def attempt(self, client: Client, path: str) -> int:
        """Return the file's size. If that is the size expected, `pieces` is complete."""
        lacking = [i for i, (_, size) in enumerate(self._ranges) if len(self.pieces[i]) != size]
        spans = [self._span(*self._ranges[i]) for i in lacking]
        failure, misfit, extra_bytes = None, None, self._extra_bytes
        for i, (start, stop), reply in zip(lacking, spans, client.read(path, spans), strict=True):
            expected = min(stop, self._file_size) - start
            if isinstance(reply, BaseException) and http_status(reply) == 416:
                # Either the file is cut, or the server minds the extra byte.
                self._extra_bytes = 0
                misfit = f"the server refused the range from {start} to {stop}"
            elif isinstance(reply, BaseException):
                failure = reply
            elif len(reply) != expected:
                misfit = f"asked for {expected} bytes and got {len(reply)}"
            else:
                self.pieces[i] = reply[: self._ranges[i][1]]
        if failure is not None:
            raise failure
        if misfit is None:
            return self._file_size
        if (size := client.size(path)) == self._file_size:
            if self._extra_bytes == extra_bytes:
                raise ConnectionError(misfit)
            return self.attempt(client, path)
        return size

    def _span(self, offset: int, size: int) -> tuple[int, int]:
        is_near_end = offset + size >= self._file_size - _NEAR_END_BYTES
        return offset, self._file_size + self._extra_bytes if is_near_end else offset + size


def download_start(client: Client, path: str, limit: int) -> bytes:
    """One attempt at a whole file, or at the first `limit` bytes of a longer one."""
    size = client.size(path)
    if not size or not limit:
        return b""
    download = Download([(0, min(size, limit))], size)
    if download.attempt(client, path) != size:
        raise ConnectionError("it was replaced while it was being read")
    return download.pieces[0]
