"""The failures of requests: what the client libraries' exceptions mean, and what to tell the user of them."""

import ftplib
import json
import re
import tarfile
import traceback
import zipfile
from collections.abc import Iterator
from enum import Enum, auto

from snapshot_io._base.errors import Problem
from snapshot_io._storage.base import NoRangesError
from snapshot_io._storage.secrets import secrets_in, without_secrets

NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)

# By name, because the libraries are optional.
_NO_CREDENTIALS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "NoAuthTokenError",
    "UnauthorizedSSOTokenError",
    "ClientAuthenticationError",
    "DefaultCredentialsError",
}
_WRONG_OPTIONS = {"ParamValidationError", "ProfileNotFound", "NoRegionError", "InvalidRegionError"}
_MISUSE = (TypeError, ValueError, ImportError, NotImplementedError)
_TRANSIENT_STATUSES = (408, 409, 425, 429, 499)
# S3 gives the status 400 to an upload that the network has spoilt.
_SPOILT_UPLOAD = re.compile("RequestTimeout|IncompleteBody|BadDigest")
_FTP_DENIAL = re.compile("^53|permission|denied|privileges", re.IGNORECASE)


class Unusable(OSError):
    """A failure that another attempt would only repeat. Its message says what to do."""


class WholeFilesOnly(Unusable):
    """The failure of a server that can't send a part of a file."""


class FinalError(Exception):
    """A wrapper that takes an explained failure past libraries that would swallow an OSError."""

    def __init__(self, failure: OSError) -> None:
        self.failure = failure


class FailureKind(Enum):
    """The meaning of a failed request. Only a transient one is tried again."""

    ABSENT = auto()
    TAKEN = auto()
    DENIED = auto()
    PERMANENT = auto()
    TRANSIENT = auto()


def causes(error: BaseException) -> Iterator[BaseException]:
    """An exception, and then each that it was raised from. `__context__` can be the caller's own, so it is left out."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__


def _own_status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs
        return 403
    # Azure; requests and httpx; aiohttp; gcsfs.
    for holder, name in ((error, "status_code"), (response, "status_code"), (error, "status"), (error, "code")):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return None


def http_status(error: BaseException) -> int | None:
    """The status of the reply that led to an exception, however it has been wrapped since. None if there was none."""
    # aiohttp gives the status 400 to a reply that is garbled or broken off.
    if any(type(link).__module__ == "aiohttp.http_exceptions" for link in causes(error)):
        return None
    for link in causes(error):
        if isinstance(status := _own_status(link), int) and 100 <= status < 600:
            return status
    return None


def classify(error: BaseException) -> FailureKind:
    if isinstance(error, Unusable | FinalError):
        return FailureKind.PERMANENT
    if isinstance(error, FileExistsError):
        return FailureKind.TAKEN
    if (status := http_status(error) or 0) >= 300:
        return _classify_status(status, error)
    if isinstance(error, NO_FILE):
        # Several libraries raise this from whatever went wrong.
        cause = list(causes(error))[-1]
        return FailureKind.ABSENT if isinstance(cause, (*NO_FILE, KeyError)) else _classify_class(cause)
    return _classify_class(error)


def is_transient(status: int) -> bool:
    return status in _TRANSIENT_STATUSES or (status >= 500 and status not in (501, 505))


def _classify_status(status: int, error: BaseException) -> FailureKind:
    if status in (404, 410):
        return FailureKind.ABSENT
    if status in (401, 403, 407) or isinstance(error, PermissionError):
        return FailureKind.DENIED
    if is_transient(status):
        return FailureKind.TRANSIENT
    return (
        FailureKind.TRANSIENT
        if any(_SPOILT_UPLOAD.search(str(link)) for link in causes(error))
        else FailureKind.PERMANENT
    )


def _classify_class(error: BaseException) -> FailureKind:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, PermissionError) or names & _NO_CREDENTIALS:
        return FailureKind.DENIED
    if isinstance(error, ftplib.error_perm):
        if _FTP_DENIAL.search(str(error)):
            return FailureKind.DENIED
        # 550 stands for any trouble with a file.
        return FailureKind.TRANSIENT if str(error).startswith("550") else FailureKind.PERMANENT
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return FailureKind.TRANSIENT
    if isinstance(error, (*_MISUSE, tarfile.TarError, zipfile.BadZipFile)) or names & _WRONG_OPTIONS:
        return FailureKind.PERMANENT
    # Each client library has its own classes for a dropped connection.
    return FailureKind.TRANSIENT


def _reason(error: BaseException) -> str:
    # A FileNotFoundError that is not about a missing file would mislead.
    told = list(causes(error))[-1] if isinstance(error, NO_FILE) else error
    status = http_status(error)
    text = " ".join(str(told).split()).rstrip(".")
    return f"{f'HTTP {status}, ' if status else ''}{type(told).__name__}: {text}"


def _kind_and_message(error: Exception, attempts: int) -> tuple[type[Exception], str]:
    failure_kind = classify(error)
    if isinstance(error, Unusable):
        return NoRangesError if isinstance(error, WholeFilesOnly) else OSError, str(error)
    if failure_kind is FailureKind.ABSENT:
        return next((kind for kind in NO_FILE if isinstance(error, kind)), FileNotFoundError), str(error)
    if failure_kind is FailureKind.TAKEN:
        return FileExistsError, str(error)
    if failure_kind is FailureKind.DENIED:
        return PermissionError, f"{_reason(error)}. Check the credentials, and that they give access to this path."
    if failure_kind is FailureKind.PERMANENT:
        return OSError, f"{_reason(error)}. Check the URL and storage_options."
    return OSError, f"{_reason(error)}. Gave up after {attempts} attempt{'s' * (attempts > 1)}; check the connection."


def explained(error: Exception, url: str, where: str, attempts: int, keep_misuse: bool = False) -> Exception:
    """The exception to raise for a library's: an OSError, or with `keep_misuse` also a ValueError and its like.

    Its cause is the library's exception, unless that could show a secret. `http_status` works either way.
    """
    if isinstance(error, FinalError):
        return error.failure
    kind, message = _kind_and_message(error, attempts)
    if keep_misuse and not isinstance(error, OSError):
        kind = next((misuse for misuse in _MISUSE if isinstance(error, misuse)), kind)
    failure = kind(Problem(f"{where}: {without_secrets(message, url)}"))
    vars(failure)["status"] = http_status(error)
    chain = "".join(traceback.format_exception(error, limit=0)) + repr(list(causes(error)))
    if not secrets_in(url) and without_secrets(chain, url) == chain:
        failure.__cause__ = error
        # Some reporters print the variables of each frame, and a library's may hold a signed URL.
        for link in causes(error):
            link.__traceback__ = None
    return failure
