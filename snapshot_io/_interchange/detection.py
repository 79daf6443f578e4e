"""Telling the format of one file by its content and its name."""

import struct

from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._errors import CorruptSnapshotError, refuse_lfs_pointer
from snapshot_io._formats.tensorflow.records import mask
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.streams import compression_of
from snapshot_io._interchange.text import encoding_of
from snapshot_io._store.foreign import kind_by_name


def kind_of(file: SourceFile, trusts_name: bool = False) -> str | None:
    """A `source_format`, or "csv", "media" or "zip". A signature counts for more than the name."""
    named = kind_by_name(file.base_name)
    if named is not None and trusts_name:
        return named
    start = file.start()
    refuse_lfs_pointer(file.name, start)
    kind = _kind_by_signature(start)
    if kind is None and (compression := compression_of(start)) is not None:
        try:
            start = file.start(compression)
        except CorruptSnapshotError:
            # Few bytes mark zlib, so that may be chance.
            if named is None and compression != "zlib":
                raise
        kind = _kind_by_signature(start)
        if kind in ("parquet", "arrow"):
            raise file.unsupported("", f"it is a {kind} file inside {compression}", "Decompress it first.")
    return kind or named or ("jsonl" if _starts_like_json(start) else None)


def _kind_by_signature(start: bytes) -> str | None:
    if len(start) >= 12 and struct.unpack_from("<I", start, 8)[0] == mask(checksum_of(start[:8])):
        return "tfrecord"
    if start[257:265] in (b"ustar\x0000", b"ustar  \0"):
        return "webdataset"
    if start.startswith((b"PAR1", b"PARE")):
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    return "zip" if start.startswith(b"PK\x03\x04") else None


def _starts_like_json(start: bytes) -> bool:
    encoding, mark_bytes = encoding_of(start)
    return start[mark_bytes:].decode(encoding, "replace").lstrip().startswith(("{", "["))
