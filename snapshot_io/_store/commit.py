"""A writer's claim on a path, from taking the lock to publishing its metadata or giving up.

The arrival of the metadata commits a snapshot. One rule keeps data safe whatever fails, and whenever: a run is removed
only if its metadata is not there and can't arrive any more. Whatever is kept in doubt, `prune` finds later.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence

from snapshot_io._errors import SnapshotError, SnapshotExistsError
from snapshot_io._limits import MAX_METADATA_BYTES
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import FileChanged, Storage
from snapshot_io._store.metadata import METADATA_NAME, decode_metadata, read_metadata
from snapshot_io._store.pending import Pending
from snapshot_io._store.runs import PENDING_NAME, new_run_id, remove_files, remove_run

# From a snapshot's metadata to the files, by name, that repeat parts of it for other readers.
SideFiles = Callable[[bytes], dict[str, bytes]]


def _release_in(process: int, release: Callable[[], None]) -> None:
    if process == os.getpid():
        release()


class Commit:
    """Holds the path's lock, where the storage has locks. `previous` is the metadata that it found there."""

    def __init__(self, storage: Storage, side_files_of: SideFiles) -> None:
        self.storage = storage
        self.run_id = new_run_id()
        self._side_files_of = side_files_of
        self._process = os.getpid()
        self._sent: bytes | None = None
        self._last_shard: Shard | None = None
        self._may_land_late = False
        self.release = weakref.finalize(self, _release_in, self._process, storage.lock())
        try:
            self.previous = read_metadata(storage)
        except BaseException:
            self.release()
            raise

    def mark_pending(self, pending: Pending) -> None:
        pending.write(self.storage, self.run_id)

    def publish(self, metadata: bytes, shards: Sequence[Shard], previous_files: Iterable[str]) -> None:
        """Commit the metadata, which lists `shards`, all of them durable. Then remove what nothing lists any more."""
        side_files = self._side_files_of(metadata)
        kept = {shard.name for shard in shards} | set(side_files)
        replaced = [name for name in previous_files if name not in kept]
        self._last_shard = shards[-1] if shards and shards[-1].name.startswith(self.run_id) else None
        self._swap(metadata, side_files)
        # What can't be removed now does no harm.
        with contextlib.suppress(OSError):
            self.storage.remove(f"{self.run_id}/{PENDING_NAME}")
            remove_run(self.storage, self.run_id, keep=kept)
            remove_files(self.storage, replaced)
        # Side files lie beside the metadata, and shards lie in folders.
        if side_files or any("/" not in name for name in replaced):
            try:
                self._settle_side_files()
            except OSError as error:
                raise OSError(
                    f"{error} The snapshot is committed, but TensorFlow may not load it. `snapshot-io verify` tells."
                ) from error

    def _swap(self, metadata: bytes, side_files: dict[str, bytes]) -> None:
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
                    raise SnapshotExistsError(
                        f"Another writer has committed to {storage.root} during this write, so this one is not "
                        "part of the snapshot. Open what is there, or write again."
                    ) from None
        except OSError as error:
            if isinstance(error, SnapshotError) or not self._may_land_late:
                raise
            raise type(error)(
                f"{error} The commit may have arrived all the same, so its files are kept. "
                f"Open {storage.root} to see, before you write again."
            ) from error

    def _is_committed(self) -> bool:
        present = read_metadata(self.storage)
        if present is None or present == self._sent:
            return present is not None
        try:
            record = decode_metadata(present, METADATA_NAME)
        except SnapshotError:
            return False
        return any(shard == self._last_shard for shard in record.manifest.shards)

    def _settle_side_files(self) -> None:
        """Make them match the snapshot that is there, which with no lock may be a later writer's by now."""
        storage = self.storage
        metadata = read_metadata(storage)
        while metadata is not None:
            is_settled = True
            for name, data in self._side_files_of(metadata).items():
                present = storage.read_small(name, MAX_METADATA_BYTES)
                # In this order, a later writer either shows in the metadata or makes the swap fail.
                if present != data and read_metadata(storage) == metadata:
                    try:
                        storage.swap(name, present, data, {})
                    except FileChanged:
                        is_settled = storage.read_small(name, MAX_METADATA_BYTES) == present
            latest = read_metadata(storage)
            if is_settled and latest == metadata:
                return
            metadata = latest

    def abandon(self, keep_run: Callable[[], bool]) -> None:
        """Publish nothing more, and remove the run unless it may be committed or `keep_run()` is true."""
        if self._process != os.getpid() or not self.release.alive:
            return
        try:
            with contextlib.suppress(OSError):
                if self._sent is not None and self._is_committed():
                    self._settle_side_files()
                elif not self._may_land_late and not keep_run():
                    remove_run(self.storage, self.run_id)
        finally:
            self.release()
