"""prune: the search for the runs that no revision uses and for the revisions that may go, and their removal."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from snapshot_io._base.arguments import flag, integer
from snapshot_io._base.errors import IncompleteSnapshotError, SnapshotError
from snapshot_io._catalog.discovery import find_metadata, pipeline_folders, runs_with_shards
from snapshot_io._catalog.history import History, Unused, change_history, remove_unused
from snapshot_io._catalog.metadata import METADATA_NAME, OUR_RUN, SPEC_NAME, check_changeable, read_metadata, record_in
from snapshot_io._catalog.runs import discard_run, read_run_marker
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import Storage, remove_files
from snapshot_io._storage.local import HISTORY_FOLDER, LOCK_NAME, STAGED_SUFFIX
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._storage.locks import all_writers_lock, marks_in

# Where no lock can show that a writer is alive, a run counts as live for this long after its last file.
DEFAULT_QUIET_HOURS = 24.0


@dataclass(frozen=True)
class Leftover:
    """A run folder, a file or an earlier revision that `prune` has found, and that the latest revision doesn't use.

    Attributes:
        path: Where it is.
        bytes: The size of what the snapshot doesn't use.
        kind: What it is, in words.
        removable: Whether `delete=True` removes it.
    """

    path: str
    bytes: int
    kind: str
    removable: bool


def prune(
    path: PathLike,
    *,
    keep: int | None = None,
    delete: bool = False,
    quiet_hours: float = DEFAULT_QUIET_HOURS,
    storage_options: dict[str, Any] | None = None,
) -> list[Leftover]:
    """List what dead writers and TensorFlow's stale runs have left in a snapshot's folder, and remove it if asked.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        keep: How many of the latest revisions to keep. The others are listed too, and are removable unless they are
            tagged, or open in a process that can lock them. By default all are kept.
        delete: Whether to remove the leftovers that are `removable`. That includes what a resume could continue.
        quiet_hours: Where writers hold no lock, as on an object store, a run with a newer file than this is kept.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotNotFoundError: There is no snapshot at the path.
        CorruptSnapshotError: The metadata is damaged, so nothing tells the snapshot's runs from stale ones.
        UnsupportedError: A later release wrote the snapshot, which may use files that this one doesn't know of. Or
            `keep` was given for TensorFlow's format, which has no revisions.

    Example:
        >>> _ = sio.write("a.snap", range(10))
        >>> sio.prune("a.snap", delete=True)
        []
    """
    delete = flag("delete", delete)
    if not isinstance(quiet_hours, int | float) or not quiet_hours >= 0:
        raise ValueError(f"quiet_hours must be a number that is 0 or more, not {quiet_hours!r}")
    root = storage_at(path, storage_options)
    if keep is not None:
        keep = integer("keep", keep, 1)
        History.required(*find_metadata(root))
    folders = [folder for folder, _ in pipeline_folders(root)]
    if read_metadata(root) is not None or runs_with_shards(root) or root.unfinished_uploads("run-"):
        folders.append(root)
    elif not folders and not root.is_file(LOCK_NAME):
        with contextlib.suppress(IncompleteSnapshotError):
            find_metadata(root)  # Raises, and says which path to pass.
    return [leftover for folder in folders for leftover in _prune_folder(folder, keep, delete, quiet_hours)]


def _prune_folder(storage: Storage, keep: int | None, delete: bool, quiet_hours: float) -> list[Leftover]:
    with contextlib.ExitStack() as stack:
        # A listing holds no lock, so that it needs no write access.
        busy = storage.is_locked()
        if delete and not busy:
            stack.callback(storage.lock())
        found = _leftovers(storage, busy, quiet_hours)
        # The latest run goes first, since it holds on to the attempts before it.
        for leftover, remove in reversed(found):
            if delete and leftover.removable:
                remove()
        revisions = [] if keep is None else _prune_revisions(storage, keep, delete, busy)
        if delete and not busy:
            _remove_old_marks(storage, quiet_hours)
        return [leftover for leftover, _ in found] + revisions


def _prune_revisions(storage: Storage, keep: int, delete: bool, busy: bool) -> list[Leftover]:
    found: dict[int, Leftover] = {}

    def change(history: History) -> SnapshotMetadataRecord | None:
        earlier = history.kept[:-keep]
        spared = history.spared(earlier)
        gone = sorted(set(earlier) - set(spared))
        sizes = {}
        # A damaged revision can be removed too.
        with contextlib.suppress(SnapshotError):
            for number, _, shards in history.own_shards([*history.kept[-keep:], *spared[::-1], *gone[::-1]]):
                sizes[number] = sum(shard.stored_bytes for shard in shards)
        for number in earlier:
            kind, removable = f"revision {number}", not busy and number not in spared
            if tags := history.tags_of(number):
                kind += f", which is kept by the tag{'s' * (len(tags) > 1)} {', '.join(map(repr, tags))}"
            elif not removable:
                kind += ", which a process has open" if number in spared else ", while a writer is at work"
            found[number] = Leftover(storage.describe(history.file_name(number)), sizes.get(number, 0), kind, removable)
        return history.without(gone) if gone and delete and not busy else None

    change_history(storage, change)
    if delete and not busy:
        remove_unused(storage)
    return [found[number] for number in sorted(found)]


def _is_recent(modified: float, quiet_hours: float) -> bool:
    return time.time() - modified < 3600 * quiet_hours


def _remove_old_marks(storage: Storage, quiet_hours: float) -> None:
    """A writer without a lock may have begun long ago and be alive, so its mark stays while any run is recent."""
    old = [name for name, mark in marks_in(storage).items() if not _is_recent(mark.modified, quiet_hours)]
    if old and not any(_is_recent(run.modified, quiet_hours) for run in runs_with_shards(storage).values()):
        for name in old:
            storage.remove(name)


def _leftovers(storage: Storage, busy: bool, quiet_hours: float) -> list[tuple[Leftover, Callable[[], None]]]:
    """Each with the call that removes it."""
    unused = Unused(storage)
    metadata = unused.history.metadata
    # Damaged metadata raises here, since nothing could then tell the snapshot's runs from stale ones.
    record = None if metadata is None else record_in(storage, metadata)
    if record is not None:
        check_changeable(record.manifest.features, storage.root)
    listed = unused.in_use | unused.held | (unused.shards if record else set())
    runs = runs_with_shards(storage)
    # In this order, a writer without a lock that made one of these runs shows by its mark or by its commit.
    lock_tells = all_writers_lock(storage) and read_metadata(storage) == metadata

    def may_be_live(modified: float) -> bool:
        return busy or (not lock_tells and _is_recent(modified, quiet_hours))

    found: list[tuple[Leftover, Callable[[], None]]] = []
    for upload in storage.unfinished_uploads("run-"):
        removable = not may_be_live(upload.modified)
        leftover = Leftover(storage.describe(upload.name), upload.size, "an unfinished upload", removable)
        found.append((leftover, upload.abort))
    markers = {name: read_run_marker(storage, name) for name, run in runs.items() if run.has_marker}
    # The attempts that a live writer has taken over live with it.
    live = {name for name, run in runs.items() if may_be_live(run.modified)}
    live |= {earlier for name in live if (marker := markers.get(name)) for earlier, _ in marker.resumes}
    for name, run in runs.items():
        ours = bool(OUR_RUN.fullmatch(name))
        unlisted = {file: size for file, size in run.sizes.items() if file not in listed}
        if (record and name == record.run_id and not ours) or (run.sizes and not unlisted and not run.has_marker):
            continue
        if not run.sizes and not run.has_marker and run.strays:
            continue
        marker = markers.get(name)
        if name in live:
            kind, removable = "perhaps a live writer's run", False
        elif record is not None and not record.finalized and not run.has_marker:
            kind, removable = "an earlier run, and TensorFlow's latest is not finished", False
        elif run.sizes and not run.has_marker and record is None and metadata is None:
            kind, removable = "data whose metadata is lost; recover can save it", False
        elif marker and marker.can_resume(metadata) and not marker.has_order(run):
            kind, removable = "the parts of an interrupted transaction or merge; recover can save them", True
        elif marker and marker.can_resume(metadata) and (unlisted or run.receipts):
            kind, removable = 'an interrupted write, which mode="resume" would carry on', True
        else:
            kind, removable = "a dead writer's run" if ours else "a stale TensorFlow run", True
        leftover = Leftover(storage.describe(name), sum(unlisted.values()), kind, removable)
        found.append((leftover, partial(discard_run, storage, name)))
    staged = (METADATA_NAME + STAGED_SUFFIX, SPEC_NAME + STAGED_SUFFIX)
    unfinished = {name: entry for name, entry in storage.list().items() if name in staged}
    if record is not None:
        unfinished |= unused.unfinished()
    for name, entry in unfinished.items():
        leftover = Leftover(storage.describe(name), entry.size, "an unfinished commit", not may_be_live(entry.modified))
        found.append((leftover, partial(remove_files, storage, [name])))
    sizes = {name: size for run in runs.values() for name, size in run.sizes.items()}
    if record is not None:
        folder, left = storage.describe(HISTORY_FOLDER), [sizes[name] for name in unused.shards if name in sizes]
        if left or unused.files:
            leftover = Leftover(folder, sum(left), "what is left of removed revisions", not busy)
            found.append((leftover, partial(remove_unused, storage)))
        if held := sum(sizes.get(name, 0) for name in unused.held - unused.in_use):
            found.append((Leftover(folder, held, "a removed revision, which a process has open", False), lambda: None))
    return found
