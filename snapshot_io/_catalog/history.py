"""History: the revisions that a snapshot keeps, their files, and the removal of what none of them lists.

Theory of operation
===================

snapshot.metadata holds the latest revision, and says which earlier ones are kept and tagged. So a commit, a tag and a
prune each swap that one file, and of any two that race, the second sees the first.

Before a commit swaps it, the revision that it follows gets a file in the history's folder. Every writer would store the
same there, so it does no harm if that commit then fails. The file leaves out the two long lists, of shards and of
deletions, since the next revision mostly has the same ones, or more. Only a revision whose list the next one doesn't
extend has that list stored. The lists of any revision are therefore the start of the next stored ones, or else of the
latest revision's, and appends add nothing to the history but one small file each.

A revision is removed in two steps. A swap takes it off the kept ones, after which no commit can come to rest on it.
Then `remove_unused` removes the shards that only such revisions list, and last their own files, so that it can start
over after a crash. A reader holds its revision before it checks that this is still kept, and both steps look for that.

Without its metadata, the shards of a revised snapshot would give deleted elements too. So such a snapshot has a
backup of its metadata, which is written before the swap.
"""

import bisect
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from snapshot_io._base.arguments import integer
from snapshot_io._base.errors import (
    Malformed,
    Problem,
    SnapshotError,
    SnapshotExistsError,
    SnapshotNotFoundError,
    UnsupportedError,
    corrupt,
    incomplete,
    refuse_lfs_pointer,
)
from snapshot_io._base.limits import MAX_METADATA_BYTES
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import (
    COLUMNAR_VERSIONS,
    METADATA_NAME,
    REVISIONS,
    check_changeable,
    decode_metadata,
    encode_metadata,
    fingerprint_of,
    length_of,
    read_metadata,
    record_in,
)
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._proto import snapshot_pb2
from snapshot_io._proto.snapshot_pb2 import Manifest, Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import Entry, FileChanged, Storage, remove_files, stays_inside
from snapshot_io._storage.local import HISTORY_FOLDER

M = TypeVar("M", bound=Message)

BACKUP_FOLDER = f"{HISTORY_FOLDER}/latest"
# For each list of a manifest: the history's fields for where it is stored, and for how much of it a revision has.
_LISTS = {"shards": ("shard_lists", "num_shards"), "deletions": ("deletion_lists", "num_deletions")}
_FILE = re.compile(r"([0-9a-f]{16})-([0-9]{8,19})\.(revision|shards|deletions)")
_BACKUP = re.compile(r"([0-9a-f]{16})-([0-9]{8,19})-[0-9a-f]{16}\.metadata")
_TAGS_SHOWN = 20


