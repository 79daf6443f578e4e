"""snapshot.metadata, the file whose arrival commits a snapshot, and the features that a release must know to use it."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterable

from snapshot_io._base.errors import Malformed, UnsupportedError, corrupt, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_BLOCK_ELEMENTS, MAX_METADATA_BYTES
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._codecs.wire import varint
from snapshot_io._proto.snapshot_pb2 import Features, Revision, Shard, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage, stays_inside

# The features that every columnar snapshot names.
COLUMNAR_FEATURES = ("light encodings", "dictionaries", "phrases")
# This one is named only where it is used, so that earlier releases still read the other snapshots.
PATCHES = "patches"
# One is needed to change a snapshot that has a history, and the other to read one with deletions or revised fields.
REVISIONS, FRAGMENTS = "revisions", "fragments"
_KNOWN_FEATURES = frozenset([*COLUMNAR_FEATURES, PATCHES, REVISIONS, FRAGMENTS])
METADATA_NAME = "snapshot.metadata"
SPEC_NAME = "dataset_spec.pb"  # Where TensorFlow keeps an element's structure, beside the metadata.
COLUMNAR_VERSION = 1002  # The one that is written.
COLUMNAR_VERSIONS = (1001, COLUMNAR_VERSION)
TENSORFLOW_VERSION = 2
# A checkpointed Dataset.save stores the dataset's cardinality as its count, and that may be infinite or unknown.
NO_COUNT = (-1, -2)
OUR_RUN = re.compile(r"run-[0-9a-f]{24}")
_CHECKSUM_TAG = varint(2002 << 3 | 5)
_SHARD_NAME = re.compile(rf"(?:({OUR_RUN.pattern})|[^/]+)/" + r"\d{8,20}\.shard/\d{8}\.snapshot")
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")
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


def revision_id(metadata: bytes | None) -> str:
    """The fingerprint of a revision as it was committed, which no tag or prune changes."""
    try:
        return wire.parse(SnapshotMetadataRecord, metadata or b"").manifest.history.fingerprint or fingerprint_of(
            metadata
        )
    except Malformed:
        return fingerprint_of(metadata)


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


def length_of(record: SnapshotMetadataRecord) -> int:
    """The number of elements. The record's own count is that of the rows in all its shards."""
    if not (fragments := record.manifest.fragments):
        return record.num_elements
    appended = record.manifest.shards[sum(fragment.num_shards for fragment in fragments) :]
    return max(fragment.first_element + fragment.num_elements for fragment in fragments) + elements_in(appended)


def raw_bytes_of(record: SnapshotMetadataRecord) -> int:
    """About the size of the elements before compression."""
    shards, size, done = record.manifest.shards, 0, 0
    for fragment in record.manifest.fragments:
        own = shards[done : (done := done + fragment.num_shards)]
        if fragment.fields != "[]":
            size += sum(shard.raw_bytes for shard in own) * fragment.num_elements // max(1, elements_in(own))
    return size + sum(shard.raw_bytes for shard in shards[done:])


def order_bytes_of(record: SnapshotMetadataRecord) -> int:
    """The size that shuffles go by. It outlasts changes to the fields, so that saved loader states do too."""
    revision = record.manifest.revision
    return revision.raw_bytes if revision.HasField("raw_bytes") else raw_bytes_of(record)


def base_of(record: SnapshotMetadataRecord, fingerprint: str) -> Revision.Base:
    if record.manifest.revision.HasField("base"):
        return record.manifest.revision.base
    blocks = [count for shard in record.manifest.shards for count in shard.block_elements]
    return Revision.Base(
        fingerprint=fingerprint, num_elements=record.num_elements, raw_bytes=raw_bytes_of(record), block_elements=blocks
    )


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
    total = 0
    for shard in record.manifest.shards:
        # Shards are many, so the usual names are spared the slower check.
        if not (match := _SHARD_NAME.fullmatch(shard.name)) or not (match[1] or stays_inside(shard.name)):
            raise Malformed(f"{shard.name!r} is not the name of a shard inside the snapshot")
        if (shard.stored_bytes | shard.raw_bytes | shard.index_offset) >= 2**62:
            raise Malformed(f"{shard.name} claims an impossible size")
        total += count_of(shard)
    if total != record.num_elements:
        raise Malformed(f"its shards don't add up to its {record.num_elements} elements")
    check_user_metadata(record.manifest.metadata)
    _check_revision(record)


def _check_revision(record: SnapshotMetadataRecord) -> None:
    revision, history = record.manifest.revision, record.manifest.history
    number, blocks = max(1, revision.number), revision.base.block_elements
    numbers = [*history.also_kept, *history.shard_lists, *history.deletion_lists, *(tag.number for tag in history.tags)]
    if max([history.first_kept, *numbers]) > number or 0 in numbers or max(number, revision.raw_bytes) >= 2**62:
        raise Malformed("its history has impossible numbers")
    if not all(_FINGERPRINT.fullmatch(text) for text in (revision.origin, history.fingerprint) if text):
        raise Malformed("its history has an impossible fingerprint")
    if blocks and (sum(blocks) != revision.base.num_elements or not min(blocks)):
        raise Malformed("the blocks of its first revision don't add up")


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
