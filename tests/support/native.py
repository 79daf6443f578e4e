"""Our own output laid out as TensorFlow leaves it, for sizes and values that the corpus lacks."""

import snapshot_io as sio
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord

RUN = "1234567890123456789"


def write_native(path, elements, **options):
    snap = sio.write(path, elements, format="tensorflow", **options)
    if (path / snap.info.run_id).exists():
        (path / snap.info.run_id).rename(path / RUN)
    edit_metadata(path, run_id=RUN, manifest=None, crc32c=None)
    return path


def read_record(path):
    return SnapshotMetadataRecord.FromString((path / "snapshot.metadata").read_bytes())


def edit_metadata(path, **changes):
    record = read_record(path)
    for name, value in changes.items():
        record.ClearField(name) if value is None else setattr(record, name, value)
    (path / "snapshot.metadata").write_bytes(record.SerializeToString())
