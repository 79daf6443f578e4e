"""Clients, which ask an fsspec file system about files in a way that is free of its caches and its guesses."""

import calendar
import contextlib
import ftplib
import re
import time
from typing import Any, BinaryIO

import fsspec
from fsspec.asyn import sync

from snapshot_io._storage.base import Entry

Span = tuple[int, int]  # Start and stop.
_FIRST_NAME = re.compile("/*[^/]+")


def _modified(info: dict[str, Any]) -> float:
    stamp: Any = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified", "created"))), None)
    seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    return seconds if isinstance(seconds, int | float) else time.time()


class Client:
    """The client for any fsspec file system. Each method makes one attempt, and raises what the library does.

    None uses fsspec's `exists`, `isfile` or `isdir`, which answer False to any failure.
    """

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def size(self, path: str) -> int:
        """Of a file. For anything else this raises one of `failures.NO_FILE`."""
        return int(self._file_info(path)["size"])

    def check_is_file(self, path: str) -> None:
        self.size(path)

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
        try:
            # By keyword, since s3fs takes a version second.
            return [self.filesystem.cat_file(path, start=start, end=stop, **options) for start, stop in spans]
        except KeyError as error:  # An older fsspec says so of a file that an archive lacks.
            raise FileNotFoundError(path) from error

    def entries(self, path: str) -> dict[str, Entry]:
        self.filesystem.invalidate_cache(path)
        entries, has_nameless_folder = {}, False
        for info in self.filesystem.ls(path, detail=True):
            name = info["name"].strip("/")
            is_folder = info["type"] == "directory"
            if name != path.strip("/"):
                entries[name.rpartition("/")[2]] = Entry(is_folder, info["size"] or 0, _modified(info))
            elif is_folder and self.filesystem.async_impl:
                has_nameless_folder = True
        return entries | self._entries_from_keys(path.rstrip("/"), "/") if has_nameless_folder else entries

    def _entries_from_keys(self, path: str, start: str) -> dict[str, Entry]:
        """Those whose names begin with `start`. A key can have "//" in it, which `ls` can't look behind."""
        entries = {}
        for key, info in self._keys(path, start).items():
            if key.startswith(f"{path}/{start}") and (match := _FIRST_NAME.match(key, len(path) + 1)):
                entries[match[0]] = Entry(match.end() < len(key), info["size"] or 0, _modified(info))
        return entries

    def _keys(self, path: str, start: str) -> dict[str, Any]:
        return dict(self.filesystem.find(path, detail=True))

    def uploads(self, prefix: str) -> list[tuple[str, str, int, float]]:
        """The path, id, size and latest change of each unfinished upload whose path starts so."""
        return []

    def abort(self, path: str, upload_id: str) -> None:
        raise NotImplementedError

    def remove(self, path: str) -> None:
        self.filesystem.rm_file(path)


class S3Client(Client):
    """The client for s3fs, which also lists and aborts unfinished uploads."""

    def size(self, path: str) -> int:
        info = self._file_info(path)
        # s3fs takes the length of any reply with the status 200 for the object's.
        if not info.get("ETag") and str(info.get("ContentType")).startswith("text/"):
            raise ConnectionError("the server sent a page of text in place of the object")
        return int(info["size"])

    def entries(self, path: str) -> dict[str, Entry]:
        # s3fs would drop the slash that a key begins with.
        is_odd = path.partition("/")[2].startswith("/")
        return self._entries_from_keys(path.rstrip("/"), "") if is_odd else super().entries(path)

    def _keys(self, path: str, start: str) -> dict[str, Any]:
        bucket, key, _ = self.filesystem.split_path(path)
        return dict(self.filesystem.find(bucket, prefix=f"{key}/{start}" if key else start, detail=True))

    def uploads(self, prefix: str) -> list[tuple[str, str, int, float]]:
        bucket, key, _ = self.filesystem.split_path(prefix)
        found = []
        for upload in self._pages("list_multipart_uploads", "Uploads", Bucket=bucket, Prefix=key):
            parts = self._pages("list_parts", "Parts", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
            modified = max([upload["Initiated"].timestamp(), *map(_modified, parts)])
            path = prefix + upload["Key"].removeprefix(key)
            found.append((path, upload["UploadId"], sum(part["Size"] for part in parts), modified))
        return found

    def _pages(self, method: str, field: str, **arguments: Any) -> list[dict[str, Any]]:
        page = self.filesystem.call_s3(method, **arguments)
        items = list(page.get(field, []))
        markers = {name.removeprefix("Next"): value for name, value in page.items() if name.startswith("Next")}
        return items + self._pages(method, field, **arguments | markers) if page.get("IsTruncated") else items

    def abort(self, path: str, upload_id: str) -> None:
        bucket, key, _ = self.filesystem.split_path(path)
        self.filesystem.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload_id)


