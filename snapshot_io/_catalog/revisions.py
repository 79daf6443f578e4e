"""history and tag: the calls that list and name a snapshot's revisions."""

import datetime
from dataclasses import dataclass
from typing import Any

from snapshot_io._base.arguments import flag
from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._catalog.discovery import find_metadata
from snapshot_io._catalog.history import History, change_history, is_number
from snapshot_io._catalog.metadata import check_readable, created_at
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.locate import PathLike, storage_at

_LONGEST_TAG = 200


@dataclass(frozen=True)
class Revision:
    """One commit to a snapshot, from `history`.

    Attributes:
        number: Its number, from 1, which `open` takes as `revision`.
        created: When it was committed, in UTC.
        action: "write", "append", "revise", "compact" or "overwrite".
        message: The message that it was committed with, or "".
        num_elements: How many elements it has.
        tags: Its names.
        own_bytes: The size of those of its shards that no later revision uses.
    """

    number: int
    created: datetime.datetime | None
    action: str
    message: str
    num_elements: int
    tags: tuple[str, ...]
    own_bytes: int


def history(path: PathLike, *, storage_options: dict[str, Any] | None = None) -> list[Revision]:
    """List the revisions that a snapshot keeps, oldest first.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotNotFoundError: There is no snapshot at the path.
        UnsupportedError: It is in TensorFlow's format, which has no revisions.

    Example:
        >>> _ = sio.write("a.snap", range(10))
        >>> _ = sio.write("a.snap", range(5), mode="append", message="Monday's crawl")
        >>> [(revision.number, revision.message, revision.num_elements) for revision in sio.history("a.snap")]
        [(1, '', 10), (2, "Monday's crawl", 15)]
    """
    kept = History.required(*find_metadata(storage_at(path, storage_options)))
    check_readable(kept.record.manifest.features, kept.storage.root)
    revisions = []
    for number, summary, shards in kept.own_shards(kept.kept[::-1]):
        revision, size = summary.manifest.revision, sum(shard.stored_bytes for shard in shards)
        action, length = revision.action or "write", summary.manifest.history.num_elements
        revisions.append(
            Revision(number, created_at(summary), action, revision.message, length, kept.tags_of(number), size)
        )
    return revisions[::-1]


def tag(
    path: PathLike,
    name: str,
    revision: int | str | None = None,
    *,
    delete: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Name a revision. That also keeps it from removal, by `prune` and by an overwrite.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        name: Any text that is not a number. A tag never moves, unless it is deleted first.
        revision: The number of the revision, or another of its tags. The default is the latest.
        delete: Whether to delete the tag instead. Its revision stays until it is pruned.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotNotFoundError: There is no such snapshot or revision, or no such tag to delete.
        SnapshotExistsError: Another revision has this tag, or a writer is at work in a local folder.
        UnsupportedError: The snapshot is in TensorFlow's format, which has no revisions.

    Example:
        >>> _ = sio.write("a.snap", range(10))
        >>> sio.tag("a.snap", "v1")
        >>> _ = sio.write("a.snap", range(3), mode="overwrite")
        >>> len(sio.open("a.snap", revision="v1"))
        10
    """
    if not isinstance(name, str):
        raise TypeError(f"A tag's name must be a str, such as 'v1', not {name!r}")
    if is_number(name) or name != name.strip() or not name.isprintable() or not 0 < len(name) <= _LONGEST_TAG:
        raise ValueError(
            f"A tag needs 1 to {_LONGEST_TAG} printable characters with no space at either end, and can't be a number, "
            f"which would stand for a revision. Choose a name such as 'v1', not {name[: _LONGEST_TAG + 1]!r}"
        )
    if flag("delete", delete) and revision is not None:
        raise ValueError("A tag is deleted by its name alone, so leave the revision out.")
    storage, metadata = find_metadata(storage_at(path, storage_options))
    wanted = History.required(storage, metadata).find(name if delete else revision)

    def change(latest: History) -> SnapshotMetadataRecord | None:
        tagged = latest.tags.get(name)
        if delete:
            others = {other: number for other, number in latest.tags.items() if other != name}
            return latest.with_tags(others) if tagged == wanted else None
        if tagged not in (None, wanted):
            what = f"The tag {name!r} of {storage.root} already names revision {tagged}, and a tag never moves."
            advice = "Choose another name, or first delete this tag with {}."
            raise SnapshotExistsError(Problem(what, advice.format("delete=True"), advice.format("--delete")))
        return None if tagged else latest.with_tags(latest.tags | {name: latest.find(wanted)})

    release = storage.lock()
    try:
        change_history(storage, change)
    finally:
        release()
