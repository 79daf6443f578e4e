"""From a path or URL to its storage."""

import os
import re
from typing import Any, TypeAlias

from snapshot_io._storage.base import Storage
from snapshot_io._storage.local import LocalStorage

PathLike: TypeAlias = "str | os.PathLike[str]"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+_-]+(://|::)")


def storage_at(
    path: PathLike,
    storage_options: dict[str, Any] | None = None,
    cache_dir: "PathLike | None" = None,
    cache_bytes: int = 0,
) -> Storage:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a str, a Path or a URL, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("path is empty. For the current folder pass '.'")
    if not _URL.match(text) or text.startswith("file://"):
        return LocalStorage(text.removeprefix("file://"))
    try:
        from snapshot_io._storage.remote import RemoteStorage
    except ModuleNotFoundError as error:
        raise ImportError(f"URLs such as {text} need fsspec. Install snapshot_io with its `remote` extra.") from error
    from snapshot_io._storage.download_cache import DownloadCache

    cache = None if cache_dir is None else DownloadCache(os.fsdecode(cache_dir), cache_bytes)
    return RemoteStorage(text, storage_options or {}, cache)
