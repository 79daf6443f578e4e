"""Files of noise to read ranges of, and a way to tell whether the downloader or the store's own client got them."""

import random

from snapshot_io._storage.base import FileRange


class Files:
    """Those of a folder. Their ranges lie so far apart that each takes a request of its own."""

    def __init__(self, folder, names=("a", "b c/d+é=%41"), count=4):
        self.data = {name: random.Random(name).randbytes(count * 10_000) for name in names}
        self.ranges = [FileRange(name, count * 10_000, 10_000 * n + 1, 100) for name in names for n in range(count)]
        for name, data in self.data.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def check(self, storage, ranges=None):
        ranges = self.ranges if ranges is None else ranges
        expected = [self.data[name][offset : offset + size] for name, _, offset, size in ranges]
        assert list(map(bytes, storage.read_ranges(ranges))) == expected


def watch_own_client(monkeypatch):
    """A list that gets each part that is left to the store's own client."""
    from snapshot_io._storage import remote

    left, read = [], remote._read_parts
    monkeypatch.setattr(remote, "_read_parts", lambda parts, *rest: left.extend(parts) or read(parts, *rest))
    return left
