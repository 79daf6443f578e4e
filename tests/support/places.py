"""Every kind of place that a snapshot can be in, behind one interface."""

import shutil
import uuid

from snapshot_io._storage.locate import storage_at
from tests.support.elements import contents
from tests.support.optional import need

WRITABLE = ("local", "memory", "s3", "azure", "ftp")
READ_ONLY = ("http", "tar", "zip", "tar-over-http", "zip-over-s3")


class Place:
    """`upload` copies the local `folder` to `url`, without the help of the code under test."""

    def __init__(self, kind, request):
        self.kind, self.options = kind, {}
        self._top = request.getfixturevalue("tmp_path")
        self.folder = self._top / "data"
        self.folder.mkdir()
        if kind == "local":
            self.url = str(self.folder)
            return
        need("fsspec")
        inner, _, outer = kind.rpartition("-over-")
        self._archive = inner or (kind if kind in ("tar", "zip") else None)
        if outer in ("s3", "azure"):
            server = request.getfixturevalue(outer)
            self._base, self.options = server.url, server.options
        elif outer in ("http", "ftp"):
            self._base = request.getfixturevalue("web" if outer == "http" else "ftp").url
        else:
            self._base = f"memory://{uuid.uuid4().hex}" if kind == "memory" else str(self._top)
        self.url, self._store_options = f"{self._base}/data", self.options
        if self._archive:
            self.url = f"{self._archive}://data::{self._base}/data.{self._archive}"
            self.options = {outer: self.options} if self.options else {}

    def upload(self):
        if self.kind == "local":
            return self
        files = {f"data/{name}": data for name, data in contents(self.folder).items()}
        if self._archive:
            shutil.make_archive(self.folder, self._archive, self._top, "data")
            files = {f"data.{self._archive}": self.folder.with_suffix(f".{self._archive}").read_bytes()}
        if self._base.startswith(("s3:", "az:", "memory:")):
            filesystem, base = need("fsspec").url_to_fs(self._base, skip_instance_cache=True, **self._store_options)
            for name, data in files.items():
                filesystem.pipe_file(f"{base}/{name}", data)
        return self

    def holding(self, files):
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        return self.upload().storage()

    def storage(self):
        return storage_at(self.url, self.options)
