"""snapshot.metadata, the file whose arrival commits a snapshot, and the features that a release must know to use it."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from snapshot_io._base.errors import Malformed, SnapshotError, UnsupportedError, corrupt, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_BLOCK_ELEMENTS, MAX_METADATA_BYTES
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._codecs.wire import varint
from snapshot_io._proto.snapshot_pb2 import Features, Shard, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage, stays_inside

# The features that every columnar snapshot names.
COLUMNAR_FEATURES = ("light encodings", "dictionaries", "phrases")
# This one is named only where it is used, so that earlier releases still read the other snapshots.
PATCHES = "patches"
_KNOWN_FEATURES = frozenset([*COLUMNAR_FEATURES, PATCHES])
METADATA_NAME = "snapshot.metadata"
SPEC_NAME = "dataset_spec.pb"  # Where TensorFlow keeps an element's structure, beside the metadata.
COLUMNAR_VERSION = 1002  # The one that is written.
COLUMNAR_VERSIONS = (1001, COLUMNAR_VERSION)
TENSORFLOW_VERSION = 2
# A checkpointed Dataset.save stores the dataset's cardinality as its count, and that may be infinite or unknown.
NO_COUNT = (-1, -2)
OUR_RUN = re.compile(r"run-[0-9a-f]{24}")
_CHECKSUM_TAG = varint(2002 << 3 | 5)
_SHARD_NAME = re.compile(r"([^/]+)/\d{8,20}\.shard/\d{8}\.snapshot")
_LEAST_BLOCK_BYTES = 56  # Its frame.


class NewerFormatError(UnsupportedError):
    """The error for sound files that only a later release understands. Unlike damage, it leaves nothing to salvage."""


def check_readable(features: Features, where: str) -> None:
    _refuse_unknown(features.to_read, f"{where} can't be read without", "")


def check_changeable(features: Features, where: str) -> None:
    """For whoever adds to a snapshot, copies its files or removes some."""
    check_readable(features, where)
    advice = ", or `convert` the snapshot, which this release can read"
    _refuse_unknown(features.to_change, f"The files of {where} can't be added to, copied or pruned without", advice)


def _refuse_unknown(names: Iterable[str], what: str, advice: str) -> None:
    if unknown := sorted(set(names) - _KNOWN_FEATURES):
        listed = f"feature{'s' * (len(unknown) > 1)} {', '.join(map(repr, unknown))}"
        raise NewerFormatError(f"{what} the {listed}, which this release lacks. Upgrade snapshot_io{advice}.")


def read_metadata(storage: Storage) -> bytes | None:
    return storage.read_small(METADATA_NAME, MAX_METADATA_BYTES)


def fingerprint_of(metadata: bytes | None) -> str:
    return "" if metadata is None else hashlib.blake2b(metadata, digest_size=8).hexdigest()


def created_at(record: SnapshotMetadataRecord) -> datetime.datetime | None:
    try:
        epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
        return epoch + datetime.timedelta(microseconds=record.creation_timestamp) if record.creation_timestamp else None
    except OverflowError:
        return None


def elements_of(shard: Shard) -> int:
    return shard.num_elements or sum(shard.block_elements)


def elements_in(shards: Iterable[Shard]) -> int:
    return sum(map(elements_of, shards))


def drop_block_counts(shards: Iterable[Shard]) -> None:
    """Turn entries from a manifest of version 1001 into those of a later one."""
    for shard in shards:
        if not shard.num_elements:
            shard.num_elements = sum(shard.block_elements)
            shard.ClearField("block_elements")


def encode_metadata(record: SnapshotMetadataRecord) -> bytes:
    body = record.SerializeToString()
    if len(body) >= MAX_METADATA_BYTES - 8:
        raise UnsupportedError("The manifest is over its limit of 512 MiB. Write several snapshots.")
    return body + _CHECKSUM_TAG + checksum(body).to_bytes(4, "little")


def is_distributed(metadata: bytes) -> bool:
    """The tf.data service writes its metadata as text."""
    return metadata.lstrip().startswith((b"element_spec", b"compression"))


def record_in(storage: Storage, metadata: bytes) -> SnapshotMetadataRecord | None:
    """The parsed metadata of a folder, or None for the text that the tf.data service writes."""
    return None if is_distributed(metadata) else decode_metadata(metadata, storage.describe(METADATA_NAME))


def listed_shards(metadata: bytes | None) -> Sequence[Shard]:
    """The shards in the manifest, or none if there is no manifest that can be read."""
    try:
        return () if metadata is None else decode_metadata(metadata, METADATA_NAME).manifest.shards
    except SnapshotError:
        return ()


def decode_metadata(metadata: bytes, file: str) -> SnapshotMetadataRecord:
    refuse_lfs_pointer(file, metadata)
    try:
        return _decode(metadata, file)
    except Malformed as error:
        raise corrupt(file, 0, error) from None


def _decode(metadata: bytes, file: str) -> SnapshotMetadataRecord:
    # TensorFlow 1.15 and 2.1 put the length first.
    framed = len(metadata) > 8 and int.from_bytes(metadata[:8], "little") == len(metadata) - 8
    record = wire.parse(SnapshotMetadataRecord, metadata[8:] if framed else metadata)
    if record.version not in (0, 1, TENSORFLOW_VERSION, *COLUMNAR_VERSIONS):
        raise UnsupportedError(
            f"{file} says version {record.version}, and this release reads 0 to 2 and 1001 to {COLUMNAR_VERSION}. "
            "Upgrade snapshot_io; if that is not it, the file is damaged near offset 0."
        )
    # Any one of these marks the file as ours, so no single fault can switch the checksum off.
    marks = [record.HasField("manifest"), record.HasField("crc32c"), OUR_RUN.fullmatch(record.run_id)]
    if any(marks) or record.version in COLUMNAR_VERSIONS:
        body = metadata[: -len(_CHECKSUM_TAG) - 4]
        if metadata[len(body) :] != _CHECKSUM_TAG + checksum(body).to_bytes(4, "little"):
            raise Malformed("its checksum is wrong")
        _check_manifest(record)
    if not stays_inside(record.run_id) or "/" in record.run_id:
        raise Malformed(f"the run id {record.run_id!r} is not the name of a folder inside the snapshot")
    if record.num_elements < 0 and record.num_elements not in NO_COUNT:
        raise Malformed(f"it counts {record.num_elements} elements")
    return record


def _check_manifest(record: SnapshotMetadataRecord) -> None:
    if not record.HasField("manifest"):
        raise Malformed("it has no list of shards")
    count_of = _checked_count if record.version == COLUMNAR_VERSION else _checked_sum_of_blocks
    total, runs = 0, set()
    for shard in record.manifest.shards:
        # Shards are many and their run folders few, so each of those is checked once.
        match = _SHARD_NAME.fullmatch(shard.name)
        if match is None or not (match[1] in runs or stays_inside(shard.name)):
            raise Malformed(f"{shard.name!r} is not the name of a shard inside the snapshot")
        runs.add(match[1])
        if (shard.stored_bytes | shard.raw_bytes | shard.index_offset) >= 2**62:
            raise Malformed(f"{shard.name} claims an impossible size")
        total += count_of(shard)
    if total != record.num_elements:
        raise Malformed(f"its shards don't add up to its {record.num_elements} elements")
    check_user_metadata(record.manifest.metadata)


def _checked_count(shard: Shard) -> int:
    count = shard.num_elements
    if count > shard.index_offset // _LEAST_BLOCK_BYTES * MAX_BLOCK_ELEMENTS or shard.block_elements:
        raise Malformed(f"{shard.name} claims more elements than it can hold, or has its blocks listed")
    return count


def _checked_sum_of_blocks(shard: Shard) -> int:
    counts = shard.block_elements
    if min(counts, default=1) < 1 or max(counts, default=1) > MAX_BLOCK_ELEMENTS:
        raise Malformed(f"a block of {shard.name} claims no elements, or over {MAX_BLOCK_ELEMENTS}")
    if shard.num_elements:
        raise Malformed(f"{shard.name} is counted as in another version")
    return sum(counts)


def check_user_metadata(text: str) -> None:
    try:
        if not isinstance(json.loads(text), dict):
            raise ValueError
    except (ValueError, RecursionError):
        raise Malformed("the user's metadata is not a JSON object") from None


def schema_of(record: SnapshotMetadataRecord, file: str) -> Schema:
    try:
        return Schema.from_json(record.manifest.schema)
    except Malformed as error:
        raise corrupt(file, 0, error) from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{file}: {error}.") from None
