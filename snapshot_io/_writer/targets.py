"""The paths that a snapshot may be written to."""

import os
import re
from typing import Any

from snapshot_io._errors import Problem, SnapshotExistsError
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._store.discovery import pipeline_folders, runs_with_shards
from snapshot_io._store.foreign import ending_of, kind_by_name
from snapshot_io._store.metadata import read_metadata

# Of data files and archives, beside the endings of the formats that are imported.
_OTHER_ENDINGS = re.compile(
    r"\.(txt|text|xml|ya?ml|xlsx?|ods|npy|npz|safetensors|pt|pth|pkl|pickle|joblib|bin|mat|h5|hdf5?|nc|zarr|avro|orc"
    r"|lance|array_record|msgpack|db|sqlite3?|duckdb|zip|7z|rar|gz|bz2|xz|zst|lz4|br)$"
)


def target_at(path: PathLike, storage_options: dict[str, Any] | None) -> Storage:
    """The folder to write a snapshot to. Whoever names it like a data file expects such a file, so that is refused."""
    storage = storage_at(path, storage_options)
    name = (storage.parent() or (storage, ""))[1].lower()
    ending = f".{ending_of(name.removesuffix('.snappy'))}"
    is_named_like_a_file = kind_by_name(ending) or _OTHER_ENDINGS.search(ending) or _OTHER_ENDINGS.search(name)
    if not is_named_like_a_file or os.fsdecode(path).endswith(("/", os.sep)):
        return storage
    if read_metadata(storage) is not None or runs_with_shards(storage) or pipeline_folders(storage):
        return storage
    what = f"A snapshot is a folder, but {storage.root} is named like a file of another format."
    advice = (
        "Choose a name such as data.snap, or end this one with a slash. "
        "`{}` writes a snapshot as a Parquet, JSON Lines or TFRecord file."
    )
    raise ValueError(Problem(what, advice.format("export"), advice.format("snapshot-io export")))


def refuse_existing(storage: Storage, mode: str, metadata: bytes | None) -> None:
    if metadata is not None:
        is_refused = mode == "create"
    else:
        # What Dataset.snapshot wrote lies a folder further down, and can't be added to.
        is_refused = mode != "overwrite" and bool(pipeline_folders(storage))
    if is_refused:
        problem = Problem(
            f"There is already a snapshot at {storage.root}.",
            'Pass mode="overwrite" to replace it, or choose another path.',
            "Pass --overwrite to replace it, or choose another path.",
        )
        raise SnapshotExistsError(problem)
