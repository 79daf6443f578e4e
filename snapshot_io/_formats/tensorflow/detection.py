"""Detection of what TensorFlow's metadata leaves out, from the first element: the compression and the components."""

from collections.abc import Sequence
from typing import NamedTuple

from snapshot_io._base.errors import Malformed, SnapshotError, UnsupportedError, corrupt, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_FIELDS
from snapshot_io._catalog.metadata import METADATA_NAME, SPEC_NAME
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._formats.tensorflow.cursors import FileCursor
from snapshot_io._formats.tensorflow.dataset_spec import LeafSpec, opaque
from snapshot_io._formats.tensorflow.decoding import RecordEncoding
from snapshot_io._formats.tensorflow.layouts import FileLayout
from snapshot_io._formats.tensorflow.records import HEADER_BYTES, check_records, header_is_intact
from snapshot_io._formats.tensorflow.streams import COMPRESSIONS, DataFile, open_stream
from snapshot_io._formats.tensorflow.tensors import infer_variant_spec
from snapshot_io._proto.tensor_pb2 import TensorProto
from snapshot_io._schema.kinds.empty import OpaqueSpec
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage


class DetectedFormat(NamedTuple):
    """The compression, encoding and outline that a snapshot's files turn out to have."""

    compression: str  # As the user knows it.
    encoding: RecordEncoding
    outline: Schema
    has_stored_spec: bool  # Otherwise the outline comes from the first element, and has no shapes.
    faults: tuple[SnapshotError, ...] = ()  # Those found on the way, which are not among the layout's.

    @property
    def stream_compression(self) -> str:
        return "none" if self.encoding.tensors_in_snappy else self.compression


def detect(storage: Storage, layout: FileLayout) -> DetectedFormat:
    encoding = RecordEncoding(layout.record.version, tuple(layout.record.dtype))
    if len(encoding.codes) > MAX_FIELDS:
        raise UnsupportedError(f"{storage.root} has {len(encoding.codes)} components, over the limit of {MAX_FIELDS}.")
    schema = layout.schema
    faults: list[SnapshotError] = []
    if schema is not None and not _spec_fits(schema, encoding.codes):
        faults.append(corrupt(storage.describe(SPEC_NAME), 0, f"it doesn't match the dtypes in {METADATA_NAME}"))
        schema = None
    if schema is None and encoding.version and not encoding.codes:
        raise corrupt(storage.describe(METADATA_NAME), 0, "nothing says what components an element has")
    for file in layout.files:
        try:
            if found := _detect_in(storage, file, encoding, schema):
                return found._replace(faults=tuple(faults))
        except SnapshotError as error:
            faults.append(error)
    outline = schema or _outline(encoding.codes, ())
    return DetectedFormat(_by_magic(storage, layout.files), encoding, outline, schema is not None, tuple(faults))


def _spec_fits(schema: Schema, codes: tuple[int, ...]) -> bool:
    fields = schema.fields
    counts = [getattr(field, "components", 1) for field in fields]
    if not 0 < sum(counts) <= MAX_FIELDS or (codes and sum(counts) != len(codes)):
        return False
    by_component = [field for field, count in zip(fields, counts, strict=True) for _ in range(count)]
    return all(
        isinstance(field, OpaqueSpec) or code == dtypes.VARIANT_CODE or field.dtype in {dtypes.from_code(code)}
        for field, code in zip(by_component, codes, strict=False)
    )


def _first_bytes(storage: Storage, file: DataFile) -> bytes:
    with storage.open(file.name) as opened:
        return bytes(opened.read(0, 64))


def _by_magic(storage: Storage, files: list[DataFile]) -> str:
    """A last guess, for salvaging files whose first records are all damaged."""
    start = _first_bytes(storage, files[0]) if files else b""
    if start[:3] == b"\x1f\x8b\x08":
        return "gzip"
    return "zlib" if start[:2] in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda") else "none"


def _detect_in(
    storage: Storage, file: DataFile, encoding: RecordEncoding, schema: Schema | None
) -> DetectedFormat | None:
    """None for a file with no records."""
    errors: dict[str, SnapshotError] = {}
    for compression in COMPRESSIONS:
        trial = encoding._replace(tensors_in_snappy=encoding.version == 1 and compression == "snappy")
        stream_compression = "none" if trial.tensors_in_snappy else compression
        try:
            if encoding.version == 2:
                stream, start = open_stream(storage, file, compression), b""
                while len(start) < HEADER_BYTES and (more := stream.read(HEADER_BYTES)):
                    start += more
                if not start:
                    return None
                if not header_is_intact(start, 0):
                    continue
                if schema is not None or dtypes.VARIANT_CODE not in encoding.codes:
                    return DetectedFormat(
                        compression, trial, schema or _outline(encoding.codes, ()), schema is not None
                    )
            piece = FileCursor(open_stream(storage, file, stream_compression), trial.framing(len(trial.codes))).take(1)
            if piece is None:
                return None
            if encoding.version == 2:
                check_records(piece.data, piece.bounds)
            protos = trial.components(bytes(piece.data), piece.bounds.tolist())
            codes = tuple(proto.dtype for proto in protos)
            if codes and all(codes) and (codes == trial.codes or not trial.codes):
                return DetectedFormat(compression, trial._replace(codes=codes), _outline(codes, protos), False)
        except (Malformed, ValueError):
            continue
        except SnapshotError as error:
            errors[compression] = error
    where, start = storage.describe(file.name), _first_bytes(storage, file)
    refuse_lfs_pointer(where, start)
    likeliest = "snappy" if start[:1] == b"\0" and start[3:4] != b"\0" else _by_magic(storage, [file])
    raise errors.get(likeliest) or corrupt(where, 0, "its first record doesn't check out under any compression")


def _outline(codes: Sequence[int], protos: Sequence[TensorProto]) -> Schema:
    fields: list[LeafSpec] = []
    for number, code in enumerate(codes):
        dtype = dtypes.from_code(code)
        if code == dtypes.VARIANT_CODE and protos:
            fields.append(infer_variant_spec(protos[number]))
        else:
            fields.append(opaque(code) if dtype is None else TensorSpec(None, dtype))
    return Schema(fields[0] if len(fields) == 1 else tuple(fields))
