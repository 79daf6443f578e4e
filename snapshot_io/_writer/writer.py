"""The public ways to write a snapshot from one process."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any

from snapshot_io._reader.snapshot import Snapshot
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._values.iterables import check_iterable
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import check_options
from snapshot_io._writer.progress import Progress
from snapshot_io._writer.run import Run
from snapshot_io._writer.run_writer import RunWriter


def write(path: PathLike, elements: Iterable[Any], **options: Any) -> Snapshot:
    """Write all of `elements` as a snapshot, and return it. The options are the Writer's.

    With mode="resume", pass all the elements again: those that are already stored are skipped.
    """
    check_iterable(elements)
    checked = check_options(**options)
    with RunWriter(Run(storage_at(path, checked.storage_options), checked)) as writer:
        writer.write_all(elements)
    return writer.close()


class Writer:
    """Writes one snapshot, from one thread. Nothing is published before `close`, which a `with` block calls.

    Options: format, compression, level, spec, mode, shard_bytes, block_bytes, num_shards, metadata, threads, progress
    and storage_options. docs/writing.md explains them.
    """

    def __init__(self, path: PathLike, **options: Any) -> None:
        checked = check_options(**options)
        self._writer = RunWriter(Run(storage_at(path, checked.storage_options), checked), expect_handlers=True)

    @classmethod
    def _for_run(cls, run: Run, admitted: Schema | None = None) -> "Writer":
        writer = cls.__new__(cls)
        writer._writer = RunWriter(run, admitted)
        return writer

    @property
    def _progress(self) -> Progress:
        return self._writer.progress

    def _write_all(self, elements: Iterable[Any]) -> None:
        self._writer.write_all(elements)

    @property
    def num_elements(self) -> int:
        """The elements in the snapshot so far, with those that an append or a resume started from.

        After a Ctrl-C, this tells whether the interrupted element or batch was accepted.
        """
        return self._writer.num_elements

    def write(self, element: Any) -> None:
        """Add an element. If it doesn't fit, this raises, and the writer goes on without it."""
        self._writer.write(element)

    def write_batch(self, batch: Any) -> None:
        """Add all the elements of a batch such as `Snapshot.batches` yields, or none if one doesn't fit."""
        self._writer.write_batch(batch)

    def checkpoint(self) -> None:
        """Make the elements so far durable, so that mode="resume" goes on from here. This ends the current shard.

        A SIGTERM handler or the progress function can call this, even in the middle of another call.
        """
        self._writer.checkpoint()

    def close(self) -> Snapshot:
        """Publish the snapshot and return it."""
        return self._writer.close()

    def abort(self) -> None:
        """Publish nothing. The files are removed, unless this is a resume or there was a checkpoint."""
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
