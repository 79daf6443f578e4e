"""The summaries in a shard's first frame and in its index, in either version."""

from snapshot_io._codecs import wire
from snapshot_io._errors import Malformed
from snapshot_io._proto.snapshot_pb2 import Features, ShardSummary
from snapshot_io._store.features import COLUMNAR_FEATURES, NewerFormatError, check_readable
from snapshot_io._store.metadata import COLUMNAR_VERSION

# Readers of version 1001 never ask a shard for its version. Where they expect its schema they find this, whose kind
# they refuse by name. Otherwise they would resume a run of later shards, and publish it as their own version.
_STOP_FOR_1001 = f'{{"declared":false,"spec":{{"kind":"format version {COLUMNAR_VERSION}"}}}}'


def new_summary(metadata_json: str, compression: str) -> ShardSummary:
    return ShardSummary(
        version=COLUMNAR_VERSION,
        features=Features(to_read=COLUMNAR_FEATURES),
        schema_1001=_STOP_FOR_1001,
        metadata=metadata_json,
        compression=compression,
    )


def parse_summary(header: bytes, where: str) -> ShardSummary:
    summary = wire.parse(ShardSummary, header)
    if summary.version > COLUMNAR_VERSION:
        raise NewerFormatError(
            f"{where} says version {summary.version}, and this release reads up to {COLUMNAR_VERSION}. "
            "Upgrade snapshot_io."
        )
    if summary.version not in (0, COLUMNAR_VERSION):
        raise Malformed(f"it says version {summary.version}")
    check_readable(summary.features, where)
    return summary


def is_1001(summary: ShardSummary) -> bool:
    return not summary.version


def schema_text(summary: ShardSummary) -> str:
    """The JSON of the schema that fits all the elements up to the summary."""
    return summary.schema_1001 if is_1001(summary) else summary.schema