class History:
    """The kept revisions of the snapshot that has this metadata.

    `number` is that of the latest. It is 0 where there are none: in TensorFlow's format, and without sound metadata.
    """

    def __init__(self, storage: Storage, metadata: bytes | None) -> None:
        self.storage, self.metadata = storage, metadata
        self.record = SnapshotMetadataRecord()
        with contextlib.suppress(SnapshotError):
            self.record = (metadata and record_in(storage, metadata)) or self.record
        manifest = self.record.manifest
        self._stored = manifest.history
        self.number = max(1, manifest.revision.number) if self.record.version in COLUMNAR_VERSIONS else 0
        self.fingerprint = self._stored.fingerprint or fingerprint_of(metadata)
        self.tags = {tag.name: tag.number for tag in self._stored.tags}
        self.origin = manifest.revision.origin or self.fingerprint
        self._first_kept, self._also_kept = max(1, self._stored.first_kept), set(self._stored.also_kept)
        self._lists: dict[str, Sequence[Any]] = {}

    @classmethod
    def required(cls, storage: Storage, metadata: bytes) -> "History":
        """For a call that makes no sense without revisions."""
        if not (history := cls(storage, metadata)).number:
            record_in(storage, metadata)  # Raises if it is damaged.
            what = f"{storage.root} is in TensorFlow's format, which has no revisions."
            raise UnsupportedError(Problem(what, "`convert` it to the columnar format first."))
        return history

    @property
    def kept(self) -> list[int]:
        return sorted(self._also_kept.union(range(self._first_kept, self.number + 1)))

    def keeps(self, number: int) -> bool:
        return self._first_kept <= number <= self.number or number in self._also_kept

    def tags_of(self, number: int) -> tuple[str, ...]:
        return tuple(name for name, tagged in self.tags.items() if tagged == number)

    def find(self, revision: int | str | None) -> int:
        """The number of the kept revision that a user has named."""
        root, advice = self.storage.root, ("`history` lists the kept ones.", "`snapshot-io log` lists the kept ones.")
        if isinstance(revision, str):
            if revision in self.tags:
                return self.tags[revision]
            if not is_number(revision):
                tags = f"Its tags are {list(self.tags)[-_TAGS_SHOWN:]}." if self.tags else "It has no tags."
                raise SnapshotNotFoundError(Problem(f"{root} has no tag {revision!r}.", tags))
            revision = int(revision)
        number = self.number if revision is None else integer("revision", revision, 1)
        if number > self.number:
            raise SnapshotNotFoundError(
                Problem(f"{root} has no revision {number}. Its latest is {self.number}.", *advice)
            )
        if not self.keeps(number):
            what = f"Revision {number} of {root} was removed, by an overwrite or by `prune`."
            raise SnapshotNotFoundError(Problem(what, *advice))
        return number

    # Reading

    def file_name(self, number: int, kind: str = "revision") -> str:
        return f"{HISTORY_FOLDER}/{self.origin}-{number:08d}.{kind}"

    def summary_of(self, number: int) -> SnapshotMetadataRecord:
        """The record of a kept revision, without its lists."""
        if number != self.number:
            return _read(self.storage, self.file_name(number), SnapshotMetadataRecord)
        record = self._sealed()
        seal = record.manifest.history
        summary = snapshot_pb2.History(fingerprint=seal.fingerprint, metadata_bytes=seal.metadata_bytes)
        summary.num_elements = length_of(record)
        for kind, (_, count) in _LISTS.items():
            setattr(summary, count, len(getattr(record.manifest, kind)))
            record.manifest.ClearField(kind)
        seal.CopyFrom(summary)
        return record

    def _sealed(self) -> SnapshotMetadataRecord:
        """A copy of the record that keeps its fingerprint however it is encoded."""
        record = SnapshotMetadataRecord()
        record.CopyFrom(self.record)
        record.ClearField("crc32c")
        history = record.manifest.history
        history.fingerprint = self.fingerprint
        history.metadata_bytes = history.metadata_bytes or len(self.metadata or b"")
        return record

    def _holder(self, number: int, kind: str) -> int:
        """The revision whose list starts with this one's."""
        stored = getattr(self._stored, _LISTS[kind][0])
        place = bisect.bisect_left(stored, number)
        return int(stored[place]) if place < len(stored) else self.number

    def _list(self, number: int, kind: str = "shards") -> Sequence[Any]:
        if (holder := self._holder(number, kind)) == self.number:
            return getattr(self.record.manifest, kind)  # type: ignore[no-any-return]
        if (name := self.file_name(holder, kind)) not in self._lists:
            self._lists[name] = getattr(_read(self.storage, name, Manifest), kind)
        return self._lists[name]

    def metadata_of(self, number: int) -> bytes:
        if number == self.number:
            return self.metadata or b""
        record = self.summary_of(number)
        for kind, (_, count) in _LISTS.items():
            if length := getattr(record.manifest.history, count):
                getattr(record.manifest, kind).extend(self._list(number, kind)[:length])
        metadata = encode_metadata(record)
        decode_metadata(metadata, self.storage.describe(self.file_name(number)))  # So that an error names this file.
        return metadata

    def own_shards(self, numbers: Sequence[int]) -> Iterator[tuple[int, SnapshotMetadataRecord, list[Shard]]]:
        """Each of some kept revisions in turn, with its summary and the shards that none of those before it has."""
        seen: set[str] = set()
        done: dict[int, int] = {}
        summaries = run_ahead((partial(self.summary_of, number) for number in numbers), self.storage.parallel_reads)
        for number, summary in zip(numbers, summaries, strict=True):
            holder, count = self._holder(number, "shards"), summary.manifest.history.num_shards
            new = [shard for shard in self._list(number)[done.get(holder, 0) : count] if shard.name not in seen]
            done[holder] = max(done.get(holder, 0), count)
            seen.update(shard.name for shard in new)
            yield number, summary, new

    def shards(self) -> list[Shard]:
        """Those of all the kept revisions, the latest's first. Of revisions that share a list, the last has most."""
        lasts = {self._holder(number, "shards"): number for number in self.kept}
        earlier = self.own_shards(sorted(lasts.values(), reverse=True))
        return [shard for _, _, own in earlier for shard in own] if self.number else list(self.record.manifest.shards)

    def files(self) -> set[str]:
        """Those in the history's folder that the kept revisions need."""
        earlier = self.kept[:-1]
        holders = {(self._holder(number, kind), kind) for number in earlier for kind in _LISTS}
        return {*map(self.file_name, earlier), *(self.file_name(*own) for own in holders if own[0] != self.number)}

    def check_files(self) -> None:
        """Raise if a stored list or the backup is damaged or missing."""
        for name in sorted(self.files()):
            if not name.endswith(".revision"):
                _read(self.storage, name, Manifest)
        if self.record.manifest.revision.has_backup:
            name = backup_name(self.record, self.metadata or b"")
            if (backup := self.storage.read_small(name, MAX_METADATA_BYTES)) is not None:
                decode_metadata(backup, self.storage.describe(name))
            elif read_metadata(self.storage) == self.metadata:
                raise incomplete(self.storage.describe(name), "is missing, and is the backup of the metadata")

    def earlier_bytes(self) -> int:
        """The size of the shards that only earlier revisions have."""
        return sum(shard.stored_bytes for shard in self.shards()[len(self.record.manifest.shards) :])

    def is_held(self, number: int) -> bool:
        """Whether a process is known to have a kept revision open."""
        with contextlib.suppress(SnapshotError):
            return self.storage.can_lock and _is_held(self.storage, self._list(number), number)
        return False

    # Changing

    def check_replaceable_in(self, version: int) -> None:
        if self.tags and version not in COLUMNAR_VERSIONS:
            what = (
                f"TensorFlow's format has no revisions, so {self.storage.root} would lose its tags {list(self.tags)}."
            )
            raise SnapshotExistsError(Problem(what, "Write to another path, or delete those tags first."))

    def pass_on(self, record: SnapshotMetadataRecord, rests_on: int) -> dict[str, bytes]:
        """Make a record the next revision, and return the files that have to be there before it is committed."""
        revision, history = record.manifest.revision, record.manifest.history
        if not self.number:
            if revision.message:
                _name_feature(record)
            return {}
        self.check_replaceable_in(record.version)
        if rests_on:
            self.find(rests_on)
        files = {self.file_name(self.number): _encoded(self.summary_of(self.number))}
        is_columnar, ended = record.version in COLUMNAR_VERSIONS, []
        for kind in _LISTS:
            old, new = getattr(self.record.manifest, kind), getattr(record.manifest, kind)
            if len(old) > len(new) or any(a != b for a, b in zip(old, new, strict=False)):
                files[self.file_name(self.number, kind)] = _encoded(Manifest(**{kind: old}))
                ended.append(kind)
        if not is_columnar:
            return files
        history.CopyFrom(self._stored)
        history.fingerprint, history.metadata_bytes = "", 0
        for kind in ended:
            getattr(history, _LISTS[kind][0]).append(self.number)
        revision.number, revision.origin, revision.action = self.number + 1, self.origin, revision.action or "overwrite"
        if revision.action == "overwrite":
            _keep(history, self.number + 1, self.spared(self.kept))
            revision.has_backup = bool(history.also_kept)
        else:
            revision.has_backup = revision.action != "append" or self.record.manifest.revision.has_backup
        _name_feature(record)
        return files

    def spared(self, numbers: Iterable[int]) -> list[int]:
        """Those of some kept revisions that are tagged or open."""
        tagged = set(self.tags.values())
        return [number for number in numbers if number in tagged or self.is_held(number)]

    def with_tags(self, tags: dict[str, int]) -> SnapshotMetadataRecord:
        record = self._sealed()
        record.manifest.ClearField("build_seconds")  # No cache may evict it now.
        record.manifest.history.ClearField("tags")
        for name, number in tags.items():
            record.manifest.history.tags.add(name=name, number=number)
        return record

    def without(self, numbers: Iterable[int]) -> SnapshotMetadataRecord:
        record, gone = self._sealed(), set(numbers)
        first = max(self._first_kept, max(gone) + 1)
        _keep(record.manifest.history, first, [number for number in self.kept if number < first and number not in gone])
        return record


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", text) is not None


