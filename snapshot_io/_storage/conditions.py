"""Compare-and-swap of one file on remote storage: each store's conditional put, and what to do when a reply is lost.

A PUT that has failed may have arrived all the same, and may still arrive. So the file is looked at before every PUT,
and none is sent once someone else has changed it. A PUT with a condition does no harm however late it is. A store that
has no conditions leaves a moment between the look and the PUT in which another writer's change would be lost, so there
a file is replaced only if the user has declared a single writer.
"""

import contextlib
import functools
import hashlib
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from snapshot_io._base.errors import Problem, UnsupportedError
from snapshot_io._storage.base import FileChanged, partial_name
from snapshot_io._storage.failures import NO_FILE, FailureKind, causes, classify, http_status
from snapshot_io._storage.locks import locks_are_on

T = TypeVar("T")


class _Conditions:
    """The conditional PUT of any file system: it can refuse to replace a file, but can't compare versions."""

    compares_versions = False

    def version(self, filesystem: Any, path: str) -> str:
        """The tag that changes whenever the file does."""
        return ""

    def spellings(self, version: str) -> list[str]:
        """The forms in which a server may want the version."""
        return [version]

    def are_enforced(self, filesystem: Any, unused_path: str) -> bool:
        """Whether a PUT with the wrong version is refused. Finding out may put a file at the path for a moment."""
        return self.compares_versions

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        """Put the file if it has this version, or with None if there is none."""
        filesystem.pipe_file(path, data, mode="create" if version is None else "overwrite")

    def put(self, filesystem: Any, path: str, data: bytes) -> None:
        filesystem.pipe_file(path, data)

    def are_unknown_to_the_server(self, error: OSError) -> bool:
        return http_status(error) == 501 or any("NotImplemented" in str(cause) for cause in causes(error))


def _is_refusal(error: OSError) -> bool:
    # S3 answers 409 while another conditional PUT is under way, and 404 if the file to match is gone.
    return http_status(error) in (404, 409, 412) or isinstance(error, FileExistsError)


@contextlib.contextmanager
def renamed_to(filesystem: Any, path: str) -> Iterator[str]:
    """A path to upload to first. A file server keeps the start of an upload that breaks off."""
    partial_path = posixpath.join(posixpath.dirname(path), partial_name())
    try:
        yield partial_path
        filesystem.mv(partial_path, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(partial_path)
        raise


class _FileServer(_Conditions):
    """The PUT of FTP and SFTP, which uploads under another name and then renames."""

    def put(self, filesystem: Any, path: str, data: bytes) -> None:
        with renamed_to(filesystem, path) as partial_path:
            filesystem.pipe_file(partial_path, data)


class _Memory(_Conditions):
    """The PUT of the memory store. Its requests take turns, so nothing comes between the comparison and the PUT."""

    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        return hashlib.sha256(filesystem.cat_file(path)).hexdigest()

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        if version != (self.version(filesystem, path) if filesystem.exists(path) else None):
            raise FileExistsError(path)
        self.put(filesystem, path, data)


@functools.cache
def _trying_once(s3_class: type) -> type:
    # A class of its own has its own cached instances, so the user's keep their retries.
    return type(s3_class.__name__, (s3_class,), {"retries": 1})


class _S3(_Conditions):
    """S3's conditional PUT, by ETag."""

    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        bucket, key, _ = filesystem.split_path(path)
        return str(filesystem.call_s3("head_object", Bucket=bucket, Key=key).get("ETag", ""))

    def spellings(self, version: str) -> list[str]:
        # Ceph takes an ETag only without its quotes.
        return [version, version.removeprefix("W/").strip('"')]

    def are_enforced(self, filesystem: Any, unused_path: str) -> bool:
        """Many servers speak S3. Some of them ignore the condition, and an old botocore never sends it."""
        bucket, key, _ = filesystem.split_path(unused_path)
        is_there = False
        try:
            # Twice, since a server may check the condition only if there is a file.
            for _ in range(2):
                filesystem.call_s3("put_object", Bucket=bucket, Key=key, Body=b"", IfMatch=f'"{"0" * 32}"')
                is_there = True
        except OSError as error:
            if _is_refusal(error):
                return True
            if not self.are_unknown_to_the_server(error):
                raise
        finally:
            if is_there:
                with contextlib.suppress(OSError):
                    filesystem.call_s3("delete_object", Bucket=bucket, Key=key)
        return False

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        self.put(filesystem, path, data, **({"IfNoneMatch": "*"} if version is None else {"IfMatch": version}))

    def put(self, filesystem: Any, path: str, data: bytes, **condition: str) -> None:
        # s3fs and botocore would each send it again by themselves, perhaps over a later writer's commit.
        options = dict(filesystem.storage_options)
        options["config_kwargs"] = (options.get("config_kwargs") or {}) | {"retries": {"total_max_attempts": 1}}
        s3_class: Any = type(filesystem)
        once = _trying_once(s3_class)(*filesystem.storage_args, **options)
        bucket, key, _ = once.split_path(path)
        once.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)


