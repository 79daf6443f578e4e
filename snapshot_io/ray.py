"""The reader and the writer for Ray Data. Needs the `ray` extra.

Each of Ray's tasks reads one slice of a snapshot, or writes one part of a transaction that the driver then commits.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.datasource import Datasink, Datasource, ReadTask

from snapshot_io._arrow import annotations
from snapshot_io._arrow.decoding import rows_of_column
from snapshot_io._arrow.encoding import encode
from snapshot_io._arrow.origins import Origin, TableRows
from snapshot_io._arrow.types import TIME_UNITS, FieldPlace, TypeChooser, values_at
from snapshot_io._base.errors import SpecError, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MIB
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Chunk, object_array
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.libraries import refuse_repeated_names
from snapshot_io._read.batching import in_batches, without_large_gaps
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import TensorType
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.snapshot import open as open_snapshot
from snapshot_io._write.options import TransactionOptions, check_options, taking_options
from snapshot_io._write.transaction import Part, Transaction, begin_with

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["read_snapshot", "write_snapshot"]

_BLOCK_BYTES = 16 * MIB


def read_snapshot(
    path: "PathLike | Snapshot",
    *,
    columns: Sequence[str] | None = None,
    storage_options: dict[str, Any] | None = None,
    **read_options: Any,
) -> ray.data.Dataset:
    """Read a snapshot as a Ray Dataset, with a column for each field.

    A nested field's column is named by its path, such as "meta/id", and that of a bare value is "value".

    Args:
        path: A Snapshot, or the path or URL of one. Every node must be able to reach it.
        columns: The only columns to read. A later `select_columns` has the same effect.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.
        read_options: Ray's own arguments for `ray.data.read_datasource`, such as `concurrency`.

    Raises:
        UnsupportedError: Ray has no type for one of the columns.
        ValueError: `columns` names a field that isn't there.

    Example:
        >>> _ = sio.write("a.snap", ({"id": i, "text": str(i)} for i in range(10)))
        >>> read_snapshot("a.snap", columns=["id"]).count()
        10
    """
    snap = path if isinstance(path, Snapshot) else open_snapshot(path, storage_options=storage_options)
    dataset: ray.data.Dataset = ray.data.read_datasource(_SnapshotDatasource(snap, columns), **read_options)
    return dataset


class _SnapshotDatasource(Datasource):
    """A Ray datasource whose tasks each read one slice of a snapshot."""

    def __init__(self, snap: Snapshot, columns: Sequence[str] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snap = snap
        fields = dict(view_of(snap).projection.schema.root.leaves_as_written())
        self._paths = {nests.path_name(path) or annotations.VALUE: path for path in fields}
        self._fields = {name: fields[path] for name, path in self._paths.items()}
        if len(self._paths) < len(fields):
            raise UnsupportedError("Two fields would get the same column name. Pass a select() with only one of them.")
        if isinstance(columns, str) or any(name not in self._paths for name in columns or ()):
            raise ValueError(f"columns must be a list of some of {list(self._paths)}, not {columns!r}")
        self._projection_map = None if columns is None else {name: name for name in columns}

    def supports_projection_pushdown(self) -> bool:
        return True

    def get_name(self) -> str:
        return "Snapshot"

    def estimate_inmemory_data_size(self) -> int:
        return int(len(self._snap) * view_of(self._snap).order.element_bytes)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        # With no column asked for, one is still needed to carry the number of rows.
        names = list(self._paths if self._projection_map is None else self._projection_map or list(self._paths)[:1])
        whole = view_of(self._snap)
        fields = {name: self._fields[name] for name in names}
        # A field that is always None, or an empty dict, has nothing to read.
        stored = {name: self._paths[name] for name in names if nests.leaves(fields[name].spec)}
        view = Snapshot(whole.projected(whole.projection.flattened(stored)))
        view_of(view).projection.refuse_opaque_fields()
        element_bytes = whole.order.element_bytes
        even = np.linspace(0, len(view), max(1, min(parallelism, len(view))) + 1).astype(np.int64)
        # Tasks end with blocks where those are known and enough, so that none is decoded twice.
        segments = whole.order.segments() if whole.order.follows_blocks else even
        cuts = np.unique(segments[segments.searchsorted(even)] if len(segments) > len(even) else even).tolist()
        size = max(1, int(_BLOCK_BYTES / (element_bytes + 1)))
        return [
            ReadTask(
                partial(_read, view[start:stop], fields, size),
                BlockMetadata(
                    num_rows=stop - start,
                    size_bytes=int((stop - start) * element_bytes),
                    exec_stats=None,
                    input_files=None,
                ),
                per_task_row_limit=per_task_row_limit,
            )
            for start, stop in pairwise(cuts)
        ]


def _read(snap: Snapshot, fields: dict[str, FieldType], size: int) -> Iterator[pa.Table]:
    view = view_of(snap)
    schema = view.projection.schema
    with closing(view.chunks(size)) as chunks:
        for whole in in_batches(chunks, repeat(size), schema.columns, False):
            for chunk in without_large_gaps(schema.root, whole):
                yield _to_block(schema.root, chunk, fields)


def _to_block(root: FieldType, chunk: Chunk, fields: dict[str, FieldType]) -> pa.Table:
    """`root` is the record of those `fields` that the chunk has columns for."""
    stored = {name: columns for name, (_, columns) in root.by_key(chunk.columns).items()}
    targets, arrays = [], []
    for name, field in fields.items():
        try:
            target, array = _to_column(name, field, Chunk(chunk.size, list(stored.get(name, ()))))
        except TypeMismatch as error:
            what = f"Ray has no type for field {name!r}, {error}."
            raise UnsupportedError(f"{what} Leave it out with columns=.") from None
        targets.append(target)
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(targets))


def _to_column(name: str, field: FieldType, chunk: Chunk) -> tuple[pa.Field, Any]:
    if _is_rays_tensor(field):
        tensors = _to_rays_tensors(field.batch(chunk.columns))
        return pa.field(name, tensors.type), tensors
    # Only this block's values are looked at, so that no field is read twice.
    chooser = TypeChooser(lambda place: iter([values_at(field, chunk, place)]), for_parquet=False, for_ray=True)
    target = chooser.field(name, field, None, FieldPlace())
    array = encode(field, chunk.columns, chunk.size, target).cast(_all_nullable(target).type)
    return annotations.with_type_noted(pa.field(name, array.type), field), array


def _all_nullable(field: pa.Field) -> pa.Field:
    """The field without "not null" at any depth, as in the blocks that Ray may join it with."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_all_nullable, kind))
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_all_nullable(kind.value_field), kind.list_size)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_all_nullable(kind.value_field))
    return pa.field(field.name, kind)


def _is_rays_tensor(field: FieldType) -> bool:
    """Ray has types of its own for arrays of numbers, which `map_batches` hands over as they were."""
    if not isinstance(field, TensorType) or field.spec.shape in ((), (None,)):
        return False
    dtype = dtypes.in_memory(field.spec.dtype)
    if dtype.kind in "mM" and (field.seen.is_zoned or np.datetime_data(dtype)[0] not in TIME_UNITS):
        return False
    # Ray gives arrays of different ranks the highest of them.
    return dtype.kind not in "Oc" and (field.spec.shape is not None or field.is_declared)


def _to_rays_tensors(batch: Any) -> Any:
    if isinstance(batch, VarLen):
        arrays = object_array(list(VarLen(dtypes.in_numpy_dtype(batch.values), batch.shapes, batch.offsets)))
    else:
        arrays = dtypes.in_numpy_dtype(batch)
    return BlockAccessor.for_block(BlockAccessor.batch_to_block({"arrays": arrays})).to_arrow()["arrays"]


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