def _keep(history: snapshot_pb2.History, first: int, also: list[int]) -> None:
    history.first_kept, history.also_kept[:] = first, also
    for field, _ in _LISTS.values():
        stored = getattr(history, field)
        places = {bisect.bisect_left(stored, number) for number in also}
        stored[:] = [number for place, number in enumerate(stored) if number >= first or place in places]


def _name_feature(record: SnapshotMetadataRecord) -> None:
    if REVISIONS not in record.manifest.features.to_change:
        record.manifest.features.to_change.append(REVISIONS)


def change_history(storage: Storage, change: Callable[[History], SnapshotMetadataRecord | None]) -> None:
    """Swap in the record that `change` makes of the latest history, if it makes one. The caller holds the lock."""
    while (metadata := read_metadata(storage)) is not None:
        history = History.required(storage, metadata)
        check_changeable(history.record.manifest.features, storage.root)
        if (record := change(history)) is None:
            return
        _name_feature(record)
        storage.check_can_swap()
        with contextlib.suppress(FileChanged):
            return storage.swap(METADATA_NAME, metadata, encode_metadata(record), {})
    raise SnapshotNotFoundError(f"The snapshot at {storage.root} has just been removed.")


def _encoded(message: Message) -> bytes:
    body = message.SerializeToString()
    return body + checksum(body).to_bytes(4, "little")


