"""Run folders: their names and shard files, which both formats share, and the marker of one that isn't committed.

Each attempt at a write has a run of its own, so no two overwrite each other's files. A resume's marker names the shards
that it takes over from the earlier attempts, which stay where they are.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from snapshot_io._base.errors import SnapshotError
from snapshot_io._base.limits import MAX_METADATA_BYTES
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.history import shards_in_use
from snapshot_io._catalog.metadata import OUR_RUN, read_metadata, revision_id
from snapshot_io._storage.base import Entry, Storage, remove_files
from snapshot_io._storage.local import STAGED_SUFFIX

# Left in a run folder until its commit; it says what a resume would continue.
_MARKER_NAME = "pending.json"
# The shard folders of a columnar run. A resume numbers its files on from those that it takes over.
FIRST_FOLDER, COPIES_FOLDER, RESUMED_FOLDER = range(3)
LEAST_PART_FOLDER = 10**8
_MARKER_NAMES = (_MARKER_NAME, _MARKER_NAME + STAGED_SUFFIX)
_SHARD_FOLDER = re.compile(r"([0-9]{8,20})\.shard")
_SHARD_FILE = re.compile(r"([0-9]{8,20})\.snapshot")
_RECEIPT = re.compile(r"[0-9]{8,20}\.receipt")
_LITTER = re.compile(r"\..*|Thumbs\.db|desktop\.ini|__MACOSX|.*:Zone\.Identifier", re.IGNORECASE | re.DOTALL)


def new_run_id(after: str | None = None) -> str:
    """Ids sort by age, which orders the runs of a snapshot whose metadata is lost. Machines' clocks may differ."""
    earliest = 0 if after is None else int(after[4:18], 16) + 1
    return f"run-{max(time.time_ns() // 1000, earliest):014x}{os.urandom(5).hex()}"


def shard_name(run_id: str, folder: int, file: int) -> str:
    return f"{run_id}/{folder:08d}.shard/{file:08d}.snapshot"


def receipt_name(run_id: str, folder: int) -> str:
    return f"{run_id}/{folder:08d}.receipt"


def is_litter(name: str) -> bool:
    return bool(_LITTER.fullmatch(name))


def our_runs(storage: Storage) -> list[str]:
    """The run folders that writers of ours have made, oldest first."""
    return sorted(name for name, entry in storage.list().items() if entry.is_folder and OUR_RUN.fullmatch(name))


class RunListing:
    """The shard files of a run folder in numeric order, by shard folder. Legacy files have the folder None."""

    def __init__(self, storage: Storage, run_id: str) -> None:
        self.folders: dict[int | None, dict[int, str]] = {}
        self.sizes: dict[str, int] = {}
        self.modified = 0.0
        self.receipts: list[str] = []  # Of the finished parts of a `map` or an import.
        self.strays: list[str] = []
        self.has_marker = False
        self._storage = storage
        self._add(run_id, None, storage.list(run_id))

    @property
    def is_sequential(self) -> bool:
        """Whether its shards are the start of a write, unlike the parts of a transaction or the copies of a merge."""
        return set(self.folders) <= {FIRST_FOLDER, RESUMED_FOLDER}

    @property
    def sequence(self) -> dict[int, str]:
        """The shards of a sequential run, by their numbers."""
        return self.folders.get(FIRST_FOLDER, {}) | self.folders.get(RESUMED_FOLDER, {})

    def _add(self, path: str, folder: int | None, entries: dict[str, Entry]) -> None:
        names = [
            name for name in entries if folder is None and entries[name].is_folder and _SHARD_FOLDER.fullmatch(name)
        ]
        tasks = (partial(self._storage.list, f"{path}/{name}") for name in names)
        inner = dict(zip(names, run_ahead(tasks, min(len(names), self._storage.parallel_reads) or 1), strict=True))
        for name in sorted(entries, key=lambda name: (len(name), name)):
            entry, full_name = entries[name], f"{path}/{name}"
            if name in inner and (match := _SHARD_FOLDER.fullmatch(name)):
                self.folders[int(match[1])] = {}
                self._add(full_name, int(match[1]), inner[name])
            elif not entry.is_folder and (match := _SHARD_FILE.fullmatch(name)):
                self.folders.setdefault(folder, {})[int(match[1])] = full_name
                self.sizes[full_name] = entry.size
                self.modified = max(self.modified, entry.modified)
            elif folder is None and name in _MARKER_NAMES:
                self.has_marker = True
                self.modified = max(self.modified, entry.modified)
            elif folder is None and _RECEIPT.fullmatch(name):
                self.receipts.append(full_name)
                self.modified = max(self.modified, entry.modified)
            elif not is_litter(name):
                self.strays.append(full_name)


