"""FTP, where fsspec reports a failed listing as an empty folder and a failed transfer as a missing file."""

import calendar
import contextlib
import ftplib
import time

from snapshot_io._storage.base import Entry
from snapshot_io._storage.client import Client, Span


def _seconds(stamp: str | None) -> float:
    return calendar.timegm(time.strptime(stamp[:14], "%Y%m%d%H%M%S")) if stamp else time.time()


class FtpClient(Client):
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
