"""How writers in a local folder keep out of each other's way when locks are switched off."""

import contextlib
import os
import time
from collections.abc import Iterator

from snapshot_io._storage.base import Entry, Storage
from snapshot_io._storage.system import system

_MARK_PREFIX = ".snapshot.unlocked-"
_TURN_NAME = ".snapshot.committing"
_POLL_SECONDS = 0.02
# A commit takes a moment, so a turn that lasts this long is a dead writer's.
_LONGEST_TURN_SECONDS = 60.0


def new_mark_name() -> str:
    """A writer without a lock leaves an empty file, so that those who do have locks don't take it for dead."""
    return _MARK_PREFIX + os.urandom(8).hex()


def marks_in(storage: Storage) -> dict[str, Entry]:
    return {name: entry for name, entry in storage.list().items() if name.startswith(_MARK_PREFIX)}


def all_writers_lock(storage: Storage) -> bool:
    """Whether whoever gets this folder's lock can be sure that no other writer is alive."""
    return storage.can_lock and not marks_in(storage)


@contextlib.contextmanager
def turn_to_commit(folder: str) -> Iterator[None]:
    """Only one writer can create a file, even where there are no locks."""
    path = os.path.join(folder, _TURN_NAME)
    while True:
        try:
            os.close(system.patiently(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            break
        except FileExistsError:
            _wait_out(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            system.patiently(os.unlink, path)


def _wait_out(path: str) -> None:
    def identity() -> tuple[int, int]:
        status = os.lstat(path)
        return status.st_ino, status.st_mtime_ns

    # The file's own age would depend on another machine's clock.
    deadline = time.monotonic() + _LONGEST_TURN_SECONDS
    with contextlib.suppress(FileNotFoundError):
        first_seen = identity()
        while identity() == first_seen:
            if time.monotonic() >= deadline:
                system.patiently(os.unlink, path)
                return
            time.sleep(_POLL_SECONDS)
