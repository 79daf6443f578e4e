"""The marker in the folder of a run that isn't committed, from which it can be resumed or recovered."""

import json
from typing import NamedTuple

from snapshot_io._limits import MAX_METADATA_BYTES
from snapshot_io._storage.base import Storage
from snapshot_io._store.metadata import OUR_RUN, fingerprint_of
from snapshot_io._store.runs import PENDING_NAME


class Pending(NamedTuple):
    format: str
    compression: str
    replaces: str  # The fingerprint of the metadata that the run found, or "" if there was none.
    appends: bool
    metadata: str
    schema: str  # In the TensorFlow format, whose shards don't describe themselves; otherwise "".
    source: str = ""  # What a conversion reads, so that its resume can tell whether that is still the same.

    def can_carry_on(self, metadata: bytes | None) -> bool:
        """Whether a resume may take the run over. Its shards describe themselves, and no commit has come since."""
        return not self.schema and self.replaces == fingerprint_of(metadata)

    def write(self, storage: Storage, run_id: str) -> None:
        fields = {name: value for name, value in self._asdict().items() if name != "source" or value}
        storage.publish({f"{run_id}/{PENDING_NAME}": json.dumps(fields).encode()})


def read_pending(storage: Storage, run_id: str) -> Pending | None:
    try:
        pending = Pending(**json.loads(storage.read_small(f"{run_id}/{PENDING_NAME}", MAX_METADATA_BYTES) or b""))
    except (ValueError, TypeError, RecursionError):
        return None
    return pending if list(map(type, pending)) == [str, str, str, bool, str, str, str] else None


def our_runs(storage: Storage) -> list[str]:
    """The run folders that writers of ours have made, oldest first."""
    return sorted(name for name, entry in storage.list().items() if entry.is_folder and OUR_RUN.fullmatch(name))
