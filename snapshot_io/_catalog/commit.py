"""A writer's claim on a path, from taking the lock to publishing its metadata or giving up.

The arrival of the metadata commits a snapshot. One rule keeps data safe whatever fails, and whenever: a shard is
removed only if no metadata that lists it is there or can still arrive. Whatever is kept in doubt, `prune` finds later.
Without locks `prune` can take a quiet writer for dead, so a commit looks for its shards before and after it arrives.
A tag or a prune swaps the metadata too. That makes no revision, so a commit that meets one takes it in and tries again.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, SnapshotError, SnapshotExistsError
from snapshot_io._base.limits import MAX_METADATA_BYTES
from snapshot_io._catalog.history import BACKUP_FOLDER, History, backup_name, remove_unused, settle_backups
from snapshot_io._catalog.metadata import COLUMNAR_VERSIONS, METADATA_NAME, encode_metadata, read_metadata, revision_id
from snapshot_io._catalog.runs import (
    RunListing,
    RunMarker,
    discard_run,
    new_run_id,
    read_run_marker,
    remove_run,
)
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import FileChanged, Storage, remove_files
from snapshot_io._storage.locks import all_writers_lock

# From a snapshot's metadata to the files, by name, that repeat parts of it for other readers.
_SideFiles = Callable[[bytes], dict[str, bytes]]


def _release_in(process: int, release: Callable[[], None]) -> None:
    if process == os.getpid():
        release()


class Commit:
    """One writer's claim on a path, with the lock if the storage has locks. `previous` is the metadata it found."""

    def __init__(self, storage: Storage, side_files_of: _SideFiles) -> None:
        self.storage = storage
        self.run_id = new_run_id()
        self.earlier_runs: list[str] = []  # Of the attempts that this one resumes, oldest first.
        self._side_files_of = side_files_of
        self._process = os.getpid()
        self._sent: bytes | None = None
        self._sent_number = 0
        self._history_files: list[str] = []
        self._may_land_late = False
        self.release = weakref.finalize(self, _release_in, self._process, storage.lock())
        try:
            self.previous = read_metadata(storage)
        except BaseException:
            self.release()
            raise

    def write_marker(self, marker: RunMarker) -> None:
        marker.write(self.storage, self.run_id)

    def take_over(self, marker: RunMarker) -> None:
        """Begin as the next attempt at an interrupted write, whose runs the marker names."""
        self.earlier_runs = [run_id for run_id, _ in marker.resumes]
        self.run_id = new_run_id(after=self.earlier_runs[-1])
        self.write_marker(marker)
        if read_run_marker(self.storage, self.earlier_runs[-1]) is None:
            raise SnapshotExistsError(f"Another writer has just ended the write to {self.storage.root}. Resume again.")

    def refuse_missing(self, shards: Sequence[Shard]) -> None:
        """Raise unless those of `shards` that no commit has listed yet are there."""
        listings = self._listings()
        lost = self._missing(shards, listings)
        # A resume that has won removes the marker, and any shards that it didn't take over.
        if (lost or not listings[self.run_id].has_marker) and self._is_overtaken():
            raise self.overtaken()
        if lost:
            raise self._incomplete(lost[0])

    def _is_overtaken(self) -> bool:
        return revision_id(read_metadata(self.storage)) != revision_id(self.previous)

    def _listings(self) -> dict[str, RunListing]:
        return {run_id: RunListing(self.storage, run_id) for run_id in (self.run_id, *self.earlier_runs)}

    @staticmethod
    def _missing(shards: Sequence[Shard], listings: dict[str, RunListing]) -> list[str]:
        found = ((shard, listings.get(shard.name.partition("/")[0])) for shard in shards)
        return [shard.name for shard, run in found if run and run.sizes.get(shard.name) != shard.stored_bytes]

    def _incomplete(self, name: str) -> IncompleteSnapshotError:
        what = f"{self.storage.describe(name)} is not there as it was written, so nothing is committed."
        advice = (
            "Write again. If `prune` took this writer for dead, give it more quiet hours. The workers of a transaction "
            "must all write to one shared file system or object store."
        )
        return IncompleteSnapshotError(Problem(what, advice))

    def overtaken(self) -> SnapshotExistsError:
        return SnapshotExistsError(
            f"Another writer has committed to {self.storage.root} during this write, so this one is not "
            "part of the snapshot. Open what is there, or write again."
        )

    def publish(self, record: SnapshotMetadataRecord, previous_files: Iterable[str] = (), rests_on: int = 0) -> bytes:
        """Commit the record, whose shards have passed `refuse_missing`, and remove what nothing lists any more.

        `previous_files` are those of a snapshot without revisions that it replaces. `rests_on` is the number of an
        earlier revision whose shards it lists. Returns the metadata.
        """
        while True:
            history = History(self.storage, self.previous)
            files = history.pass_on(record, rests_on)
            metadata = encode_metadata(record)
            side_files = {} if record.version in COLUMNAR_VERSIONS else self._side_files_of(metadata)
            if record.manifest.revision.has_backup:
                files[backup_name(record, metadata)] = metadata
            self._history_files += files
            if files:
                self.storage.publish(files)
            self._sent_number = max(1, record.manifest.revision.number)
            if self._swap(metadata, side_files):
                break
        shards = list(record.manifest.shards)
        kept = {shard.name for shard in shards} | set(side_files)
        replaced = [name for name in previous_files if name not in kept]
        lost = []
        # What can't be removed now does no harm.
        with contextlib.suppress(OSError, SnapshotError):
            listings = self._listings()
            if not (lost := self._missing(shards, listings)):
                for run_id, listing in listings.items():
                    remove_run(self.storage, run_id, keep=kept, listing=listing)
                remove_files(self.storage, replaced)
                settle_backups(self.storage, record, metadata)
                if history.number and record.manifest.revision.action in ("", "overwrite"):
                    remove_unused(self.storage)
        if lost and self._take_back(metadata):
            raise self._incomplete(lost[0])
        # Side files lie beside the metadata, and shards lie in folders.
        if side_files or any("/" not in name for name in replaced):
            try:
                self._update_side_files()
            except OSError as error:
                raise OSError(
                    f"{error} The snapshot is committed, but TensorFlow may not load it. `snapshot-io verify` tells."
                ) from error
        return metadata

    def _swap(self, metadata: bytes, side_files: dict[str, bytes]) -> bool:
        """False if a tag or a prune came first."""
        storage = self.storage
        self._may_land_late = storage.requests_can_land_late
        self._sent = metadata
        try:
            try:
                storage.swap(METADATA_NAME, self.previous, metadata, side_files)
            except FileChanged as changed:
                # If only the reply was lost, another writer may have appended to our snapshot by now.
                if not self._is_committed():
                    self._may_land_late = changed.may_still_land
                    present = read_metadata(storage)
                    if changed.may_still_land or present is None or revision_id(present) != revision_id(self.previous):
                        raise self.overtaken() from None
                    self.previous = present
                    return False
        except OSError as error:
            if isinstance(error, SnapshotError) or not self._may_land_late:
                raise
            what = f"{error} The commit may have arrived all the same, so its files are kept."
            raise type(error)(Problem(what, f"Open {storage.root} to see, before you write again.")) from error
        return True

    def _is_committed(self) -> bool:
        present, sent = read_metadata(self.storage), revision_id(self._sent)
        if revision_id(present) == sent:
            return True
        history = History(self.storage, present)
        if history.keeps(self._sent_number):
            return revision_id(history.metadata_of(self._sent_number)) == sent
        return any(shard.name.startswith(self.run_id) for shard in history.record.manifest.shards)

    def _take_back(self, metadata: bytes) -> bool:
        """Restore what the path held. False if a later writer has replaced this commit, and so removed its shards."""
        if read_metadata(self.storage) != metadata:
            return False
        if self.previous is None:
            self.storage.remove(METADATA_NAME)
            return True
        try:
            self.storage.swap(METADATA_NAME, metadata, self.previous, self._side_files_of(self.previous))
        except FileChanged:
            return False
        return True

    def _update_side_files(self) -> None:
        """Make them match the snapshot that is there, which with no lock may be a later writer's by now."""
        storage = self.storage
        metadata = read_metadata(storage)
        while metadata is not None:
            are_current = True
            for name, data in self._side_files_of(metadata).items():
                present = storage.read_small(name, MAX_METADATA_BYTES)
                # In this order, a later writer either shows in the metadata or makes the swap fail.
                if present != data and read_metadata(storage) == metadata:
                    try:
                        storage.swap(name, present, data, {})
                    except FileChanged:
                        are_current = storage.read_small(name, MAX_METADATA_BYTES) == present
            latest = read_metadata(storage)
            if are_current and latest == metadata:
                return
            metadata = latest

    def abandon(self, for_resuming: bool) -> None:
        """Publish nothing more, and remove the run unless it may be committed, or is wanted and fit for a resume."""
        if self._process != os.getpid() or not self.release.alive:
            return
        try:
            with contextlib.suppress(OSError, SnapshotError):
                if self._sent is not None and self._is_committed():
                    self._update_side_files()
                elif not self._may_land_late:
                    self._remove_history_files()
                    if not (for_resuming and self._can_be_resumed()):
                        discard_run(self.storage, self.run_id)
        finally:
            self.release()

    def _remove_history_files(self) -> None:
        """Without a lock, another writer may count on all but the backup, which it has written under the same names."""
        if names := self._history_files:
            is_alone = all_writers_lock(self.storage) and not self._is_overtaken()
            remove_files(self.storage, [name for name in names if is_alone or name.startswith(BACKUP_FOLDER)])

    def _can_be_resumed(self) -> bool:
        run = RunListing(self.storage, self.run_id)
        return bool(run.sizes or run.receipts) and not self._is_overtaken()
