"""The storage for a path or a URL. A URL may hold a secret, so no message here repeats more than its scheme."""

import os
import re
from typing import Any, TypeAlias

from snapshot_io._storage.base import Storage
from snapshot_io._storage.local import LocalStorage

PathLike: TypeAlias = "str | os.PathLike[str]"

_FILE_PREFIX = "file://"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+_-]+):")
_COMMON_SCHEMES = re.compile(r"s3a?|gc?s|az|abfss?|adl|(web)?hdfs|https?|s?ftp|ssh|smb|hf|oss|r2|memory|file|zip|tar")
_PATH_PART = re.compile(r"[^/\\]+")
_UP_TO_FIRST_ESCAPED_PART = re.compile(r".*?%[0-9A-Fa-f]{2}[^/\\]*", re.DOTALL)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+_-]+(://|::)")
_FSSPEC_CACHES = ("simplecache", "filecache", "blockcache", "cached")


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
    text, options, cache_options = _without_caches(text, storage_options or {})
    if (start := _start_of_url(text)) is None:
        return LocalStorage(_local_path(text))
    # In a chain, fsspec takes a link without "://" for a local path.
    for link in text.split("::"):
        if "://" not in link:
            _refuse_collapsed_url(link)
    try:
        from snapshot_io._storage.remote import RemoteStorage
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "fsspec":
            raise
        raise ImportError(
            f"URLs that start with {start} need fsspec. Install snapshot_io with its `remote` extra."
        ) from error
    from snapshot_io._storage.download_cache import DownloadCache, temporary_folder

    if cache_dir is None and cache_options is not None and cache_bytes:
        # Of several folders, fsspec writes to the last.
        folders = cache_options.get("cache_storage", "TMP")
        cache_dir = folders[-1] if isinstance(folders, list) else folders
        cache_dir = temporary_folder().name if cache_dir == "TMP" else cache_dir
    cache = None if cache_dir is None else DownloadCache(_cache_folder(cache_dir), cache_bytes)
    return RemoteStorage(text, options, cache)


def _without_caches(url: str, options: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any] | None]:
    """A chain without fsspec's caches, its options, and those of the caches if there were any.

    They serve their copy of a file however old it is. The download cache takes their place, since it knows versions.
    """
    links = url.split("::")
    protocols = [link.partition("://")[0] for link in links]
    if not _start_of_url(url) or not set(protocols) & set(_FSSPEC_CACHES):
        return url, options, None
    kept = [link for link, protocol in zip(links, protocols, strict=True) if protocol not in _FSSPEC_CACHES]
    if not any(kept):
        raise ValueError(f"{protocols[0]} needs the URL to cache after it, as in {protocols[0]}::s3://bucket/name")
    others, cache_options = {}, {}
    for name, value in options.items():
        # An option that names no protocol is for the first link.
        if name in _FSSPEC_CACHES:
            cache_options.update(value)
        elif name not in protocols and protocols[0] in _FSSPEC_CACHES:
            cache_options[name] = value
        else:
            others[name] = value
    if len(kept) == 1:
        others = others.get(kept[0].partition("://")[0], {})
    return "::".join(kept), others, cache_options


def local_path_of(path: PathLike) -> str | None:
    """With its links left as they are. None for a URL of anything but this machine's files."""
    text = _without_caches(os.fsdecode(path), {})[0]
    return None if _start_of_url(text) else os.path.expanduser(_local_path(text))


def _start_of_url(text: str) -> str | None:
    """Such as "s3://", or None for what is on this machine."""
    match = _URL.match(text)
    return match[0] if match and not _is_file_url(text) else None


def _local_path(text: str) -> str:
    path = path_of_file_url(text) if _is_file_url(text) else text
    _refuse_collapsed_url(path)
    return path


def _cache_folder(cache_dir: PathLike) -> str:
    text = os.fsdecode(cache_dir)
    if start := _start_of_url(text):
        raise ValueError(f"cache_dir must be a folder on this machine, not a URL that starts with {start}")
    return _local_path(text)


def _is_file_url(text: str) -> bool:
    return text.lower().startswith(_FILE_PREFIX)


def path_of_file_url(url: str, windows: bool = os.name == "nt") -> str:
    rest = url[len(_FILE_PREFIX) :]
    host, slash, path = rest.partition("/")
    if not rest:
        raise ValueError("The file:// URL has no path. For the current folder pass '.'")
    if re.match(r"[^\\]*:[^\\]*@", host):
        raise ValueError("A file:// URL can't have a user and a password. Pass the folder's path instead.")
    if host.lower() == "localhost" and slash:
        host, rest = "", slash + path
    if windows:
        if drive := re.match(r"/?([A-Za-z])(?::|\||%3[Aa])(?=[/\\]|$)", rest):
            rest = f"{drive[1]}:{rest[drive.end() :] or '/'}"
        elif host not in ("", ".", "..", "~"):
            rest = "//" + rest
        elif rest.startswith("///"):
            rest = "//" + rest.lstrip("/")
    return _unescaped(rest)


def _unescaped(path: str) -> str:
    """`Path.as_uri` writes a space as %20, but in f"file://{path}" a %20 is part of a name."""
    from urllib.parse import unquote  # It is slow to import, and few paths are URLs.

    escaped = _UP_TO_FIRST_ESCAPED_PART.match(path)
    if escaped is None or not os.path.lexists(os.path.expanduser(escaped[0])):
        return unquote(path, errors="surrogateescape")
    if os.path.lexists(os.path.expanduser(unquote(escaped[0], errors="surrogateescape"))):
        raise ValueError(
            "The file:// URL fits two folders, one with its % escapes decoded and one without. "
            "Pass the folder's path instead."
        )
    return path


def _refuse_collapsed_url(path: str) -> None:
    """`Path("s3://bucket")` is "s3:/bucket", which as a path means a local folder named "s3:"."""
    for part in _PATH_PART.finditer(path):
        if not (named := _SCHEME.fullmatch(part[0].rpartition("::")[2])):
            continue
        scheme, is_first = named[1], part.start() == 0
        is_common = bool(_COMMON_SCHEMES.fullmatch(scheme.lower()))
        is_new = not os.path.isdir(os.path.expanduser(path[: part.end()]))
        if (is_first and is_common) or (is_new and (is_first or is_common)):
            raise ValueError(
                f"The path looks like a URL that has lost a slash of its {scheme}://, as happens in pathlib.Path and "
                "os.path. Pass the URL as a str. "
                f"If you do mean a local folder named '{scheme}:', create it first and pass an absolute path."
            )
