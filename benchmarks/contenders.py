"""Ourselves and each peer behind one interface. Writes start from dicts, and reads end in numpy arrays.

The peers that store opaque records are given pickled dicts, their quickest ordinary encoding.
"""

import itertools
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks.data import Element, Workload

Batch = dict[str, Any]

THREADS = 2


def ahead(work: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """`work` on each item, on other threads, with as many under way as our own reader and writer have."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Contender:
    """A subclass has those of `batches`, `elements` and `getter` that its library offers."""

    def __init__(self, name: str, workload: Workload, **options: Any) -> None:
        self.name = name
        self.workload = workload
        self.options = options

    def write(self, path: Path) -> None:
        raise NotImplementedError

    def unbatch(self, batch: Batch) -> Iterator[Element]:
        """For the check alone, outside the timing."""
        columns = {
            key: np.split(column[0], column[1][1:-1]) if isinstance(column, tuple) else column
            for key, column in batch.items()
        }
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


class Ours(Contender):
    def write(self, path: Path) -> None:
        sio.write(path, iter(self.workload.elements), **self.options)

    def open(self, path: Path) -> sio.Snapshot:
        return sio.open(path, threads=self.options.get("threads"))

    def batches(self, path: Path, size: int) -> Iterable[Batch]:
        return self.open(path).batches(size)

    def elements(self, path: Path) -> Iterable[Element]:
        return self.open(path)

    def getter(self, path: Path) -> Callable[[int], Element]:
        return self.open(path).__getitem__


class TensorFlow(Contender):
    def write(self, path: Path) -> None:
        import tensorflow as tf

        signature = {
            key: tf.TensorSpec((None,) if shape is None else shape, tf.string if dtype is bytes else dtype)
            for key, (dtype, shape) in self.workload.fields.items()
        }
        dataset = tf.data.Dataset.from_generator(lambda: iter(self.workload.elements), output_signature=signature)
        dataset.save(str(path), **self.options)

    def save_again(self, source: Path, path: Path) -> None:
        """Files of TensorFlow's own making, far sooner than from a generator."""
        import tensorflow as tf

        tf.data.Dataset.load(str(source), **self.options).save(str(path), **self.options)

    def batches(self, path: Path, size: int) -> Iterable[Batch]:
        import tensorflow as tf

        dataset = tf.data.Dataset.load(str(path), **self.options)
        varies = any(shape is None for _, shape in self.workload.fields.values())
        batched = dataset.padded_batch(size, padding_values={"ids": -1, "text": b""}) if varies else dataset.batch(size)
        return batched.prefetch(2).as_numpy_iterator()

    def unbatch(self, batch: Batch) -> Iterator[Element]:
        return super().unbatch(batch | {"ids": [row[row >= 0] for row in batch["ids"]]} if "ids" in batch else batch)


class Arrow(Contender):
    def record_batches(self) -> Iterator[Any]:
        import pyarrow as pa

        elements, size = iter(self.workload.elements), self.workload.per_mebibyte
        while group := list(itertools.islice(elements, size)):
            columns = {}
            for key, (dtype, shape) in self.workload.fields.items():
                values = [element[key] for element in group]
                if dtype is bytes:
                    columns[key] = pa.array(values, pa.binary())
                elif shape is None:
                    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
                    columns[key] = pa.ListArray.from_arrays(offsets, np.concatenate(values))
                elif shape:
                    columns[key] = pa.FixedSizeListArray.from_arrays(np.concatenate(values).reshape(-1), values[0].size)
                else:
                    columns[key] = pa.array(np.array(values, dtype))
            yield pa.record_batch(columns)

    def peeked(self) -> tuple[Any, Iterator[Any]]:
        batches = self.record_batches()
        first = next(batches)
        return first.schema, itertools.chain([first], batches)

    def to_numpy(self, batch: Any) -> Batch:
        columns = {}
        for (key, (_, shape)), column in zip(self.workload.fields.items(), batch.columns, strict=True):
            if shape is None:
                offsets = column.offsets.to_numpy()
                columns[key] = column.flatten().to_numpy(), offsets - offsets[0]
            elif shape:
                columns[key] = column.flatten().to_numpy().reshape(-1, *shape)
            else:
                columns[key] = column.to_numpy(zero_copy_only=False)
        return columns

    def write(self, path: Path) -> None:
        import pyarrow as pa

        path.mkdir()
        schema, batches = self.peeked()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=True)
        # A second thread compresses and writes while this one builds the next batches.
        with pa.ipc.new_file(str(path / "data"), schema, options=options) as writer:
            for _ in ahead(writer.write_batch, batches, threads=1):
                pass

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        import pyarrow as pa

        own = threading.local()

        def open_reader() -> Any:
            # Each thread decodes whole batches, which is quicker than Arrow's threads within one.
            return pa.ipc.open_file(pa.memory_map(str(path / "data")), options=pa.ipc.IpcReadOptions(use_threads=False))

        def decode(number: int) -> Batch:
            if not hasattr(own, "reader"):
                own.reader = open_reader()
            return self.to_numpy(own.reader.get_batch(number))

        return ahead(decode, range(open_reader().num_record_batches), THREADS)


