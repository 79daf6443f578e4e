"""Windows of recordings beside h5py, which has them in chunks of about a window, compressed with lzf."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks.data import Element, photos
from benchmarks.method import TAKE, Session, drain, on_new_indices, size_of
from benchmarks.suites import OURS

ONE, BATCH, EPOCH, SIZE = "one window", "batch of windows", "shuffled windows", "size of recordings in bytes"
H5PY = "h5py"
WORKLOADS = ("audio", "float audio", "camera episodes", "state episodes")
_RATE = 16_000


def _speech(random: np.random.Generator, seconds: int) -> np.ndarray:
    """Syllables of a few harmonics whose pitch glides, with pauses between them, over a floor of noise."""
    times = np.arange(seconds * _RATE, dtype=np.float32)

    def drifting(per_second: int, low: float, high: float) -> np.ndarray:
        knots = np.linspace(0, len(times), seconds * per_second)
        return np.interp(times, knots, random.uniform(low, high, len(knots))).astype(np.float32)

    phase = (2 * np.pi * (drifting(3, 90, 250).cumsum(dtype=float) / _RATE % 1)).astype(np.float32)
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3, 5, 8))
    noise = 20 * random.standard_normal(len(times), np.float32)
    return (5000 * np.maximum(drifting(5, -0.5, 1), 0) * voice + noise).astype(np.int16)


def _episode(random: np.random.Generator, photo: np.ndarray | None) -> Element:
    """An arm's joints and commands, and with a photo the view of a camera that pans over it."""
    steps = int(random.integers(200, 400))
    action = random.normal(0, 0.02, (steps, 7)).astype(np.float32)
    episode = {"state": np.hstack([action.cumsum(axis=0), action * 30]), "action": action}
    if photo is not None:
        corners = random.integers(100, 250, 2) + random.integers(-1, 2, (steps, 2)).cumsum(axis=0)
        episode["image"] = np.stack([photo[y : y + 64, x : x + 64] for y, x in corners.tolist()])
    return episode


def _workloads(scale: float) -> Iterator[tuple[int, list[Element]]]:
    """The length of a window, and the recordings."""
    random, pictures = np.random.default_rng(0), photos()
    speech = [_speech(random, max(10, round(375 * scale))) for _ in range(4)]
    yield 2 * _RATE, [{"samples": np.concatenate(speech[own : own + 2])} for own in (0, 2)]
    yield 2 * _RATE, [{"samples": own / np.float32(2**15)} for own in speech]
    yield 16, [_episode(random, pictures[number % 2]) for number in range(max(2, round(30 * scale)))]
    yield 16, [_episode(random, None) for _ in range(max(2, round(2000 * scale)))]


class _Hdf5:
    """A dataset for each field, which has all the recordings end to end and is kept open."""

    def __init__(self, path: Any, recordings: list[Element], length: int, shuffle: bool) -> None:
        import h5py

        with h5py.File(path, "w") as file:
            for key in recordings[0]:
                data = np.concatenate([recording[key] for recording in recordings])
                file.create_dataset(
                    key, data=data, chunks=(length, *data.shape[1:]), compression="lzf", shuffle=shuffle
                )
        self.file = h5py.File(path)
        self._datasets = list(self.file.items())
        self._length = length

    def one(self, start: int) -> Element:
        return {key: dataset[start : start + self._length] for key, dataset in self._datasets}

    def take(self, starts: list[int]) -> Element:
        return {key: np.stack([data[own : own + self._length] for own in starts]) for key, data in self._datasets}


def windows(session: Session) -> None:
    for name, (length, recordings) in zip(WORKLOADS, _workloads(session.scale), strict=True):
        keys, folder = list(recordings[0]), session.path("hdf5")
        view = sio.write(session.path(OURS), recordings).windows(length, *keys)
        folder.mkdir()
        # With and without its filter that shuffles bytes. The quicker one counts.
        peers = {f"{H5PY} {way}": _Hdf5(folder / str(way), recordings, length, way) for way in (False, True)}
        smallest = min(file.stat().st_size for file in folder.iterdir())
        session.record(SIZE, name, {OURS: size_of(session.path(OURS)), H5PY: smallest})

        indices = np.random.default_rng(1).integers(len(view), size=(2, session.repeats, 2, TAKE))
        firsts = np.cumsum([len(recording[keys[0]]) - length + 1 for recording in recordings])
        starts = indices + (length - 1) * firsts.searchsorted(indices, "right")
        for peer in peers.values():
            ours, theirs = view.take(indices[0, 0, 0, :20]), peer.take(starts[0, 0, 0, :20].tolist())
            assert all(np.array_equal(ours[key], theirs[key]) for key in keys)

        singles = {OURS: on_new_indices(view.__getitem__, indices[0].reshape(-1, 2 * TAKE).tolist())}
        batches = {OURS: on_new_indices(view.take, indices[1])}
        for who, peer in peers.items():
            singles[who] = on_new_indices(peer.one, starts[0].reshape(-1, 2 * TAKE).tolist())
            batches[who] = on_new_indices(peer.take, starts[1].tolist())
        for measure, runs in [(ONE, singles), (BATCH, batches)]:
            session.race(measure, name, 2 * TAKE, runs)
            rates = session.results[measure][name]
            rates[H5PY] = max(map(rates.pop, peers))
        count = min(len(view), 2**27 // sum(value.nbytes for value in view[0].values()))
        session.race(BATCH, name, count, {EPOCH: partial(_start_of_epoch, view, count)})
        for peer in peers.values():
            peer.file.close()
        session.clear()


def _start_of_epoch(view: sio.Snapshot, count: int) -> None:
    drain(view.shuffle(0)[:count].batches(TAKE))