class AzureClient(Client):
    """The client for adlfs."""

    def entries(self, path: str) -> dict[str, Entry]:
        # adlfs leaves the folder without a name out of its listings.
        path = path.rstrip("/")
        is_odd = "//" in path or sync(self.filesystem.loop, self._has_nameless_folder, path)
        return self._entries_from_keys(path, "") if is_odd else super().entries(path)

    async def _has_nameless_folder(self, path: str) -> bool:
        container, _, prefix = f"{path}/".partition("/")
        async with self.filesystem.service_client.get_container_client(container) as client:
            return f"{prefix}/" in [blob.name async for blob in client.walk_blobs(prefix)]


def _seconds(stamp: str | None) -> float:
    return calendar.timegm(time.strptime(stamp[:14], "%Y%m%d%H%M%S")) if stamp else time.time()


class FtpClient(Client):
    """The client for FTP, which sends its own commands on the file system's connection."""

    @property
    def _ftp(self) -> ftplib.FTP:
        connection: ftplib.FTP = self.filesystem.ftp
        return connection

    def size(self, path: str) -> int:
        try:
            return self._ask_size(path)
        except ftplib.error_perm:
            if self._listed(path).is_folder:
                raise IsADirectoryError(path) from None
            raise

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), time.time())

    def _ask_size(self, path: str) -> int:
        self._ftp.voidcmd("TYPE I")
        if (size := self._ftp.size(path)) is None:
            raise ConnectionError("the server didn't tell the file's size")
        return size

    def _listed(self, path: str) -> Entry:
        """A server has one code for a missing file and for other trouble with it, so only its folder can tell."""
        parent, _, name = path.rstrip("/").rpartition("/")
        entry = self.entries(parent or "/").get(name) if name else Entry(True, 0, 0)
        if entry is None:
            raise FileNotFoundError(path) from None
        return entry

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        size = self.size(path)
        return [self._transfer(path, start, stop) if start < size else b"" for start, stop in spans]

    def _transfer(self, path: str, start: int, stop: int) -> bytes:
        with self._ftp.transfercmd(f"RETR {path}", start or None) as channel, channel.makefile("rb") as stream:
            data = stream.read(stop - start)
        # The server complains if it had more to send. The caller checks the length.
        with contextlib.suppress(ftplib.error_temp):
            self._ftp.voidresp()
        return data

    def entries(self, path: str) -> dict[str, Entry]:
        try:
            self._ftp.cwd(path)
        except ftplib.error_perm:
            if not self._listed(path).is_folder:
                raise NotADirectoryError(path) from None
            raise
        try:
            found = list(self._ftp.mlsd())
        except ftplib.error_perm as error:
            if not str(error).startswith(("500", "502")):
                raise
            return {name: self._probe(name) for name in self._ftp.nlst() if name not in (".", "..")}
        return {
            name: Entry(facts["type"] == "dir", int(facts.get("size", 0)), _seconds(facts.get("modify")))
            for name, facts in found
            if facts["type"] not in ("cdir", "pdir") and name not in (".", "..")
        }

    def _probe(self, name: str) -> Entry:
        """For a server that lists only names."""
        try:
            return Entry(False, self._ask_size(name), time.time())
        except ftplib.error_perm:
            here = self._ftp.pwd()
            self._ftp.cwd(name)
            self._ftp.cwd(here)
            return Entry(True, 0, time.time())

    def remove(self, path: str) -> None:
        self.size(path)
        super().remove(path)
