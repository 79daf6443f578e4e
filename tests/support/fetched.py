"""Local snapshots that are read as a store's are: with no path to open, and only through `read_ranges`."""

from contextlib import contextmanager
from unittest import mock

from snapshot_io._formats.columnar.shard_files import ShardFiles
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._storage.local import LocalStorage


class Unreadable(InputFile):
    def __init__(self, size):
        self._size = size

    def size(self):
        return self._size

    def read(self, offset, size):
        raise AssertionError(f"{size} bytes at {offset} were read while decoding, and not planned")


@contextmanager
def fetched(only_planned=True):
    """Gives a list that gets the ranges of each call, and its `in_a_pass`. Open the snapshot inside."""
    calls = []

    def read_ranges(storage, ranges, in_a_pass=False):
        calls.append((ranges, in_a_pass))
        return Storage.read_ranges(storage, ranges)

    def open_shard(files, shard):
        return Unreadable(files._files[shard][1])

    with (
        mock.patch.multiple(LocalStorage, local_path=lambda *_: None, read_ranges=read_ranges, parallel_reads=2),
        mock.patch.object(ShardFiles, "open", open_shard if only_planned else ShardFiles.open),
    ):
        yield calls
