"""The public ways to write a snapshot from one process."""

from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from snapshot_io._ingest.inputs import check_iterable
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._write.options import WriteOptions, check_options, classes_of, taking_options
from snapshot_io._write.run import Run, target_at
from snapshot_io._write.run_writer import RunWriter

if TYPE_CHECKING:
    from typing_extensions import Unpack


@taking_options(WriteOptions)
def write(
    path: PathLike,
    elements: Iterable[Any],
    **options: "Unpack[WriteOptions]",
) -> Snapshot:
    """Write all of `elements` as a snapshot, and return it. After an exception the path holds what it held before.

    Args:
        path: The folder to make, or an fsspec URL.
        elements: Any iterable. An element is an array, a scalar or None, or dicts, tuples and lists of those. It may
            also be a pandas frame, any table with `__arrow_c_stream__`, or a dict of equally long arrays, whose rows
            become dicts. For a resume, pass the same ones again: those that are stored are compared and skipped. A
            Snapshot or a Hugging Face Dataset also brings its class names. A Snapshot is the default for the
            compression, level and sizes.

    Raises:
        SnapshotExistsError: There is already a snapshot at the path, another writer is at work there, or a resume has
            been given other elements.
        SpecError: An element doesn't fit the spec, class names clash, or arrays differ in length. It says where.
        UnsupportedError: The format can't hold an element, or lacks an option.
        OSError: The disk or the network has failed.

    Example:
        >>> snap = sio.write("a.snap", ({"id": i, "x": np.ones(3)} for i in range(100)))
        >>> len(snap), snap.spec["x"]
        (100, TensorSpec((3,), 'float64'))
    """
    checked = check_options(**options)
    check_iterable(elements)
    sources = [view_of(elements).table] if isinstance(elements, Snapshot) else []
    run = Run(target_at(path, checked.storage_options), checked, sources, classes_of(elements))
    with RunWriter(run, from_the_start=True) as writer:
        writer.write_all(elements)
    return writer.close()


@taking_options(WriteOptions)
class Writer:
    """A writer of one snapshot, an element or a batch at a time. Nothing is published before `close`.

    A `with` block closes the writer, or after an exception aborts it. One thread may use it at a time.

    Args:
        path: The folder to make, or an fsspec URL.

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

    def __init__(
        self,
        path: PathLike,
        **options: "Unpack[WriteOptions]",
    ) -> None:
        checked = check_options(**options)
        self._writer = RunWriter(Run(target_at(path, checked.storage_options), checked), expect_handlers=True)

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
