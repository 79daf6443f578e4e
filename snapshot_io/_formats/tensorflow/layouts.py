"""The layouts of TensorFlow's writers: where each puts its files, and what it says about them.

What the metadata leaves out, the compression and the components, is detected from the first element.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf import text_format

from snapshot_io._base.errors import (
    IncompleteSnapshotError,
    Malformed,
    SnapshotError,
    UnsupportedError,
    corrupt,
    incomplete,
    missing,
    refuse_lfs_pointer,
)
from snapshot_io._base.limits import KIB, MAX_FIELDS, MAX_METADATA_BYTES
from snapshot_io._catalog.metadata import METADATA_NAME, NO_COUNT, SPEC_NAME, TENSORFLOW_VERSION, fingerprint_of
from snapshot_io._catalog.runs import RunListing, is_litter
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._formats.tensorflow.cursors import FileCursor
from snapshot_io._formats.tensorflow.dataset_spec import LeafSpec, decode_spec, opaque
from snapshot_io._formats.tensorflow.decoding import RecordEncoding
from snapshot_io._formats.tensorflow.records import HEADER_BYTES, check_records, header_is_intact
from snapshot_io._formats.tensorflow.streams import COMPRESSIONS, DataFile, open_stream
from snapshot_io._formats.tensorflow.tensors import infer_variant_spec
from snapshot_io._proto.snapshot_pb2 import DistributedSnapshotMetadata, SnapshotMetadataRecord
from snapshot_io._proto.tensor_pb2 import TensorProto
from snapshot_io._schema.kinds.empty import OpaqueSpec
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._storage.local import LocalStorage

_CHUNK = re.compile(r"chunk_([0-9]+)_([0-9]+)_(-1|[0-9]+)")
_SAVE_RUN = re.compile(r"[0-9]{12,20}")
# No deflate stream expands more than this, and no element takes under 8 bytes.
_MAX_ELEMENTS_PER_BYTE = 1032 // 8


@dataclass
class FileLayout:
    """The files of a snapshot that TensorFlow wrote, and what its metadata says of them.

    `faults` keep a snapshot from being read, though not from being salvaged.
    """

    record: SnapshotMetadataRecord
    fingerprint: str
    shards: dict[int, list[DataFile]] = field(default_factory=dict)  # By shard number.
    stated_length: int | None = None
    schema: Schema | None = None
    side_files: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    faults: list[SnapshotError] = field(default_factory=list)
    may_hold_positions: bool = False
    is_uncounted: bool = False  # A checkpointed save of a dataset whose length TensorFlow didn't know.
    empty_runs: list[str] = field(default_factory=list)  # Those beside an uncounted save.

    @property
    def files(self) -> list[DataFile]:
        return [file for shard in self.shards.values() for file in shard]

    @property
    def is_checkpointed(self) -> bool:
        """Of the writers that make shard folders, only a checkpointed save puts several files in one."""
        in_shards = self.record.version == TENSORFLOW_VERSION and bool(self.record.run_id)
        return in_shards and any(len(files) > 1 for files in self.shards.values())


def read_layout(storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None) -> FileLayout:
    """`record` is None for the text that the tf.data service writes."""
    layout = _distributed(storage, metadata) if record is None else _run(storage, metadata, record)
    size = sum(file.size for file in layout.files)
    if not layout.faults and (layout.stated_length or 0) > size * _MAX_ELEMENTS_PER_BYTE:
        reason = f"should hold {layout.stated_length} elements, but its files end after {size} bytes"
        layout.faults.append(incomplete(storage.root, reason))
    return layout


def _decode_spec(layout: FileLayout, data: bytes, file: str) -> None:
    try:
        refuse_lfs_pointer(file, data)
        layout.schema = decode_spec(data)
    except Malformed as error:
        layout.faults.append(corrupt(file, 0, error))
    except UnsupportedError as error:
        layout.faults.append(UnsupportedError(f"{file}: {error}."))
    except SnapshotError as error:
        layout.faults.append(error)


def _run(storage: Storage, metadata: bytes, record: SnapshotMetadataRecord) -> FileLayout:
    listing, where = RunListing(storage, record.run_id), storage.describe(record.run_id)
    layout = FileLayout(record, fingerprint_of(metadata), strays=listing.strays)
    is_legacy = record.version < TENSORFLOW_VERSION
    is_save = not is_legacy and not record.graph_hash
    layout.may_hold_positions = not is_legacy and not is_save
    layout.is_uncounted = record.num_elements in NO_COUNT
    if layout.is_uncounted:
        layout.empty_runs = _empty_runs(storage, beside=record.run_id)
    # For an empty dataset, a plain save makes no run folder, and the other writers make an empty one.
    needs_no_folder = is_save and not layout.is_uncounted
    is_empty = not listing.folders and (needs_no_folder or (not listing.strays and record.run_id in storage.list()))
    if record.finalized and (record.num_elements > 0 or is_empty):
        layout.stated_length = max(record.num_elements, 0)
    for folder, names in listing.folders.items():
        if is_legacy != (folder is None):
            layout.strays += names.values()
            continue
        files = layout.shards[folder or 0] = [DataFile(name, listing.sizes[name]) for name in names.values()]
        if is_legacy and list(names) != list(range(len(names))):
            layout.faults.append(missing(f"{where}/{min(set(range(len(names))) - set(names)):08d}.snapshot"))
        # A shard is made for its first element.
        if not is_legacy and not any(file.size for file in files):
            name = storage.describe(files[0].name) if files else f"{where}/{folder:08d}.shard"
            layout.faults.append(incomplete(name, "is empty: it ends at offset 0"))
    if not layout.shards and layout.stated_length != 0:
        layout.faults.append(incomplete(where, "is missing or holds no data files"))
    if is_save and (spec := storage.read_small(SPEC_NAME, MAX_METADATA_BYTES)) is not None:
        layout.side_files.append(SPEC_NAME)
        _decode_spec(layout, spec, storage.describe(SPEC_NAME))
    return layout


def _empty_runs(storage: Storage, beside: str) -> list[str]:
    folders = [name for name, entry in sorted(storage.list().items()) if entry.is_folder and name != beside]
    return [name for name in folders if _SAVE_RUN.fullmatch(name) and all(map(is_litter, storage.list(name)))]


def _distributed(storage: Storage, metadata: bytes) -> FileLayout:
    where = storage.describe(METADATA_NAME)
    layout = FileLayout(SnapshotMetadataRecord(version=TENSORFLOW_VERSION), "", side_files=[SPEC_NAME, "DONE"])
    try:
        spec = text_format.Parse(metadata.decode(), DistributedSnapshotMetadata()).element_spec
    except (text_format.ParseError, ValueError) as error:
        layout.faults.append(corrupt(where, 0, f"it can't be parsed ({str(error)[:100]!r})"))
        spec = b""
    _decode_spec(layout, spec or storage.read_small(SPEC_NAME, MAX_METADATA_BYTES) or b"", where)
    if (reason := storage.read_small("ERROR", 4 * KIB)) is not None:
        text = " ".join(reason.decode(errors="replace").split())
        layout.faults.insert(0, incomplete(storage.root, f"failed in the tf.data service, which says: {text!r}"))
    elif not storage.is_file("DONE"):
        message = (
            f"{storage.root} has not finished: there is no DONE file. Wait for the tf.data service, or save again."
        )
        layout.faults.insert(0, IncompleteSnapshotError(message))
    chunks: dict[tuple[int, int], DataFile] = {}
    entries = storage.list("chunks")
    for name, entry in entries.items():
        if match := _CHUNK.fullmatch(name):
            count = None if match[3] == "-1" else int(match[3])
            chunks[int(match[1]), int(match[2])] = DataFile(f"chunks/{name}", entry.size, count)
        elif not is_litter(name):
            layout.strays.append(f"chunks/{name}")
    absent = {(stream, index - 1) for stream, index in chunks if index} - set(chunks)
    layout.faults += [missing(storage.describe(f"chunks/chunk_{stream}_{index}_*")) for stream, index in sorted(absent)]
    # An object store has no empty folders.
    if not entries and "chunks" not in storage.list() and isinstance(storage, LocalStorage):
        layout.faults.append(missing(storage.describe("chunks")))
    layout.shards = {0: [chunks[key] for key in sorted(chunks)]}
    if all(file.num_elements is not None for file in layout.files):
        layout.stated_length = sum(file.num_elements or 0 for file in layout.files)
    # This metadata has no run id, so only the chunks tell two such snapshots apart.
    layout.fingerprint = fingerprint_of(metadata + repr(layout.files).encode())
    return layout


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