class _Azure(_Conditions):
    """Azure's conditional PUT, by ETag."""

    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        return str(filesystem.info(path, refresh=True).get("etag") or "")

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        from azure.core import MatchConditions

        if version is None:
            filesystem.pipe_file(path, data, overwrite=False, retry_total=0)
        else:
            filesystem.pipe_file(path, data, etag=version, match_condition=MatchConditions.IfNotModified, retry_total=0)

    def put(self, filesystem: Any, path: str, data: bytes) -> None:
        filesystem.pipe_file(path, data, retry_total=0)


class _GoogleCloud(_Conditions):
    """Google Cloud Storage's conditional PUT, by generation."""

    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        filesystem.invalidate_cache()
        return str(filesystem.info(path).get("generation") or "")

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        # gcsfs's own uploads take no generation. It repeats this one after a failure, which the condition makes safe.
        bucket, key, _ = filesystem.split_path(path)
        url = f"{filesystem.base.removesuffix('storage/v1/')}upload/storage/v1/b/{quote(bucket, safe='')}/o"
        filesystem.call("POST", url, uploadType="media", name=key, ifGenerationMatch=version or "0", data=data)

    def are_unknown_to_the_server(self, error: OSError) -> bool:
        # A bucket that takes no such upload calls it a bad request, which gcsfs may raise with no status.
        return http_status(error) in (400, 501) or "Bad Request" in str(error)


_BY_CLASS = {
    "S3FileSystem": _S3(),
    "AzureBlobFileSystem": _Azure(),
    "GCSFileSystem": _GoogleCloud(),
    "MemoryFileSystem": _Memory(),
    "FTPFileSystem": _FileServer(),
    "SFTPFileSystem": _FileServer(),
}


def conditions_of(filesystem: Any) -> _Conditions:
    # By name, because the libraries are optional.
    names = [kind.__name__ for kind in type(filesystem).__mro__]
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), _Conditions())


class _Remote(Protocol):
    """The calls of a RemoteStorage that a swap needs."""

    root: str

    def request(self, name: str, call: Callable[[Any, str], T], retry: bool = True) -> T: ...

    def read_small(self, name: str, limit: int) -> bytes | None: ...


def no_conditions(root: str) -> UnsupportedError:
    problem = Problem(
        f"{root} can't be changed safely: its store, or the client library, can't replace a file only if it is "
        "unchanged. Of two writers, one could undo the other's commit.",
        "Write to a new path. Or, if no other writer can be at work there, set the environment variable "
        "SNAPSHOT_IO_LOCKS=off.",
    )
    return UnsupportedError(problem)


class Swap:
    """One attempt to change a file from `expected`, which is None for no file, to `data`."""

    def __init__(self, remote: _Remote, name: str, expected: bytes | None, data: bytes) -> None:
        self._remote = remote
        self._name = name
        self._expected = expected
        self._data = data
        self._conditions = remote.request(name, lambda filesystem, path: conditions_of(filesystem))
        self._needs_condition = expected is not None and locks_are_on()
        self._uses_condition = True
        self._refused_versions: set[str] = set()
        self._has_sent = False
        self._may_still_land = False

    def run(self, delays: Sequence[float]) -> None:
        remaining = list(delays)
        while True:
            # The version is taken first, so it can't be later than the contents that are compared.
            version = self._version()
            if self._has_landed():
                return
            if version == "" or not self._uses_condition:
                if self._needs_condition:
                    raise no_conditions(self._remote.root)
                version = ""
            try:
                self._put(version)
                return
            except OSError as error:
                failure = error
            if self._uses_condition and self._conditions.are_unknown_to_the_server(failure):
                self._uses_condition = False
                continue
            if version and http_status(failure) == 412:
                # Either the file has changed, or the server wants the version in another form.
                self._refused_versions.add(version)
                continue
            is_refused = _is_refusal(failure)
            self._may_still_land |= not is_refused
            if self._has_landed():
                return
            if not remaining or not (is_refused or _is_transient(failure)):
                raise FileChanged(self._may_still_land) if is_refused else failure
            time.sleep(remaining.pop(0))

    def _version(self) -> str | None:
        """The condition to send: None for no file, and "" if there is none that could hold."""
        if self._expected is None:
            return None
        try:
            version = self._remote.request(self._name, self._conditions.version)
        except NO_FILE:
            return ""
        return next((form for form in self._conditions.spellings(version) if form not in self._refused_versions), "")

    def _has_landed(self) -> bool:
        """Raises FileChanged if the file holds neither what it held nor our data."""
        present = self._remote.read_small(self._name, max(len(self._data), len(self._expected or b"")) + 1)
        if present == self._data:
            return True
        if present == self._expected:
            return False
        # A plain file server keeps the start of an upload that broke off.
        can_tear = self._has_sent and not self._conditions.compares_versions
        if can_tear and present is not None and self._data.startswith(present):
            self._expected = present
            return False
        raise FileChanged(self._may_still_land)

    def _put(self, version: str | None) -> None:
        def send(filesystem: Any, path: str) -> None:
            if version != "":
                self._conditions.put_if(filesystem, path, self._data, version)
            else:
                self._conditions.put(filesystem, path, self._data)

        self._has_sent = True
        self._remote.request(self._name, send, retry=False)


def _is_transient(error: OSError) -> bool:
    return classify(error.__cause__ or error) is FailureKind.TRANSIENT
