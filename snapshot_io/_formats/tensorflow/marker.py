"""What the marker of an uncommitted run says of its records: their schema, and which file of each shard has them."""

import json

from snapshot_io._storage.base import Storage
from snapshot_io._store.pending import Pending, read_pending
from snapshot_io._types.schema import Schema


def update_marker(storage: Storage, run_id: str, stored: Schema, file: int) -> None:
    # A run that has lost its marker is being removed, and must not get a new one.
    if (pending := read_pending(storage, run_id)) is not None:
        described = json.loads(stored.admitted().to_json()) | {"file": file}
        pending._replace(schema=json.dumps(described)).write(storage, run_id)


def read_marker(pending: Pending) -> tuple[Schema, int]:
    """Raises Malformed if the schema can't be read."""
    return Schema.from_json(pending.schema), 1 if json.loads(pending.schema).get("file") == 1 else 0