def _read(storage: Storage, name: str, kind: type[M]) -> M:
    where = storage.describe(name)
    if (data := storage.read_small(name, MAX_METADATA_BYTES)) is None:
        raise incomplete(where, "is missing, and an earlier revision needs it")
    refuse_lfs_pointer(where, data)
    try:
        if data[-4:] != checksum(data[:-4]).to_bytes(4, "little"):
            raise Malformed("its checksum is wrong")
        message = wire.parse(kind, data[:-4])
        if isinstance(message, Manifest) and not all(stays_inside(shard.name) for shard in message.shards):
            raise Malformed("it lists a shard outside the snapshot")
    except Malformed as error:
        raise corrupt(where, 0, error) from None
    return message


def _files_in(storage: Storage, folder: str) -> dict[str, Entry]:
    return {f"{folder}/{name}": entry for name, entry in storage.list(folder).items() if not entry.is_folder}


def _is_held(storage: Storage, shards: Sequence[Shard], number: int) -> bool:
    return bool(shards) and storage.is_held(shards[0].name, number)


def shards_in_use(storage: Storage) -> set[str]:
    """The names of the shards that kept revisions list. Raises SnapshotError if a file that tells is damaged."""
    return {shard.name for shard in History(storage, read_metadata(storage)).shards()}


