"""One shuffled epoch of each task, on one rank, from us and from each peer.

`tokens` yields pairs of sequences and texts, `packed` dicts of rows, and `jpegs` pairs of images and labels.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import snapshot_io as sio
from benchmarks.data import Element, groups
from benchmarks.suites import OURS

OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "LITDATA_DISABLE_VERSION_CHECK")
SEQUENCES, ROWS, IMAGES = 256, 32, 64  # In a batch.
ROW_LENGTH, WEIGHTS, CROP = 1024, [2 / 3, 1 / 3], 160


class Rank(NamedTuple):
    number: int
    total: int
    threads: int


def decoded(jpeg: bytes, rng: np.random.Generator) -> np.ndarray:
    image = Image.open(io.BytesIO(jpeg)).crop((0, 0, CROP, CROP))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image)


def _stacked(elements: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, np.ndarray]:
    images, labels = zip(*elements, strict=True)
    return np.stack(images), np.array(labels)


def _joined(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(sequences), np.array([len(sequence) for sequence in sequences])


def _packed(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Packing for the peers, a batch of values and lengths at a time."""
    rest = np.empty((2, 0), np.int32)
    for values, lengths in batches:
        starts = (lengths.cumsum() - lengths).astype(np.int32)
        rest = np.concatenate([rest, [values, np.arange(len(values), dtype=np.int32) - starts.repeat(lengths)]], axis=1)
        while rest.shape[1] >= ROWS * ROW_LENGTH:
            ids, positions = rest[:, : ROWS * ROW_LENGTH].reshape(2, ROWS, ROW_LENGTH)
            begins = positions == 0
            begins[:, 0] = True
            yield {"ids": ids, "positions": positions, "segment_ids": begins.cumsum(axis=1, dtype=np.int32)}
            rest = rest[:, ROWS * ROW_LENGTH :]


class Ours:
    def write(self, path: Path, elements: list[Element]) -> None:
        sio.write(path, elements)

    def _loader(self, snap: sio.Snapshot, size: int, rank: Rank, **options: Any) -> sio.Loader:
        return sio.Loader(snap, size, True, rank=rank.number, world_size=rank.total, threads=rank.threads, **options)

    def tokens(self, path: Path, rank: Rank) -> Iterator[Any]:
        for batch in self._loader(sio.open(path / "tokens"), SEQUENCES, rank):
            yield batch["ids"], batch["text"]

    def packed(self, path: Path, rank: Rank) -> Iterable[Any]:
        sources = [sio.open(path / name, threads=rank.threads) for name in ("large", "small")]
        return self._loader(sio.mix(sources, WEIGHTS).pack("ids", ROW_LENGTH), ROWS, rank)

    def jpegs(self, path: Path, rank: Rank) -> Iterable[Any]:
        def transform(element: Element, rng: np.random.Generator) -> Any:
            return decoded(element["jpeg"], rng), element["label"]

        return self._loader(sio.open(path / "jpegs"), IMAGES, rank, transform=transform)


class Grain:
    def write(self, path: Path, elements: list[Element]) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(path), "group_size:1")
        for element in elements:
            writer.write(pickle.dumps(element, protocol=5))
        writer.close()

    def _shuffled(self, path: Path, rank: Rank) -> Any:
        import grain

        source = grain.sources.ArrayRecordDataSource(str(path), {"index_storage_option": "in_memory"})
        return grain.MapDataset.source(source).seed(0).shuffle()[rank.number :: rank.total]

    def _batches(self, records: Any, size: int, make: Callable[[list[Element]], Any], rank: Rank) -> Iterable[Any]:
        """Unpickling in the batch's function spares a step of the pipeline for each element."""
        import grain

        batches = records.batch(size, batch_fn=lambda some: make(list(map(pickle.loads, some))))
        threads = rank.threads if rank.threads > 1 else 0
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))

    def tokens(self, path: Path, rank: Rank) -> Iterable[Any]:
        return self._batches(self._shuffled(path / "tokens", rank), SEQUENCES, _columns, rank)

    def packed(self, path: Path, rank: Rank) -> Iterable[Any]:
        import grain

        mixed = grain.MapDataset.mix([self._shuffled(path / name, rank) for name in ("large", "small")], WEIGHTS)
        return _packed(self._batches(mixed, SEQUENCES, lambda some: _joined([each["ids"] for each in some]), rank))

    def jpegs(self, path: Path, rank: Rank) -> Iterable[Any]:
        rng, records = np.random.default_rng(0), self._shuffled(path / "jpegs", rank)
        return self._batches(
            records, IMAGES, lambda some: _stacked([(decoded(e["jpeg"], rng), e["label"]) for e in some]), rank
        )


