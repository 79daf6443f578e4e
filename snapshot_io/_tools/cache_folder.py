"""The folder of `cached`: the names of its entries, telling them from the user's files, and removing them."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator

from snapshot_io._errors import SnapshotError
from snapshot_io._formats.registry import table_from
from snapshot_io._storage.base import Storage
from snapshot_io._storage.local import STAGED_SUFFIX, LocalStorage
from snapshot_io._storage.locks import NoLocksError
from snapshot_io._storage.unlocked import all_writers_lock
from snapshot_io._store.metadata import METADATA_NAME, SPEC_NAME, decode_metadata, read_metadata
from snapshot_io._store.pending import our_runs
from snapshot_io._store.runs import RunListing, remove_files, remove_run
from snapshot_io._types.schema import Schema
from snapshot_io._writer.options import Options, check_options

_COMMIT_FILES = (METADATA_NAME + STAGED_SUFFIX, SPEC_NAME + STAGED_SUFFIX, SPEC_NAME)


def entry_name(key: str, options: Options) -> str:
    """Other options make another entry. The defaults add nothing to the name."""
    settings = _settings(options)
    return _key_name(key) + ("" if settings == _settings(check_options()) else f"-{_digest(settings)}")


def _is_entry_name(name: str, key: str) -> bool:
    return re.fullmatch(f"{_key_name(key)}(-[0-9a-f]{{24}})?", name) is not None


def _key_name(key: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", key).strip("-")[:40]
    return f"{readable or 'entry'}-{_digest(key)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _settings(options: Options) -> str:
    """The options that decide what is stored, in a form that doesn't depend on the order of any dict."""
    sink = options.sink._asdict() | {"metadata_json": json.loads(options.sink.metadata_json)}
    hints = {repr(path): Schema(field).to_json() for path, field in options.hints.items()}
    spec = options.schema and options.schema.to_json()
    settings = [options.format.name, sink, spec, hints, options.widen, options.round_floats, options.block_bytes]
    return json.dumps(settings, sort_keys=True)


def _label_name(entry: Storage) -> str:
    """An empty file shows that a folder without metadata is an entry. It doesn't fit a copy under another name."""
    return f".{os.path.basename(entry.root)}.cached"


def _label(entry: Storage) -> None:
    if not entry.is_file(_label_name(entry)):
        entry.create(_label_name(entry)).finish()


def begin_build(entry: Storage, run_id: str) -> None:
    """For the builder that holds the entry: label it, and remove the runs of those that died before."""
    if entry.can_lock:
        _label(entry)
        _remove_dead_runs(entry, alive=run_id)


def _remove_dead_runs(entry: Storage, alive: str = "") -> bool:
    """For the holder of the entry's lock. False if a builder without a lock is at work, or has just committed."""
    # Listed first, so that such a builder's run can't appear after the check.
    runs = set(our_runs(entry)) - {alive}
    if not all_writers_lock(entry) or not _is_unfinished(entry):
        return False
    for run_id in runs:
        remove_run(entry, run_id)
    return True


def _is_unfinished(entry: Storage) -> bool:
    return entry.can_lock and entry.is_file(_label_name(entry)) and METADATA_NAME not in entry.list()


def clear_unfinished(entry: Storage) -> None:
    """Remove what is left of an entry that has no snapshot, unless a builder is at work there."""
    with _unless_refused():
        if _is_unfinished(entry):
            with _holding(entry):
                if _remove_dead_runs(entry):
                    remove_files(entry, [*_COMMIT_FILES, _label_name(entry)])


def evict(cache: Storage, max_bytes: int) -> None:
    finished, total = [], 0
    for name in cache.list():
        entry = LocalStorage(cache.describe(name))
        if entry.root != cache.describe(name):
            continue  # A link, and what it leads to is the user's.
        with _unless_refused():
            clear_unfinished(entry)
            if _is_unfinished(entry):
                total += sum(sum(RunListing(entry, run_id).sizes.values()) for run_id in our_runs(entry))
                continue
            metadata = read_metadata(entry) or b""
            record = decode_metadata(metadata, METADATA_NAME)
            if record.manifest.HasField("build_seconds") and _is_entry_name(name, record.graph_hash):
                size = len(metadata) + sum(shard.stored_bytes for shard in record.manifest.shards)
                finished.append((record.manifest.build_seconds / size, size, entry, metadata))
                total += size
    for _, size, entry, metadata in sorted(finished, key=lambda candidate: candidate[0]):
        with _unless_refused():
            if total > max_bytes and _remove_unless_in_use(entry, metadata):
                total -= size


def _remove_unless_in_use(entry: LocalStorage, metadata: bytes) -> bool:
    files = table_from(entry, metadata).files()
    with _holding(entry):
        if (found := read_metadata(entry)) != metadata:
            return found is None
        with entry.without_readers(METADATA_NAME) as idle:
            if idle:
                # The label outlasts the shards, so that the next eviction finishes one that was killed.
                _label(entry)
                remove_files(entry, [METADATA_NAME, *files, _label_name(entry)])
            return idle


@contextlib.contextmanager
def _holding(entry: Storage) -> Iterator[None]:
    release = entry.lock()
    try:
        yield
    finally:
        release()
        entry.remove_if_empty("")


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Pass over an entry that is busy, damaged or read-only. Without locks all would be, so that is an error."""
    try:
        yield
    except NoLocksError:
        raise
    except (SnapshotError, OSError):
        pass
