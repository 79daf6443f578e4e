"""cached: compute a data set once, however many processes ask for it."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from snapshot_io._arguments import integer, listing_its_options
from snapshot_io._errors import SnapshotExistsError, UnsupportedError
from snapshot_io._formats.registry import table_from
from snapshot_io._storage.base import Storage, WriterBusyError
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._store.discovery import pipeline_folders
from snapshot_io._store.metadata import read_metadata
from snapshot_io._tools.cache_folder import begin_build, clear_unfinished, entry_name, evict
from snapshot_io._types.iterables import check_iterable
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View
from snapshot_io._writer.options import DEFAULT, Options, ProgressOption, options_among
from snapshot_io._writer.run import Run
from snapshot_io._writer.run_writer import RunWriter

_POLL_SECONDS = 0.05


@listing_its_options
def cached(
    folder: PathLike,
    key: str,
    make_elements: Callable[[], Iterable[Any]],
    *,
    max_bytes: int | None = None,
    format: str = "columnar",
    compression: str | None = DEFAULT,
    level: int | None = None,
    spec: Any = None,
    hints: Mapping[Any, Any] | None = None,
    widen: bool = True,
    round_floats: bool = False,
    shard_bytes: int | None = None,
    block_bytes: int | None = None,
    num_shards: int = 1,
    metadata: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot:
    """The snapshot for a key, which is built if it isn't there. Of several processes, one builds and the others wait.

    The options that decide what is stored count as part of the key, so a call with other ones builds another entry.

    Args:
        folder: Where the entries are kept: a folder or an fsspec URL.
        key: Any text that changes whenever the elements would.
        make_elements: A function that returns the elements. It is called only to build the entry.
        max_bytes: A size for a local folder. Beyond it, entries that nobody has open are evicted, the quickest to
            rebuild per byte first, and what killed builders have left is removed.
        format: "columnar", or "tensorflow" for files that `tf.data.Dataset.load` reads.
        compression: For the columnar format "zstd", the default, or "none". For TensorFlow's "none", the default,
            "gzip", "zlib" or "snappy".
        level: The compression level: -7 to 22 for zstd, and 1 to 9 for gzip and zlib. The default is 1.
        spec: The structure of an element, with a spec such as a TensorSpec at each leaf. By default it is inferred.
        hints: The specs of some fields, by key or by a tuple of keys, such as `{"args": JsonSpec()}`. The other fields
            are inferred.
        widen: Whether an inferred spec widens to take an element that doesn't fit it, such as a first None or a first
            fraction.
        round_floats: Whether floats may round into a narrower float type that `spec` or `hints` gives.
        shard_bytes: The size at which a columnar shard file ends. The default is 256 MiB.
        block_bytes: The size of the blocks that are compressed together. The default is 1 MiB.
        num_shards: In the TensorFlow format, the number of shard files that elements are dealt to in turn.
        metadata: A dict of your own to store, which JSON must be able to hold.
        threads: How many threads compress. The default is the number of cores, at most 8, and 1 starts none.
        progress: True for a progress bar, or a function that is called with the number of elements so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotExistsError: Something else lies where the entry belongs.
        UnsupportedError: `max_bytes` was given for storage that has no locks.
        SpecError: An element doesn't fit the spec.

    Example:
        >>> len(sio.cached("cache", "squares-v1", lambda: (i * i for i in range(10))))
        10
    """
    options = options_among(locals())
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be a str that changes whenever the elements would, not {key!r}")
    if not callable(make_elements):
        raise TypeError("make_elements must be a function that returns the elements, so that a hit needn't make them")
    cache = storage_at(folder, options.storage_options)
    if max_bytes is not None:
        max_bytes = integer("max_bytes", max_bytes, 0)
        if not isinstance(cache, LocalStorage):
            raise UnsupportedError("max_bytes needs a local folder: an object store can't tell who is reading.")
        if not cache.can_lock:
            raise UnsupportedError(
                "max_bytes needs locks to tell who is reading, and SNAPSHOT_IO_LOCKS switches them off. "
                "Leave max_bytes out, or keep the cache on a file system that has locks."
            )
    entry = cache.child(entry_name(key, options))
    while (snapshot := _open_entry(entry, key, options)) is None:
        try:
            run = Run(entry, options)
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
        begin_build(run.storage, run.id)
        check_iterable(elements := make_elements())
        writer.write_all(elements)
        try:
            return writer.close()
        except SnapshotExistsError:
            # With no locks, as on an object store, another builder can finish first.
            return None
    finally:
        writer.abort()
        clear_unfinished(run.storage)
