"""From a path or URL to its storage. A URL may hold a secret, so messages here name only its scheme."""

import os
import re
from typing import Any, TypeAlias

from snapshot_io._storage.base import Storage
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.local_paths import is_file_url, path_of_file_url, refuse_collapsed_url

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
    if (start := _start_of_url(text)) is None:
        return LocalStorage(_local_path(text))
    # In a chain, fsspec takes a link without "://" for a local path.
    for link in text.split("::"):
        if "://" not in link:
            refuse_collapsed_url(link)
    try:
        from snapshot_io._storage.remote import RemoteStorage
    except ModuleNotFoundError as error:
        raise ImportError(
            f"URLs that start with {start} need fsspec. Install snapshot_io with its `remote` extra."
        ) from error
    from snapshot_io._storage.download_cache import DownloadCache

    cache = None if cache_dir is None else DownloadCache(_cache_folder(cache_dir), cache_bytes)
    return RemoteStorage(text, storage_options or {}, cache)


def local_path_of(path: PathLike) -> str | None:
    """With its links left as they are. None for a URL of anything but this machine's files."""
    text = os.fsdecode(path)
    return None if _start_of_url(text) else os.path.expanduser(_local_path(text))


def _start_of_url(text: str) -> str | None:
    """Such as "s3://", or None for what is on this machine."""
    match = _URL.match(text)
    return match[0] if match and not is_file_url(text) else None


def _local_path(text: str) -> str:
    path = path_of_file_url(text) if is_file_url(text) else text
    refuse_collapsed_url(path)
    return path


def _cache_folder(cache_dir: PathLike) -> str:
    text = os.fsdecode(cache_dir)
    if start := _start_of_url(text):
        raise ValueError(f"cache_dir must be a folder on this machine, not a URL that starts with {start}")
    return _local_path(text)
