"""Reading a local path from a file:// URL, and refusing a URL that has been taken for a path.

No message here repeats what it was given beyond the scheme, since a URL may hold a secret.
"""

import os
import re

_FILE_PREFIX = "file://"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+_-]+):")
_COMMON_SCHEMES = re.compile(r"s3a?|gc?s|az|abfss?|adl|(web)?hdfs|https?|s?ftp|ssh|smb|hf|oss|r2|memory|file|zip|tar")
_PATH_PART = re.compile(r"[^/\\]+")
_UP_TO_FIRST_ESCAPED_PART = re.compile(r".*?%[0-9A-Fa-f]{2}[^/\\]*", re.DOTALL)


def is_file_url(text: str) -> bool:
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


def refuse_collapsed_url(path: str) -> None:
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
