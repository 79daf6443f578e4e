"""The layouts of TensorFlow's writers: where each puts its files, and what it says about them."""

import re
from dataclasses import dataclass, field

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
from snapshot_io._base.limits import KIB, MAX_METADATA_BYTES
from snapshot_io._catalog.metadata import METADATA_NAME, NO_COUNT, SPEC_NAME, TENSORFLOW_VERSION, fingerprint_of
from snapshot_io._catalog.runs import RunListing, is_litter
from snapshot_io._formats.tensorflow.dataset_spec import decode_spec
from snapshot_io._formats.tensorflow.streams import DataFile
from snapshot_io._proto.snapshot_pb2 import DistributedSnapshotMetadata, SnapshotMetadataRecord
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
