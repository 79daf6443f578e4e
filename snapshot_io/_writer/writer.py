"""The public ways to write a snapshot from one process."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from types import TracebackType
from typing import Any

from snapshot_io._errors import SnapshotError
from snapshot_io._reader.snapshot import Snapshot
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._values.iterables import check_iterable
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import UnsupportedOptionError, check_options
from snapshot_io._writer.progress import Progress
from snapshot_io._writer.run import Run
from snapshot_io._writer.shard_writer import ShardWriter


def write(path: PathLike, elements: Iterable[Any], **options: Any) -> Snapshot:
    """Write all of `elements` as a snapshot, and return it. The options are the Writer's.

    With mode="resume", pass all the elements again: those that are already stored are skipped.
    """
    check_iterable(elements)
    with Writer(path, **options) as writer:
        writer._write_all(elements)
    return writer.close()


def _give_up(process: int, shards: ShardWriter, progress: Progress, run: Run) -> None:
    # A forked child has a copy of the writer, and must leave the parent's files alone.
    if process == os.getpid():
        try:
            shards.close()
            progress.close()
        finally:
            run.abandon()


class Writer:
    """Writes one snapshot, from one thread. Nothing is published before `close`, which a `with` block calls.

    Options: format, compression, level, spec, mode, shard_bytes, block_bytes, num_shards, metadata, threads, progress
    and storage_options. docs/writing.md explains them.
    """

    def __init__(self, path: PathLike, **options: Any) -> None:
        checked = check_options(**options)
        self._start(Run(storage_at(path, checked.storage_options), checked))

    @classmethod
    def _for_run(cls, run: Run, admitted: Schema | None = None) -> "Writer":
        """`admitted` says what the elements will fit, for a run that has no schema yet."""
        writer = cls.__new__(cls)
        writer._start(run, admitted)
        return writer

    def _start(self, run: Run, admitted: Schema | None = None) -> None:
        self._run = run
        self._snapshot: Snapshot | None = None
        self._failure: str | None = None
        needs_marker = run.options.format == "tensorflow"

        def on_block(written: int, schema: Schema) -> None:
            nonlocal needs_marker
            if needs_marker:
                needs_marker = False
                run.mark_pending(schema.admitted())
            progress.report(written)

        try:
            first = run.num_elements
            self._shards = ShardWriter(
                run.storage,
                run.id,
                run.options,
                run.schema,
                admitted=admitted,
                first_index=first,
                first_file=run.first_file,
                on_block=on_block,
            )
            self._progress = progress = Progress(run.options.progress, os.path.basename(run.storage.root), first)
        except BaseException:
            run.abandon()
            raise
        self._buffer = self._shards.buffer
        self._give_up = weakref.finalize(self, _give_up, os.getpid(), self._shards, progress, run)
        self._is_open = True

    @property
    def num_elements(self) -> int:
        """The elements in the snapshot so far, with those that an append or a resume started from."""
        return self._buffer.num_elements

    def write(self, element: Any) -> None:
        """Add an element. If it doesn't fit, this raises, and the writer goes on without it."""
        if not self._is_open:
            self._refuse()
        self._buffer.add(element)
        if self._buffer.blocks:
            with self._aborting_on_error():
                self._shards.submit_blocks()

    def write_batch(self, batch: Any) -> None:
        """Add all the elements of a batch such as `Snapshot.batches` yields, or none if one doesn't fit."""
        if not self._is_open:
            self._refuse()
        self._buffer.add_batch(batch)
        with self._aborting_on_error():
            self._shards.submit_blocks()

    def _write_all(self, elements: Iterable[Any]) -> None:
        stored = self.num_elements if self._run.options.mode == "resume" else 0
        if self._run.options.progress is True and isinstance(elements, Sized):
            try:
                self._progress.expect(len(elements) + self.num_elements - stored)
            except TypeError:  # A tf.data.Dataset of unknown length.
                self._progress.expect(None)
        remaining = iter(elements)
        if (skipped := sum(1 for _ in islice(remaining, stored))) < stored:
            raise ValueError(
                f"{self._run.storage.root} already holds {stored} elements, but only {skipped} were passed. "
                "To resume with write(), pass them all again; to pass only the rest, use a Writer."
            )
        self._shards.write_all(remaining)

    def checkpoint(self) -> None:
        """Make the elements so far durable, so that mode="resume" goes on from here. This ends the current shard."""
        if self._run.options.format != "columnar":
            raise UnsupportedOptionError(
                "The TensorFlow format can't resume from a checkpoint. Write the columnar format, and `convert` it."
            )
        with self._aborting_on_error():
            self._shards.finish_shards()
            self._run.resumable = True

    def close(self) -> Snapshot:
        """Publish the snapshot and return it."""
        if self._snapshot is None:
            with self._aborting_on_error():
                shards = self._shards.finish_shards(at_least_one=not self._run.shards)
                self._snapshot = self._run.commit(shards, self._shards.schema)
            self.abort()  # With the run committed, this only ends the threads and the progress bar.
        return self._snapshot

    def abort(self) -> None:
        """Publish nothing. The files are removed, unless this is a resume or there was a checkpoint."""
        self._is_open = False
        self._give_up()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is not None:
            self.abort()
        elif self._is_open or self._failure is not None:
            self.close()

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        if not self._is_open:
            self._refuse()
        try:
            yield
        except BaseException as error:
            self._failure = repr(error)
            self.abort()
            raise

    def _refuse(self) -> None:
        root = self._run.storage.root
        if self._failure is not None:
            raise SnapshotError(f"The write to {root} failed earlier, with {self._failure}. Start a new Writer.")
        raise ValueError(f"The Writer of {root} is closed. Start a new one.")
