"""cached, which computes a data set once however many processes ask for it, and the folder of its entries."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from snapshot_io._base.arguments import integer
from snapshot_io._base.errors import SnapshotError, SnapshotExistsError, UnsupportedError
from snapshot_io._catalog.discovery import pipeline_folders
from snapshot_io._catalog.metadata import METADATA_NAME, SPEC_NAME, decode_metadata, read_metadata
from snapshot_io._catalog.runs import RunListing, our_runs, remove_run
from snapshot_io._formats.registry import table_from
from snapshot_io._ingest.inputs import check_iterable
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage, WriterBusyError, remove_files
from snapshot_io._storage.local import STAGED_SUFFIX, LocalStorage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._storage.locks import NoLocksError, all_writers_lock
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View
from snapshot_io._write.options import CacheOptions, Options, check_options, taking_options
from snapshot_io._write.run import Run
from snapshot_io._write.run_writer import RunWriter

if TYPE_CHECKING:
    from typing_extensions import Unpack

_COMMIT_FILES = (METADATA_NAME + STAGED_SUFFIX, SPEC_NAME + STAGED_SUFFIX, SPEC_NAME)
_POLL_SECONDS = 0.05


@taking_options(CacheOptions)
def cached(
    folder: PathLike,
    key: str,
    make_elements: Callable[[], Iterable[Any]],
    *,
    max_bytes: int | None = None,
    **options: "Unpack[CacheOptions]",
) -> Snapshot:
    """The snapshot for a key, which is built if it isn't there. Of several processes, one builds and the others wait.

    The options that decide what is stored count as part of the key, so a call with other ones builds another entry.

    Args:
        folder: Where the entries are kept: a folder or an fsspec URL.
        key: Any text that changes whenever the elements would.
        make_elements: A function that returns the elements. It is called only to build the entry.
        max_bytes: A size for a local folder. Beyond it, entries that nobody has open are evicted, the quickest to
            rebuild per byte first, and what killed builders have left is removed.

    Raises:
        SnapshotExistsError: Something else lies where the entry belongs.
        UnsupportedError: `max_bytes` was given for storage that has no locks.
        SpecError: An element doesn't fit the spec.

    Example:
        >>> len(sio.cached("cache", "squares-v1", lambda: (i * i for i in range(10))))
        10
    """
    checked = check_options(**options)
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be a str that changes whenever the elements would, not {key!r}")
    if not callable(make_elements):
        raise TypeError("make_elements must be a function that returns the elements, so that a hit needn't make them")
    cache = storage_at(folder, checked.storage_options)
    if max_bytes is not None:
        max_bytes = integer("max_bytes", max_bytes, 0)
        if not isinstance(cache, LocalStorage):
            raise UnsupportedError("max_bytes needs a local folder: an object store can't tell who is reading.")
        if not cache.can_lock:
            raise UnsupportedError(
                "max_bytes needs locks to tell who is reading, and SNAPSHOT_IO_LOCKS switches them off. "
                "Leave max_bytes out, or keep the cache on a file system that has locks."
            )
    entry = cache.child(_entry_name(key, checked))
    while (snapshot := _open_entry(entry, key, checked)) is None:
        try:
            run = Run(entry, checked)
        except SnapshotExistsError as error:
            if not isinstance(error, WriterBusyError) and (entry.is_file() or pipeline_folders(entry)):
                raise
            time.sleep(_POLL_SECONDS)
        else:
            if (snapshot := _build(run, key, make_elements)) is not None:
                break
    if max_bytes is not None:
        evict(cache, max_bytes)
    return snapshot


def _open_entry(entry: Storage, key: str, options: Options) -> Snapshot | None:
    if (metadata := read_metadata(entry)) is None:
        return None
    table = table_from(entry, metadata)
    # Opening takes a lease. If the entry is still there after that, it stays.
    if read_metadata(entry) != metadata:
        return None
    if table.info().graph_hash != key:
        raise SnapshotExistsError(f"{entry.root} holds a snapshot that is not the one for {key!r}. Move it away.")
    return Snapshot(View.whole(table, options.threads))


def _build(run: Run, key: str, make_elements: Callable[[], Iterable[Any]]) -> Snapshot | None:
    run.graph_hash, run.build_started = key, time.monotonic()
    writer = RunWriter(run)
    try:
        _begin_build(run.storage, run.id)
        check_iterable(elements := make_elements())
        writer.write_all(elements)
        try:
            return writer.close()
        except SnapshotExistsError:
            # With no locks, as on an object store, another builder can finish first.
            return None
    finally:
        writer.abort()
        _clear_unfinished(run.storage)


def _entry_name(key: str, options: Options) -> str:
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
    del sink["may_start_threads"]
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


def _begin_build(entry: Storage, run_id: str) -> None:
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


def _clear_unfinished(entry: Storage) -> None:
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
            _clear_unfinished(entry)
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
