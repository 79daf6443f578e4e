"""The columnar format, as the rest of the package sees it."""

from collections.abc import Iterator, Sequence
from typing import Any

from snapshot_io._base.limits import MAX_ELEMENT_BYTES
from snapshot_io._catalog.metadata import COLUMNAR_FEATURES, COLUMNAR_VERSION, COLUMNAR_VERSIONS
from snapshot_io._catalog.runs import RunListing, RunMarker
from snapshot_io._columns import dtypes
from snapshot_io._formats.columnar import shards
from snapshot_io._formats.columnar.table import ColumnarTable
from snapshot_io._formats.format import GrowingFormat, Layout, Levels, Sink, SinkOptions
from snapshot_io._formats.table import Salvageable, StoredTable, Table
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage


class ColumnarFormat(GrowingFormat):
    """Our own format, which stores blocks of columns in checksummed pages."""

    name = title = "columnar"
    version = COLUMNAR_VERSION
    compressions = {"zstd": Levels(1, range(-7, 23)), "none": Levels()}  # noqa: RUF012
    max_element_bytes = MAX_ELEMENT_BYTES
    deals_to_shards = False
    shards_hold_schema = True
    joins_strings = True
    features = COLUMNAR_FEATURES

    def recognises(self, record: SnapshotMetadataRecord | None) -> bool:
        return record is not None and record.version in COLUMNAR_VERSIONS

    def open(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None) -> StoredTable:
        if record is None or not record.manifest.fragments:
            return ColumnarTable(storage, metadata, record)
        from snapshot_io._formats.columnar.revised_table import RevisedTable  # Most snapshots don't need it.

        return RevisedTable(storage, metadata, record)

    def open_runs(self, storage: Storage, runs: dict[str, RunListing], marker: RunMarker | None) -> Salvageable | None:
        if marker is not None and marker.format != self.name:
            return None
        from snapshot_io._formats.columnar.salvage import UnlistedShards  # Only a recovery pays for the import.

        names = [] if marker is None else list(marker.taken_over(storage).values())
        names += [name for run in runs.values() for name in run.sizes]
        descriptions = {name: shards.describe(storage, name) for name in names}
        if not any(description.schemas for description in descriptions.values()):
            return None
        return UnlistedShards(storage, descriptions)

    def layout_of(self, source: Table | Salvageable) -> Layout:
        if isinstance(source, Table):
            return super().layout_of(source)
        from snapshot_io._formats.columnar.salvage import UnlistedShards

        return source.layout if isinstance(source, UnlistedShards) else Layout()

    def sink(self, storage: Storage, run_id: str, options: SinkOptions, folder: int, first_file: int) -> Sink[Any]:
        from snapshot_io._formats.columnar.sink import ColumnarSink  # Only a write pays for the import.

        return ColumnarSink(storage, run_id, options, folder, first_file)

    def dtype_codes(self, schema: Schema) -> list[int]:
        return [dtypes.code_of(column.dtype) for column in schema.columns]

    def finished_shards(self, storage: Storage, names: Sequence[str]) -> tuple[list[Shard], Schema | None]:
        return shards.finished_shards(storage, names)

    def checked_bytes(self, storage: Storage, shard: Shard) -> Iterator[Any]:
        return shards.checked_bytes(storage, shard)