def _columns(elements: list[Element]) -> Any:
    return [each["ids"] for each in elements], [each["text"] for each in elements]


class LitData:
    def write(self, path: Path, elements: list[Element]) -> None:
        from litdata.streaming import Cache

        # This is the writer inside litdata.optimize, without the seconds that its processes take to start.
        path.mkdir()
        cache = Cache(str(path), chunk_bytes="8MB")
        for index, element in enumerate(elements):
            cache[index] = element
        cache.done()
        cache.merge()

    def _shuffled(self, path: Path, rank: Rank) -> Any:
        from litdata import StreamingDataset
        from litdata.utilities.env import _DistributedEnv

        # By default, a rank whose share begins inside a chunk decodes each element many times.
        dataset = StreamingDataset(str(path), shuffle=True, drop_last=False, batch_decode="all")
        dataset.distributed_env = _DistributedEnv(rank.total, rank.number, 1)
        return dataset

    def tokens(self, path: Path, rank: Rank) -> Iterable[Any]:
        return map(_columns, groups(_once(self._shuffled(path / "tokens", rank)), SEQUENCES))

    def packed(self, path: Path, rank: Rank) -> Iterable[Any]:
        from litdata import CombinedStreamingDataset

        sources = [self._shuffled(path / name, rank) for name in ("large", "small")]
        mixed = CombinedStreamingDataset(sources, weights=WEIGHTS, iterate_over_all=False)
        return _packed(map(_joined, groups((element["ids"] for element in mixed), SEQUENCES)))

    def jpegs(self, path: Path, rank: Rank) -> Iterable[Any]:
        rng, elements = np.random.default_rng(0), self._shuffled(path / "jpegs", rank)
        return map(_stacked, groups(((decoded(e["jpeg"], rng), e["label"]) for e in elements), IMAGES))


def _once(elements: Iterable[Any]) -> Iterator[Any]:
    """A StreamingDataset is its own iterator, and starts again whenever it is asked for one."""
    for element in elements:  # noqa: UP028
        yield element


class HuggingFace:
    def write(self, path: Path, elements: list[Element]) -> None:
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_list(elements).save_to_disk(str(path))

    def _shuffled(self, path: Path) -> Any:
        import datasets

        return datasets.load_from_disk(str(path)).shuffle(seed=0, keep_in_memory=True)

    def _tables(self, dataset: Any, size: int, rank: Rank) -> Iterable[Any]:
        return dataset.shard(rank.total, rank.number, keep_in_memory=True).with_format("arrow").iter(size)

    def tokens(self, path: Path, rank: Rank) -> Iterator[Any]:
        for table in self._tables(self._shuffled(path / "tokens"), SEQUENCES, rank):
            ids = table["ids"].combine_chunks()
            yield sio.Ragged(ids.values.to_numpy(), ids.offsets.to_numpy()), table["text"].to_pylist()

    def packed(self, path: Path, rank: Rank) -> Iterable[Any]:
        import datasets

        sources = [self._shuffled(path / name) for name in ("large", "small")]
        mixed = datasets.interleave_datasets(sources, WEIGHTS, seed=0)
        columns = (table["ids"].combine_chunks() for table in self._tables(mixed, SEQUENCES, rank))
        return _packed((ids.values.to_numpy(), np.diff(ids.offsets)) for ids in columns)

    def jpegs(self, path: Path, rank: Rank) -> Iterator[Any]:
        rng = np.random.default_rng(0)
        for table in self._tables(self._shuffled(path / "jpegs"), IMAGES, rank):
            yield np.stack([decoded(jpeg, rng) for jpeg in table["jpeg"].to_pylist()]), table["label"].to_numpy()


LOADERS: dict[str, Any] = {OURS: Ours(), "Grain": Grain(), "LitData": LitData(), "Hugging Face": HuggingFace()}


def go_offline() -> None:
    os.environ.update(dict.fromkeys(OFFLINE, "1"))
