"""A snapshot as a Ray Dataset."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.datasource import Datasource, ReadTask

from snapshot_io._errors import UnsupportedError
from snapshot_io._limits import MIB
from snapshot_io._storage.locate import PathLike
from snapshot_io._types import dtypes, nests
from snapshot_io._types.columns import object_array
from snapshot_io._types.containers import VarLen
from snapshot_io._types.kinds.ragged import RaggedSpec
from snapshot_io._types.specs import TensorSpec
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.snapshot import open as open_snapshot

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


def _column_name(path: nests.Path) -> str:
    return nests.path_name(path) or "value"


class _SnapshotDatasource(Datasource):
    def __init__(self, snap: Snapshot, columns: Sequence[str] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snap = snap
        self._paths = {_column_name(path): path for path in _paths_as_written(snap.spec)}
        if len(self._paths) < len(nests.leaves(snap.spec)):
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
        view = Snapshot(whole.projected(whole.projection.flattened({name: self._paths[name] for name in names})))
        for path, spec in nests.leaves(view.spec):
            if not isinstance(spec, TensorSpec | RaggedSpec) or spec.dtype.kind == "c":
                raise UnsupportedError(
                    f"Ray has no type for {nests.field_name(path)}, a {spec}. Leave it out with columns=."
                )
        element_bytes = whole.order.element_bytes
        even = np.linspace(0, len(view), max(1, min(parallelism, len(view))) + 1).astype(np.int64)
        # Tasks end with blocks where those are known and enough, so that none is decoded twice.
        segments = whole.order.segments() if whole.order.follows_blocks else even
        cuts = np.unique(segments[segments.searchsorted(even)] if len(segments) > len(even) else even).tolist()
        size = max(1, int(_BLOCK_BYTES / (element_bytes + 1)))
        return [
            ReadTask(
                partial(_read, view[start:stop], size),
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


def _paths_as_written(node: Any, path: nests.Path = ()) -> Iterator[nests.Path]:
    items = nests.children(node)
    if items is None and node is not None:
        yield path
    for key, child in (items or {}).items():
        yield from _paths_as_written(child, (*path, key))


def _read(view: Snapshot, size: int) -> Iterator[Any]:
    specs = view.spec
    for batch in view.batches(size):
        yield BlockAccessor.batch_to_block({name: _to_column(field, specs[name]) for name, field in batch.items()})


def _to_column(field: Any, spec: Any) -> Any:
    is_string = dtypes.is_string(spec.dtype)
    if isinstance(field, np.ndarray) and not is_string:
        return dtypes.in_numpy_dtype(field)
    if isinstance(field, VarLen) and not is_string:
        values = dtypes.in_numpy_dtype(field.values)
        if spec.shape == (None,):
            return pa.LargeListArray.from_arrays(field.offsets, values)
        return object_array(list(VarLen(values, field.shapes, field.offsets)))
    if spec.shape is None:
        raise UnsupportedError(f"Ray has no type for {spec}, whose rank varies. Leave it out with columns=.")
    strings = pa.large_string() if spec.dtype.kind == "U" else pa.large_binary()
    kind = strings if is_string else pa.from_numpy_dtype(dtypes.in_numpy_dtype(np.empty(0, spec.dtype)).dtype)
    for _ in spec.shape:
        kind = pa.large_list(kind)
    return pa.array(field.tolist() if isinstance(field, np.ndarray) else field.to_list(), kind)
