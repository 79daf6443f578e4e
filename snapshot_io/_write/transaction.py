"""Transactions, which write one snapshot from many processes or machines: begin, write parts, commit."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from snapshot_io._catalog.labels import joined_metadata
from snapshot_io._ingest.inputs import check_iterable
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.options import Options, TransactionOptions, check_options, classes_of, taking_options
from snapshot_io._write.parts import PartWriter, Written
from snapshot_io._write.run import Run, target_at
from snapshot_io._write.tables import as_table, is_table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Receipt(NamedTuple):
    """The facts about a part that its commit needs."""

    run_id: str
    written: Written
    metadata: dict[str, Any]  # The class names, if the part is a copy of a snapshot.


@dataclass(frozen=True)
class Part:
    """The result of `Transaction.write_part`, for `Transaction.commit`. It is small, and can be pickled.

    Attributes:
        num_elements: How many elements the part holds.
    """

    num_elements: int
    _receipt: _Receipt = field(repr=False)


def _receipt_for(part: object, run_id: str) -> _Receipt | None:
    receipt = part._receipt if isinstance(part, Part) else None  # noqa: SLF001 - Part is this module's own.
    return receipt if receipt and receipt.run_id == run_id else None


@taking_options(TransactionOptions)
def begin(
    path: PathLike,
    **options: "Unpack[TransactionOptions]",
) -> "Transaction":
    """Claim a path for one columnar snapshot that several processes or machines write, each a part of it.

    Args:
        path: The folder to make, or an fsspec URL. Every worker must be able to reach it.
        compression: "zstd", the default, or "none".
        mode: "create" refuses an existing snapshot, "overwrite" replaces it, and "append" adds to it. An append
            keeps the snapshot's compression, level and sizes, unless others are given.
        threads: How many threads compress in each worker. The default is 1.

    Raises:
        SnapshotExistsError: There is already a snapshot at the path, or another writer is at work there.

    Example:
        >>> with sio.begin("a.snap") as transaction:
        ...     parts = [transaction.write_part(range(start, start + 10)) for start in (0, 10)]
        ...     snap = transaction.commit(parts)
        >>> len(snap)
        20
    """
    return begin_with(path, check_options(**options))


def begin_with(path: PathLike, options: Options) -> "Transaction":
    if options.mode == "resume":
        raise ValueError('A transaction has no mode="resume". Write again those parts that have failed.')
    return Transaction(Run(target_at(path, options.storage_options), options))


class Transaction:
    """A snapshot that is being written in parts, from `begin`, which has an example.

    Pickle it to the workers, which call `write_part`. Then call `commit` in the process that began it. Leaving its
    `with` block without a commit aborts it.
    """

    def __init__(self, run: Run) -> None:
        self._run: Run | None = run
        self._process = os.getpid()
        self._writer, self._schema = PartWriter.of(run), run.schema

    def __getstate__(self) -> dict[str, Any]:
        # Unlike a snapshot's pickle, this one carries the credentials, since it exists to be sent.
        return self.__dict__ | {"_run": None, "_secrets": self._writer.storage.secrets()}

    def write_part(self, elements: Iterable[Any], *, batched: bool = False) -> Part:
        """Write one part. Every call has files of its own, so a worker that has failed can simply try again.

        Args:
            elements: Any iterable of elements, or a table as `write` takes it.
            batched: Whether it yields batches, as `Writer.write_batch` takes them, in place of elements.

        Raises:
            SpecError: An element doesn't fit the spec.

        Example:
            >>> with sio.begin("a.snap") as transaction:
            ...     transaction.write_part([np.arange(5), np.arange(3)], batched=True)
            Part(num_elements=8)
        """
        check_iterable(elements)
        elements = elements if batched else as_table(elements)
        classes = classes_of(elements)
        with closing(self._writer.open(self._schema)) as writer:
            if is_table(elements):
                writer.write_batch(elements)
            elif batched:
                for batch in elements:
                    writer.write_batch(batch)
            else:
                writer.write_more(elements)
            return Part(writer.buffer.num_elements, _Receipt(self._writer.run_id, Written.by(writer), classes))

    def commit(self, parts: Iterable[Part]) -> Snapshot:
        """Publish the snapshot and return it. The files of any part that is left out are removed.

        Args:
            parts: What the calls of `write_part` have returned, in the order that their elements are to have.

        Raises:
            SpecError: No one spec holds the elements of all the parts, or they are snapshots whose class names clash.
            IncompleteSnapshotError: A worker's files are not at the path, or `prune` has removed them.
            ValueError: A part is another transaction's or comes twice, or this process didn't begin the transaction.

        Example:
            >>> with sio.begin("a.snap") as transaction:
            ...     first, second = transaction.write_part(["a"]), transaction.write_part(["b"])
            ...     list(transaction.commit([second, first]))
            ['b', 'a']
        """
        run = self._run
        if run is None or self._process != os.getpid():
            raise ValueError("Only the process that began a transaction can commit it, and only once.")
        schema, written, metadata = run.schema, [], {}
        for number, part in enumerate(parts):
            if (receipt := _receipt_for(part, run.id)) is None:
                raise ValueError(f"Part {number} is not what write_part of this transaction returned: {part!r}")
            schema = self._writer.joined_schema(schema, receipt.written.schema, f"Part {number}")
            written.append(receipt.written)
            metadata[f"part {number}"] = receipt.metadata
        entries = [entry for own in written for entry in own.entries]
        if len(set(entries)) < len(entries):
            raise ValueError("A part was passed twice, which would repeat its elements.")
        run.keep_metadata(joined_metadata(metadata))
        whole = self._writer.checked(run, written, schema)
        try:
            return self._writer.commit(run, whole)
        finally:
            self.abort()

    def abort(self) -> None:
        """Publish nothing, and remove the parts. Stop the workers first.

        Example:
            >>> sio.begin("a.snap").abort()
        """
        run, self._run = self._run, None
        if run is not None:
            run.abandon()

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.abort()
