"""Compare-and-swap of one file on remote storage, where a request may fail, lose its reply, or arrive late.

A PUT that has failed may have arrived all the same, and may still arrive. So the file is looked at before every PUT,
and none is sent once someone else has changed it. A PUT with a condition does no harm however late it is. A store that
has no conditions leaves a moment between the look and the PUT in which another writer's change would be lost, so there
a file is replaced only if the user has declared a single writer.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from snapshot_io._errors import Problem, UnsupportedError
from snapshot_io._storage.base import FileChanged
from snapshot_io._storage.conditions import conditions_of, is_refusal
from snapshot_io._storage.failures import NO_FILE, Verdict, http_status, judge
from snapshot_io._storage.locks import locks_are_on

T = TypeVar("T")


class Remote(Protocol):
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

    def __init__(self, remote: Remote, name: str, expected: bytes | None, data: bytes) -> None:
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
            is_refused = is_refusal(failure)
            self._may_still_land |= not is_refused
            if self._has_landed():
                return
            if not remaining or not (is_refused or _may_pass(failure)):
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


def _may_pass(error: OSError) -> bool:
    return judge(error.__cause__ or error) is Verdict.PASSING
