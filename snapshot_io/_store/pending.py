"""The marker in the folder of a run that isn't committed, from which it can be resumed or recovered.

Each attempt at a write has a run of its own, so no two overwrite each other's files. A resume's marker names the shards
that it takes over from the earlier attempts, which stay where they are.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from snapshot_io._limits import MAX_METADATA_BYTES
from snapshot_io._storage.base import Storage
from snapshot_io._store.metadata import OUR_RUN, fingerprint_of, listed_shards, read_metadata
from snapshot_io._store.runs import PENDING_NAME, RunListing, remove_run


class Pending(NamedTuple):
    format: str
    compression: str
    replaces: str  # The fingerprint of the metadata that the run found, or "" if there was none.
    appends: bool
    metadata: str
    schema: str  # In the TensorFlow format, whose shards don't describe themselves; otherwise "".
    # With spaces between: where in the snapshot the write's elements start, and for a conversion what it reads.
    source: str = ""
    layout: Sequence[int | None] = ()  # The level, shard_bytes and block_bytes, if any was chosen.
    # The earlier attempts, oldest first. Each has its run, and the number at which the shards taken from it stop.
    resumes: Sequence[tuple[str, int]] = ()

    def can_carry_on(self, metadata: bytes | None) -> bool:
        """Whether a resume may take the run over. Its shards describe themselves, and no commit has come since."""
        return not self.schema and self.replaces == fingerprint_of(metadata)

    def taken_over(self, storage: Storage) -> dict[int, str]:
        """Those of the earlier attempts' shards that are still there, by their numbers."""
        shards: dict[int, str] = {}
        start = 0
        for run_id, stop in self.resumes:
            shards |= {n: name for n, name in RunListing(storage, run_id).sequence.items() if start <= n < stop}
            start = stop
        return shards

    def write(self, storage: Storage, run_id: str) -> None:
        fields = {name: value for name, value in self._asdict().items() if value or name not in self._field_defaults}
        storage.publish({f"{run_id}/{PENDING_NAME}": json.dumps(fields).encode()})


def read_pending(storage: Storage, run_id: str) -> Pending | None:
    try:
        pending = Pending(**json.loads(storage.read_small(f"{run_id}/{PENDING_NAME}", MAX_METADATA_BYTES) or b""))
        is_sound = (
            _types(pending[:7]) == [str, str, str, bool, str, str, str]
            and isinstance(json.loads(pending.metadata), dict)
            and len(pending.layout) in (0, 3)
            and set(_types(pending.layout)) <= {int, type(None)}
            and all(size is None or 0 < size < 2**63 for size in pending.layout[1:])
            and all(_types(attempt) == [str, int] and OUR_RUN.fullmatch(attempt[0]) for attempt in pending.resumes)
        )
    except (ValueError, TypeError, RecursionError):
        return None
    return pending if is_sound else None


def _types(values: Sequence[Any]) -> list[type]:
    return list(map(type, values))


def our_runs(storage: Storage) -> list[str]:
    """The run folders that writers of ours have made, oldest first."""
    return sorted(name for name, entry in storage.list().items() if entry.is_folder and OUR_RUN.fullmatch(name))


def discard_run(storage: Storage, run_id: str) -> None:
    """Remove a run, unless a later attempt has taken it over. The shards that are committed stay."""
    pending = read_pending(storage, run_id)
    can_be_resumed = pending is not None and pending.can_carry_on(read_metadata(storage))
    if can_be_resumed and _is_taken_over(storage, run_id):
        return
    storage.remove(f"{run_id}/{PENDING_NAME}")
    # A resume writes its marker and then looks for this one, and it commits before it removes its own. So in this
    # order, either it gives up, or its marker shows, or its commit does.
    if not (can_be_resumed and _is_taken_over(storage, run_id)):
        remove_run(storage, run_id, keep=(shard.name for shard in listed_shards(read_metadata(storage))))


def _is_taken_over(storage: Storage, run_id: str) -> bool:
    markers = (read_pending(storage, later) for later in our_runs(storage) if later > run_id)
    return any(marker is not None and run_id in dict(marker.resumes) for marker in markers)