class Parquet(Arrow):
    def write(self, path: Path) -> None:
        import pyarrow.parquet as pq

        path.mkdir()
        schema, batches = self.peeked()
        floats = [
            f"{key}.list.element" if shape != () else key
            for key, (dtype, shape) in self.workload.fields.items()
            if dtype is not bytes and dtype.kind == "f"
        ]
        options = {"compression": "zstd", "use_dictionary": False, "use_byte_stream_split": floats}
        with pq.ParquetWriter(path / "data", schema, **options) as writer:
            for _ in ahead(writer.write_batch, batches, threads=1):
                pass

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        import pyarrow.parquet as pq

        own = threading.local()

        def decode(number: int) -> Batch:
            if not hasattr(own, "file"):
                own.file = pq.ParquetFile(path / "data", memory_map=True)
            (batch,) = own.file.read_row_group(number, use_threads=False).combine_chunks().to_batches()
            return self.to_numpy(batch)

        return ahead(decode, range(pq.ParquetFile(path / "data").num_row_groups), THREADS)


class Lance(Arrow):
    def write(self, path: Path) -> None:
        import lance
        import pyarrow as pa

        lance.write_dataset(pa.RecordBatchReader.from_batches(*self.peeked()), str(path))

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        import lance

        return map(self.to_numpy, lance.dataset(str(path)).to_batches(batch_size=size))

    def getter(self, path: Path) -> Callable[[int], Element]:
        import lance

        dataset = lance.dataset(str(path))

        def get(index: int) -> Element:
            return {key: column[0] for key, column in self.to_numpy(dataset.take([index]).to_batches()[0]).items()}

        return get


class ArrayRecord(Contender):
    def write(self, path: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        path.mkdir()
        writer = ArrayRecordWriter(str(path / "data"), "group_size:1")
        for element in self.workload.elements:
            writer.write(pickle.dumps(element, protocol=5))
        writer.close()

    def elements(self, path: Path) -> Iterator[Element]:
        from array_record.python.array_record_module import ArrayRecordReader

        # Ranges are decoded on the library's threads, which is quicker than its one-by-one read().
        reader, step = ArrayRecordReader(str(path / "data")), 4 * self.workload.per_mebibyte
        count = reader.num_records()
        for start in range(0, count, step):
            yield from map(pickle.loads, reader.read(start, min(start + step, count)))

    def getter(self, path: Path) -> Callable[[int], Element]:
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(str(path / "data"), "readahead_buffer_size:0,max_parallelism:0")
        return lambda index: pickle.loads(reader.read([index])[0])


class LitData(Contender):
    def write(self, path: Path) -> None:
        from litdata.streaming import Cache

        # This is the writer inside litdata.optimize, without the seconds that its processes take to start.
        path.mkdir()
        cache = Cache(str(path), chunk_bytes="64MB")
        for index, element in enumerate(self.workload.elements):
            cache[index] = {key: int(v) if isinstance(v, np.integer) else v for key, v in element.items()}
        cache.done()
        cache.merge()

    def elements(self, path: Path) -> Iterable[Element]:
        from litdata import StreamingDataset

        return StreamingDataset(str(path))


class Granular(Contender):
    def write(self, path: Path) -> None:
        import granular

        kinds = {
            key: "bytes" if d is bytes else "i64" if shape == () else "array"
            for key, (d, shape) in self.workload.fields.items()
        }
        scalars = [key for key, kind in kinds.items() if kind == "i64"]
        with granular.DatasetWriter(path, kinds, granular.encoders) as writer:
            for index, element in enumerate(self.workload.elements):
                writer.append(
                    element | {key: int(element[key]) for key in scalars}, flush=not index % self.workload.per_mebibyte
                )

    def elements(self, path: Path) -> Iterable[Element]:
        return map(self.getter(path), range(len(self.workload.elements)))

    def getter(self, path: Path) -> Callable[[int], Element]:
        import granular

        return granular.DatasetReader(path, granular.decoders).__getitem__


class WebDataset(Contender):
    def write(self, path: Path) -> None:
        import webdataset

        path.mkdir()
        with webdataset.TarWriter(str(path / "data.tar")) as writer:
            for index, element in enumerate(self.workload.elements):
                writer.write({"__key__": str(index), "pyd": element})

    def elements(self, path: Path) -> Iterable[Element]:
        import webdataset

        return (pickle.loads(s["pyd"]) for s in webdataset.WebDataset(str(path / "data.tar"), shardshuffle=False))


class BareZstd:
    """The limit: level 1 on two threads, over columns that are already in memory, with no file and no checksum."""

    def __init__(self, workload: Workload) -> None:
        size, elements = workload.per_mebibyte, workload.elements
        self.columns = [
            b"".join(e[key] if dtype is bytes else np.asarray(e[key]).tobytes() for e in elements[at : at + size])
            for at in range(0, len(elements), size)
            for key, (dtype, _) in workload.fields.items()
        ]
        self.frames = self.compress()
        if list(self.decompress()) != self.columns:
            raise AssertionError("zstd gave other bytes back")

    def compress(self) -> list[bytes]:
        import zstandard

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda column: zstandard.compress(column, 1), self.columns))

    def decompress(self) -> Iterator[bytes]:
        import zstandard

        with ThreadPoolExecutor(2) as pool:
            yield from pool.map(zstandard.decompress, self.frames)
