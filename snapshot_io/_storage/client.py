"""Asking an fsspec file system about files, in a way that is fresh and hides no failure."""

import time
from typing import Any, BinaryIO

import fsspec

from snapshot_io._storage.base import Entry

Span = tuple[int, int]  # Start and stop.


def _modified(info: dict[str, Any]) -> float:
    stamp: Any = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified", "created"))), None)
    seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    return seconds if isinstance(seconds, int | float) else time.time()


class Client:
    """Each method makes one attempt, and raises what the library does.

    None uses fsspec's `exists`, `isfile` or `isdir`, which answer False to any failure.
    """

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def size(self, path: str) -> int:
        """Of a file. For anything else this raises one of `failures.NO_FILE`."""
        return int(self._file_info(path)["size"])

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), _modified(self._file_info(path)))

    def download(self, path: str, target: BinaryIO) -> None:
        raise NotImplementedError

    def _file_info(self, path: str) -> dict[str, Any]:
        # `info` may be answered from a listing of the parent.
        self.filesystem.invalidate_cache(path)
        self.filesystem.invalidate_cache(path.rpartition("/")[0])
        info: dict[str, Any] = self.filesystem.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        return info

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        """For each span what came back, of whatever length, or what went wrong."""
        if self.filesystem.async_impl:
            starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
            return list(self.filesystem.cat_ranges([path] * len(spans), starts, stops))
        # The default `cat_file` opens a file, which would read megabytes ahead.
        opens_file = type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens_file and not hasattr(self.filesystem, "fs") else {}
        # By keyword, since s3fs takes a version second.
        return [self.filesystem.cat_file(path, start=start, end=stop, **options) for start, stop in spans]

    def entries(self, path: str) -> dict[str, Entry]:
        self.filesystem.invalidate_cache(path)
        entries = {}
        for info in self.filesystem.ls(path, detail=True):
            name = info["name"].strip("/")
            if name != path.strip("/"):
                is_folder = info["type"] == "directory"
                entries[name.rpartition("/")[2]] = Entry(is_folder, info["size"] or 0, _modified(info))
        return entries

    def remove(self, path: str) -> None:
        self.filesystem.rm_file(path)


class S3Client(Client):
    def size(self, path: str) -> int:
        info = self._file_info(path)
        # s3fs takes the length of any reply with the status 200 for the object's.
        if not info.get("ETag") and str(info.get("ContentType")).startswith("text/"):
            raise ConnectionError("the server sent a page of text in place of the object")
        return int(info["size"])
