"""The TensorFlow format, as the rest of the package sees it.

Its modules are imported late, so that those who use only the columnar format don't load its codecs.
"""

from typing import Any

from snapshot_io._base.limits import MAX_PROTOBUF_BYTES
from snapshot_io._catalog.metadata import SPEC_NAME, TENSORFLOW_VERSION
from snapshot_io._catalog.runs import RunListing, RunMarker, shard_name
from snapshot_io._formats.format import Format, Levels, Sink, SinkOptions
from snapshot_io._formats.table import Salvageable, StoredTable
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage

_DEFLATE_LEVELS = Levels(1, range(1, 10))


class TensorFlowFormat(Format):
    """The format of `tf.data`, whether TensorFlow wrote the snapshot or we did."""

    name = "tensorflow"
    title = "TensorFlow"
    version = TENSORFLOW_VERSION
    compressions = {"none": Levels(), "gzip": _DEFLATE_LEVELS, "zlib": _DEFLATE_LEVELS, "snappy": Levels()}  # noqa: RUF012
    max_element_bytes = MAX_PROTOBUF_BYTES
    deals_to_shards = True
    shards_hold_schema = False
    side_file_names = (SPEC_NAME,)

    def recognises(self, record: SnapshotMetadataRecord | None) -> bool:
        return record is None or record.version <= TENSORFLOW_VERSION

    def open(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None) -> StoredTable:
        if _is_ours(record):
            from snapshot_io._formats.tensorflow.indexed_table import IndexedTable

            return IndexedTable(storage, metadata, record)
        from snapshot_io._formats.tensorflow.layouts import read_layout
        from snapshot_io._formats.tensorflow.scanned_table import ScannedTable

        layout = read_layout(storage, metadata, record)
        if not layout.files and not storage.list():
            raise OSError(
                f"{storage.root} was written by TensorFlow, so its files can only be found by listing its folders, "
                "and the server doesn't list them. Turn on its directory listings, or download the snapshot's folder."
            )
        return ScannedTable(storage, layout)

    def open_despite_faults(
        self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None
    ) -> Salvageable | None:
        from snapshot_io._formats.tensorflow.layouts import read_layout
        from snapshot_io._formats.tensorflow.scanned_table import ScannedTable

        if _is_ours(record):
            return None
        return ScannedTable(storage, read_layout(storage, metadata, record), despite_faults=True)

    def open_runs(self, storage: Storage, runs: dict[str, RunListing], marker: RunMarker | None) -> Salvageable | None:
        from snapshot_io._formats.tensorflow.layouts import read_layout
        from snapshot_io._formats.tensorflow.scanned_table import ScannedTable
        from snapshot_io._formats.tensorflow.sink import read_marker

        run_id, run = list(runs.items())[-1]
        is_legacy = None in run.folders
        layout = read_layout(storage, b"", SnapshotMetadataRecord(run_id=run_id, version=0 if is_legacy else 2))
        if marker and marker.schema:
            layout.schema, file = read_marker(marker)
            # Any other file of a shard was being written anew, or had just been.
            current = {shard_name(run_id, shard, file) for shard in layout.shards}
            layout.shards = {n: [f for f in files if f.name in current] for n, files in layout.shards.items()}
        table = ScannedTable(storage, layout, despite_faults=True)
        table.metadata_json = marker.metadata if marker else "{}"
        return table if table.outline.fields else None

    def check_schema(self, schema: Schema) -> None:
        from snapshot_io._formats.tensorflow.types import refuse_what_tensorflow_lacks

        refuse_what_tensorflow_lacks(schema)

    def stored_schema(self, schema: Schema) -> Schema:
        from snapshot_io._formats.tensorflow import types

        return types.stored_schema(schema)

    def sink(self, storage: Storage, run_id: str, options: SinkOptions, folder: int, first_file: int) -> Sink[Any]:
        from snapshot_io._formats.tensorflow.sink import TensorFlowSink

        return TensorFlowSink(storage, run_id, options)

    def dtype_codes(self, schema: Schema) -> list[int]:
        from snapshot_io._formats.tensorflow.dataset_spec import component_code, loadable

        return [component_code(field) for field in loadable(schema).fields]

    def side_files(self, schema: Schema) -> dict[str, bytes]:
        from snapshot_io._formats.tensorflow.dataset_spec import encode_spec, loadable

        return {SPEC_NAME: encode_spec(loadable(schema).spec)}


def _is_ours(record: SnapshotMetadataRecord | None) -> bool:
    return record is not None and record.HasField("manifest")
