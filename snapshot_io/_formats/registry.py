"""The formats, and opening what is at a path with the right one."""

from snapshot_io._errors import SnapshotError
from snapshot_io._formats.columnar.format import ColumnarFormat
from snapshot_io._formats.format import Format
from snapshot_io._formats.table import StoredTable
from snapshot_io._formats.tensorflow.format import TensorFlowFormat
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import Storage
from snapshot_io._store.discovery import find_metadata, never_finalized
from snapshot_io._store.metadata import METADATA_NAME, decode_metadata, record_in, schema_of

# The first is the default. They are asked in this order whether they recognise a snapshot.
FORMATS: dict[str, Format] = {format.name: format for format in (ColumnarFormat(), TensorFlowFormat())}


def format_of(record: SnapshotMetadataRecord | None) -> Format:
    return next(format for format in FORMATS.values() if format.recognises(record))


def open_table(storage: Storage) -> StoredTable:
    return table_from(*find_metadata(storage))


def table_from(storage: Storage, metadata: bytes) -> StoredTable:
    record = record_in(storage, metadata)
    if record is not None and not record.finalized:
        raise never_finalized(storage)
    return format_of(record).open(storage, metadata, record)


def side_files_of(metadata: bytes) -> dict[str, bytes]:
    """The files that belong beside a snapshot's metadata, if we wrote it and they can be made from it."""
    try:
        record = decode_metadata(metadata, METADATA_NAME)
        format = format_of(record)
        if format.side_file_names and record.HasField("manifest"):
            return format.side_files(schema_of(record, METADATA_NAME))
    except SnapshotError:
        pass
    return {}
