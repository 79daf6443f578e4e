"""cached: compute a data set once, however many processes ask for it."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from snapshot_io._arguments import integer
from snapshot_io._errors import SnapshotExistsError, UnsupportedError
from snapshot_io._formats.discovery import pipeline_folders, source_from
from snapshot_io._formats.metadata import read_metadata
from snapshot_io._reader.snapshot import Snapshot, snapshot_of
from snapshot_io._storage.base import Storage, WriterBusyError
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._tools.cache_folder import begin_build, clear_unfinished, entry_name, evict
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

    With `max_bytes`, other entries that nobody has open are evicted, the quickest to rebuild per byte first,
    and what killed builders have left is removed.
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
        if not isinstance(cache, LocalStorage):
            raise UnsupportedError("max_bytes needs a local folder: an object store can't tell who is reading.")
        if not cache.can_lock:
            raise UnsupportedError(
                "max_bytes needs locks to tell who is reading, and SNAPSHOT_IO_LOCKS switches them off. "
                "Leave max_bytes out, or keep the cache on a file system that has locks."
            )
    entry = cache.child(entry_name(key))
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
        begin_build(run.storage, run.id)
        check_iterable(elements := make_elements())
        writer._write_all(elements)
        try:
            return writer.close()
        except SnapshotExistsError:
            # With no locks, as on an object store, another builder can finish first.
            return None
    finally:
        writer.abort()
        clear_unfinished(run.storage)