class RunMarker(NamedTuple):
    """The file in a run folder that isn't committed, which says what a resume needs. Its fields are the JSON's keys."""

    format: str
    compression: str
    replaces: str  # The id of the revision that the run found, or "" if there was none.
    appends: bool
    metadata: str
    schema: str  # In the TensorFlow format, whose shards don't describe themselves; otherwise "".
    # With spaces between: where in the snapshot the write's elements start, and for a conversion what it reads.
    source: str = ""
    layout: Sequence[int | None] = ()  # The level, shard_bytes and block_bytes, if any was chosen.
    # The earlier attempts, oldest first. Each has its run, and the number at which the shards taken from it stop.
    resumes: Sequence[tuple[str, int]] = ()

    def can_resume(self, metadata: bytes | None) -> bool:
        """Whether a resume may take the run over. Its shards describe themselves, and no commit has come since."""
        return not self.schema and self.replaces == revision_id(metadata)

    def has_order(self, run: RunListing) -> bool:
        """Whether the run's shards have an order before their commit: by their numbers, or by their receipts."""
        return run.is_sequential or " " in self.source.strip()

    def taken_over(self, storage: Storage) -> dict[int, str]:
        """Those of the earlier attempts' shards that are still there, by their numbers."""
        shards: dict[int, str] = {}
        start = 0
        for run_id, stop in self.resumes:
            shards |= {n: name for n, name in RunListing(storage, run_id).sequence.items() if start <= n < stop}
            start = stop
        return shards

    def write(self, storage: Storage, run_id: str) -> None:
        fields = {name: value for name, value in self._asdict().items() if value or name not in self._field_defaults}
        storage.publish({f"{run_id}/{_MARKER_NAME}": json.dumps(fields).encode()})


def read_run_marker(storage: Storage, run_id: str) -> RunMarker | None:
    try:
        marker = RunMarker(**json.loads(storage.read_small(f"{run_id}/{_MARKER_NAME}", MAX_METADATA_BYTES) or b""))
        is_sound = (
            _types(marker[:7]) == [str, str, str, bool, str, str, str]
            and isinstance(json.loads(marker.metadata), dict)
            and len(marker.layout) in (0, 3)
            and set(_types(marker.layout)) <= {int, type(None)}
            and all(size is None or 0 < size < 2**63 for size in marker.layout[1:])
            and all(_types(attempt) == [str, int] and OUR_RUN.fullmatch(attempt[0]) for attempt in marker.resumes)
        )
    except (ValueError, TypeError, RecursionError):
        return None
    return marker if is_sound else None


def _types(values: Sequence[Any]) -> list[type]:
    return list(map(type, values))


def stray_notes(storage: Storage, names: Iterable[str]) -> list[str]:
    return [f"{storage.describe(name)} is no part of the snapshot, and is ignored." for name in names]


def unlisted_files(storage: Storage, listed: Iterable[str]) -> list[str]:
    """What lies in the run folders of the listed shards without being a shard of any revision."""
    names = set(listed)
    listings = [RunListing(storage, run_id) for run_id in sorted({name.partition("/")[0] for name in names})]
    unlisted = [name for listing in listings for name in (*listing.strays, *listing.sizes) if name not in names]
    with suppress(SnapshotError):
        names = shards_in_use(storage) if unlisted else names
    return [name for name in unlisted if name not in names]


def remove_run(storage: Storage, run_id: str, keep: Iterable[str] = (), listing: RunListing | None = None) -> None:
    """Remove what a writer put in a run folder, apart from `keep`. Anything else there stays."""
    listing, kept = listing or RunListing(storage, run_id), set(keep)
    # The marker goes first, so that a half-removed run is never resumed.
    markers = [f"{run_id}/{name}" for name in _MARKER_NAMES] if listing.has_marker else []
    remove_files(storage, [name for name in (*markers, *listing.receipts, *listing.sizes) if name not in kept])
    for folder in listing.folders:
        if folder is not None and not listing.folders[folder]:
            storage.remove_if_empty(f"{run_id}/{folder:08d}.shard")
    storage.remove_if_empty(run_id)


def discard_run(storage: Storage, run_id: str) -> None:
    """Remove a run, unless a later attempt has taken it over. The shards that are committed stay."""
    marker = read_run_marker(storage, run_id)
    can_be_resumed = marker is not None and marker.can_resume(read_metadata(storage))
    if can_be_resumed and _is_taken_over(storage, run_id):
        return
    storage.remove(f"{run_id}/{_MARKER_NAME}")
    # A resume writes its marker and then looks for this one, and it commits before it removes its own. So in this
    # order, either it gives up, or its marker shows, or its commit does.
    if not (can_be_resumed and _is_taken_over(storage, run_id)):
        remove_run(storage, run_id, keep=shards_in_use(storage))


def _is_taken_over(storage: Storage, run_id: str) -> bool:
    markers = (read_run_marker(storage, later) for later in our_runs(storage) if later > run_id)
    return any(marker is not None and run_id in dict(marker.resumes) for marker in markers)