class Unused:
    """What is left of the revisions that are no longer kept.

    `shards` and `files` may be removed, and `held` are shards that a reader may still need. The shards may be gone.
    """

    def __init__(self, storage: Storage) -> None:
        while True:
            self.history = history = History(storage, read_metadata(storage))
            self._listing = _files_in(storage, HISTORY_FOLDER)
            try:
                self.in_use = {shard.name for shard in history.shards()}
            except SnapshotError:
                if read_metadata(storage) == history.metadata:
                    raise
            # So no file in the listing is of a revision that is later than the metadata's.
            if not (self._listing or history.number) or read_metadata(storage) == history.metadata:
                break
        needed, pending = history.files(), history.file_name(history.number, "") if history.number else "/"
        found = {name: match for name in sorted(self._listing) if (match := _FILE.fullmatch(name.rpartition("/")[2]))}
        self.files = [name for name in found if name not in needed and not name.startswith(pending)]
        self.held: set[str] = set()
        lists: dict[str, Sequence[Shard]] = {}
        for name in found:
            if name.endswith(".shards") and not name.startswith(pending):
                with contextlib.suppress(SnapshotError):  # Its shards then count as those of a dead writer.
                    lists[name] = _read(storage, name, Manifest).shards
        holders, spared = list(lists), set()
        for name in self.files if storage.can_lock else ():
            # With no stored list after it, a revision's is the start of the latest's.
            place = bisect.bisect(holders, name)
            holder = holders[place] if place < len(holders) else ""
            shards = lists.get(holder, history.record.manifest.shards)
            if name.endswith(".revision") and _is_held(storage, shards, int(found[name][2])):
                spared |= {name, holder}
                self.held.update(shard.name for shard in shards)
        self.files = sorted(set(self.files) - spared, key=lambda name: name.endswith(".shards"))
        self.shards = {shard.name for own in lists.values() for shard in own} - self.in_use - self.held

    def unfinished(self) -> dict[str, Entry]:
        """What commits have left in the history's folder, or are still writing."""
        history = self.history
        found = {name: entry for name, entry in self._listing.items() if name.endswith(".partial")}
        backups = _files_in(history.storage, BACKUP_FOLDER)
        backups.pop(backup_name(history.record, history.metadata or b""), None)
        # A commit that has just arrived has another backup.
        is_current = not backups or read_metadata(history.storage) == history.metadata
        ours = [name for name in backups if is_current and _BACKUP.match(name.rpartition("/")[2])]
        return found | {name: backups[name] for name in ours}


def remove_unused(storage: Storage) -> None:
    """The one place that removes the files of revisions."""
    unused = Unused(storage)
    # Only sound metadata of a known kind can tell what is kept.
    if (metadata := unused.history.metadata) and (record := record_in(storage, metadata)):
        check_changeable(record.manifest.features, storage.root)
        remove_files(storage, [*sorted(unused.shards), *unused.files])


def backup_name(record: SnapshotMetadataRecord, metadata: bytes) -> str:
    revision = record.manifest.revision
    fingerprint = record.manifest.history.fingerprint or fingerprint_of(metadata)
    return f"{BACKUP_FOLDER}/{revision.origin}-{revision.number:08d}-{fingerprint}.metadata"


def backups_in(storage: Storage) -> list[str]:
    """The latest comes last."""
    return sorted(name for name in _files_in(storage, BACKUP_FOLDER) if _BACKUP.fullmatch(name.rpartition("/")[2]))


def settle_backups(storage: Storage, record: SnapshotMetadataRecord, metadata: bytes) -> None:
    """For whoever has committed this record: leave only its backup, and those of later commits."""
    own, revision, found = backup_name(record, metadata), record.manifest.revision, backups_in(storage)
    # Without locks, another may have taken it for a dead writer's.
    if revision.has_backup and own not in found and read_metadata(storage) == metadata:
        storage.publish({own: metadata})
    same_history, first_later = (
        f"{BACKUP_FOLDER}/{revision.origin}-{end}" for end in ("", f"{revision.number + 1:08d}")
    )
    # Those that follow a first revision are named after it.
    later = f"{BACKUP_FOLDER}/{fingerprint_of(metadata)}"
    names = (name for name in found if name != own and not name.startswith(later))
    remove_files(storage, [name for name in names if not name.startswith(same_history) or name < first_later])
