"""The public ways to write a snapshot from one process."""

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from snapshot_io._base.arguments import listing_its_options
from snapshot_io._ingest.inputs import check_iterable
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._write.options import DEFAULT, ProgressOption, classes_of, options_among
from snapshot_io._write.run import Run, target_at
from snapshot_io._write.run_writer import RunWriter


@listing_its_options
def write(
    path: PathLike,
    elements: Iterable[Any],
    *,
    format: str = "columnar",
    compression: str | None = DEFAULT,
    level: int | None = None,
    spec: Any = None,
    hints: Mapping[Any, Any] | None = None,
    widen: bool = True,
    round_floats: bool = False,
    mode: str = "create",
    shard_bytes: int | None = None,
    block_bytes: int | None = None,
    num_shards: int = 1,
    metadata: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot:
    """Write all of `elements` as a snapshot, and return it. After an exception the path holds what it held before.

    Args:
        path: The folder to make, or an fsspec URL.
        elements: Any iterable. An element is an array, a scalar or None, or dicts, tuples and lists of those. It may
            also be a pandas frame, or any table with `__arrow_c_stream__`, whose rows become dicts. For a resume, pass
            the same ones again: those that are stored are compared and skipped. A Snapshot also brings its class names,
            and is the default for the compression, level and sizes.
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
        mode: "create" refuses an existing snapshot, "overwrite" replaces it, and "append" adds to it. "resume"
            continues an interrupted write. Those two keep the stored compression, level and sizes by default.
        shard_bytes: The size at which a columnar shard file ends. The default is 256 MiB.
        block_bytes: The size of the blocks that are compressed together. The default is 1 MiB.
        num_shards: In the TensorFlow format, the number of shard files that elements are dealt to in turn.
        metadata: A dict of your own, which JSON must be able to hold. Its keys are added to any that are stored.
        threads: How many threads compress. The default is the number of cores, at most 8, and 1 starts none.
        progress: True for a progress bar, or a function that is called with the number of elements so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotExistsError: There is already a snapshot at the path, another writer is at work there, or a resume has
            been given other elements.
        SpecError: An element doesn't fit the spec, or class names clash. The message says where.
        UnsupportedError: The format can't hold an element, or lacks an option.
        OSError: The disk or the network has failed.

    Example:
        >>> snap = sio.write("a.snap", ({"id": i, "x": np.ones(3)} for i in range(100)))
        >>> len(snap), snap.spec["x"]
        (100, TensorSpec((3,), 'float64'))
    """
    options = options_among(locals())
    check_iterable(elements)
    sources = [view_of(elements).table] if isinstance(elements, Snapshot) else []
    run = Run(target_at(path, storage_options), options, sources, classes_of(elements))
    with RunWriter(run, from_the_start=True) as writer:
        writer.write_all(elements)
    return writer.close()


class Writer:
    """A writer of one snapshot, an element or a batch at a time. Nothing is published before `close`.

    A `with` block closes the writer, or after an exception aborts it. One thread may use it at a time.

    Args:
        path: The folder to make, or an fsspec URL.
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
        mode: "create" refuses an existing snapshot, "overwrite" replaces it, and "append" adds to it. "resume"
            continues an interrupted write. Those two keep the stored compression, level and sizes by default.
        shard_bytes: The size at which a columnar shard file ends. The default is 256 MiB.
        block_bytes: The size of the blocks that are compressed together. The default is 1 MiB.
        num_shards: In the TensorFlow format, the number of shard files that elements are dealt to in turn.
        metadata: A dict of your own, which JSON must be able to hold. Its keys are added to any that are stored.
        threads: How many threads compress. The default is the number of cores, at most 8, and 1 starts none.
        progress: True for a progress bar, or a function that is called with the number of elements so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotExistsError: There is already a snapshot at the path, or another writer is at work there.
        SpecError: The class names in `metadata` clash with the stored ones.
        UnsupportedError: The format can't hold the spec, or lacks an option.

    Example:
        >>> with sio.Writer("a.snap", mode="resume") as writer:
        ...     for i in range(writer.num_elements, 100):
        ...         writer.write({"id": i})
        >>> len(sio.open("a.snap"))
        100
    """

    @listing_its_options
    def __init__(
        self,
        path: PathLike,
        *,
        format: str = "columnar",
        compression: str | None = DEFAULT,
        level: int | None = None,
        spec: Any = None,
        hints: Mapping[Any, Any] | None = None,
        widen: bool = True,
        round_floats: bool = False,
        mode: str = "create",
        shard_bytes: int | None = None,
        block_bytes: int | None = None,
        num_shards: int = 1,
        metadata: Mapping[str, Any] | None = None,
        threads: int | None = None,
        progress: ProgressOption = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        options = options_among(locals())
        self._writer = RunWriter(Run(target_at(path, storage_options), options), expect_handlers=True)

    @property
    def num_elements(self) -> int:
        """The elements in the snapshot so far, with those that an append or a resume started from.

        After a Ctrl-C, this tells whether the interrupted element or batch was accepted.
        """
        return self._writer.num_elements

    def write(self, element: Any) -> None:
        """Add an element. The writer has its own copy when this returns.

        Args:
            element: An array, a scalar or None, or dicts, tuples and lists of those.

        Raises:
            SpecError: It doesn't fit the spec. The writer goes on without it.
            OSError: The disk or the network has failed, and the write is over.

        Example:
            >>> with sio.Writer("a.snap") as writer:
            ...     writer.write({"label": 3, "tokens": [5, 8, 13]})
        """
        self._writer.write(element)

    def write_batch(self, batch: Any) -> None:
        """Add all the elements of a batch, or none of them. This is far quicker than one `write` for each.

        Args:
            batch: The structure of an element, with a leading axis on each field, as `Snapshot.batches` yields it.
                Or a table, as `write` takes it. One of over 32 MiB is added in pieces, and an error in any but the
                first of those ends the write.

        Raises:
            SpecError: An element doesn't fit the spec. The writer goes on without the batch.
            OSError: The disk or the network has failed, and the write is over.

        Example:
            >>> with sio.Writer("a.snap") as writer:
            ...     writer.write_batch({"id": np.arange(100), "x": np.zeros((100, 3))})
        """
        self._writer.write_batch(batch)

    def checkpoint(self) -> None:
        """Make the elements so far durable, so that mode="resume" goes on from here. This ends the current shard.

        A SIGTERM handler or the progress function can call this, even in the middle of another call.

        Raises:
            UnsupportedError: The format is TensorFlow's, which can't resume.

        Example:
            >>> writer = sio.Writer("a.snap")
            >>> writer.write(1)
            >>> writer.checkpoint()
            >>> writer.abort()
            >>> sio.Writer("a.snap", mode="resume").num_elements
            1
        """
        self._writer.checkpoint()

    def close(self) -> Snapshot:
        """Publish the snapshot and return it. A second call returns it again.

        Raises:
            SnapshotExistsError: On an object store, another writer has committed first.
            IncompleteSnapshotError: Some of this write's files were removed, as by `prune`. Nothing is published.
            SnapshotError: An earlier call has failed and ended the write.

        Example:
            >>> writer = sio.Writer("a.snap")
            >>> writer.write("text")
            >>> list(writer.close())
            ['text']
        """
        return self._writer.close()

    def abort(self) -> None:
        """Publish nothing. The files are removed, unless this is a resume or there was a checkpoint.

        Example:
            >>> writer = sio.Writer("a.snap")
            >>> writer.write(1)
            >>> writer.abort()
        """
        self._writer.abort()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None and self._writer.needs_close:
            self.close()
        else:
            self.abort()
