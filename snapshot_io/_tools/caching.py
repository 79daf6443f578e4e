"""cached: compute a data set once, however many processes ask for it."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from snapshot_io._arguments import integer
from snapshot_io._errors import SnapshotError, SnapshotExistsError, UnsupportedError
from snapshot_io._formats.discovery import pipeline_folders, source_from
from snapshot_io._formats.metadata import METADATA_NAME, decode_metadata, read_metadata
from snapshot_io._formats.pending import our_runs
from snapshot_io._formats.runs import remove_files, remove_run
from snapshot_io._reader.snapshot import Snapshot, snapshot_of
from snapshot_io._storage.base import Storage, WriterBusyError
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._storage.locks import lock_file
from snapshot_io._values.iterables import check_iterable
from snapshot_io._writer.options import Options, check_options
from snapshot_io._writer.run import Run
from snapshot_io._writer.writer import Writer

_POLL_SECONDS = 0.05


def cached(
    folder: PathLike,
    key: str,
    make_elements: Callable[[], Iterable[Any]],
    *,
    max_bytes: int | None = None,
    **options: Any,
) -> Snapshot:
    """The snapshot for `key` in `folder`, built from `make_elements()` with the Writer's options if it isn't there.

    With `max_bytes`, other entries that nobody has open are evicted, the quickest to rebuild per byte first.
    """
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be a str that changes whenever the elements would, not {key!r}")
    if not callable(make_elements):
        raise TypeError("make_elements must be a function that returns the elements, so that a hit needn't make them")
    if "mode" in options:
        raise TypeError("cached() takes no mode. To build anew, change the key.")
    checked = check_options(**options)
    cache = storage_at(folder, checked.storage_options)
    if max_bytes is not None:
        max_bytes = integer("max_bytes", max_bytes, 0)
        if not cache.can_lock:
            raise UnsupportedError("max_bytes needs a local folder: an object store can't tell who is reading.")
    entry = cache.at(cache.describe(_entry_name(key)))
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
        _evict(cache, max_bytes)
    return snapshot


def _entry_name(key: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", key).strip("-")[:40]
    return f"{readable or 'entry'}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def _open_entry(entry: Storage, key: str, options: Options) -> Snapshot | None:
    if (metadata := read_metadata(entry)) is None:
        return None
    source = source_from(entry, metadata)
    # Opening takes a lease. If the entry is still there after that, it stays.
    if read_metadata(entry) != metadata:
        return None
    if source.info().graph_hash != key:
        raise SnapshotExistsError(f"{entry.root} holds a snapshot that is not the one for {key!r}. Move it away.")
    return snapshot_of(source, options.threads)


def _build(run: Run, key: str, make_elements: Callable[[], Iterable[Any]]) -> Snapshot | None:
    run.graph_hash, run.build_started = key, time.monotonic()
    writer = Writer._for_run(run)
    try:
        if run.storage.can_lock:
            for dead in set(our_runs(run.storage)) - {run.id}:
                remove_run(run.storage, dead)
        check_iterable(elements := make_elements())
        writer._write_all(elements)
        try:
            return writer.close()
        except SnapshotExistsError:
            # With no locks, as on an object store, another builder can finish first.
            return None
    finally:
        writer.abort()


def _evict(cache: Storage, max_bytes: int) -> None:
    entries = []
    for name in cache.list():
        entry = cache.at(cache.describe(name))
        with contextlib.suppress(SnapshotError, OSError):
            metadata = read_metadata(entry) or b""
            record = decode_metadata(metadata, METADATA_NAME)
            is_link = entry.root != os.path.join(cache.root, name)
            if record.manifest.HasField("build_seconds") and name == _entry_name(record.graph_hash) and not is_link:
                size = len(metadata) + sum(shard.stored_bytes for shard in record.manifest.shards)
                entries.append((record.manifest.build_seconds / size, size, entry, metadata))
    total = sum(size for _, size, _, _ in entries)
    for _, size, entry, metadata in sorted(entries, key=lambda candidate: candidate[0]):
        if total > max_bytes and _remove_unless_in_use(entry, metadata):
            total -= size


def _remove_unless_in_use(entry: Storage, metadata: bytes) -> bool:
    try:
        files = source_from(entry, metadata).files()
        release = entry.lock()
    except (SnapshotError, OSError):
        return False
    try:
        readers_kept_out = lock_file(entry.describe(METADATA_NAME))
        if readers_kept_out is None:
            return False
        with readers_kept_out:
            if read_metadata(entry) != metadata:
                return False
            remove_files(entry, [METADATA_NAME, *files])
        return True
    except FileNotFoundError:
        return True
    finally:
        release()
        entry.remove_if_empty("")
