"""A Ray Dataset as a snapshot: Ray's tasks write the parts, and the driver commits them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor
from ray.data.datasource import Datasink

from snapshot_io._arrow.decoding import rows_of_column
from snapshot_io._arrow.origins import Origin, TableRows
from snapshot_io._base.errors import SpecError, TypeMismatch
from snapshot_io._columns import nests
from snapshot_io._columns.libraries import refuse_repeated_names
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.options import TransactionOptions, check_options, taking_options
from snapshot_io._write.transaction import Part, Transaction, begin_with

if TYPE_CHECKING:
    from typing_extensions import Unpack


@taking_options(TransactionOptions)
def write_snapshot(
    dataset: ray.data.Dataset,
    path: PathLike,
    *,
    concurrency: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: "Unpack[TransactionOptions]",
) -> Snapshot:
    """Write the rows of a Ray Dataset in order, as dicts, and return the snapshot. Ray's tasks write it in parts.

    Args:
        dataset: The rows to write.
        path: The folder to make, or an fsspec URL. Every node must be able to reach it.
        concurrency: The most tasks that write at once.
        ray_remote_args: Ray's own arguments for those tasks.
        compression: "zstd", the default, or "none".
        mode: "create" refuses an existing snapshot, "overwrite" replaces it, and "append" adds to it.
        threads: How many threads compress in each task. The default is 1.

    Raises:
        SnapshotExistsError: There is already a snapshot at the path.
        SpecError: A column holds what a snapshot can't.

    Example:
        >>> len(write_snapshot(ray.data.range(10), "a.snap"))
        10
    """
    checked = check_options(**options)
    execution = dataset.context.execution_options
    preserved, execution.preserve_order = execution.preserve_order, True
    try:
        with begin_with(path, checked) as transaction:
            sink = _SnapshotDatasink(transaction)
            dataset.write_datasink(sink, concurrency=concurrency, ray_remote_args=ray_remote_args)
            return transaction.commit(sink.parts)
    finally:
        execution.preserve_order = preserved


@dataclass
class _TaskResult:
    """The part that one of Ray's tasks wrote, with the number of that task."""

    task: int
    part: Part


class _SnapshotDatasink(Datasink[_TaskResult]):
    """A Ray datasink whose tasks each write one part of a transaction."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.parts: list[Part] = []

    def get_name(self) -> str:
        return "Snapshot"

    def write(self, blocks: Iterable[Any], ctx: Any) -> _TaskResult:
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        batches = (_to_batch(table) for table in tables if table.num_rows)
        return _TaskResult(ctx.task_idx, self._transaction.write_part(batches, batched=True))

    def on_write_complete(self, write_result: Any) -> None:
        # Ray reports one attempt of each task, so the files of a worker that died are never listed.
        self.parts = [written.part for written in sorted(write_result.write_returns, key=lambda w: w.task)]


def _to_batch(table: pa.Table) -> TableRows:
    """No origins are kept, since the Arrow types of Ray's own extensions may hold pickles."""
    try:
        refuse_repeated_names(table.column_names)
        members = {field.name: rows_of_column(field, table[field.name], in_table=False) for field in table.schema}
    except TypeMismatch as error:
        raise SpecError(f"The column {nests.path_name(error.path)!r}: {error}.") from None
    return TableRows(members, table.num_rows, dict.fromkeys(members, Origin()))
