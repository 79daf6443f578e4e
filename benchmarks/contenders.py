"""Ourselves and each peer behind one interface. Writes start from dicts, and reads end in numpy arrays.

ArrayRecord stores opaque records, and is given pickled dicts, its quickest ordinary encoding.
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
from benchmarks.data import Batch, Element, Workload, groups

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
    """A subclass has those of `batches`, `elements`, `taker` and `getter` that its library offers."""

    takes_in_stored_order = False

    def __init__(self, name: str, workload: Workload, **options: Any) -> None:
        self.name = name
        self.workload = workload
        self.options = options

    def write(self, path: Path) -> None:
        raise NotImplementedError

    def comparable(self, batch: Batch) -> Batch:
        """For the check alone, outside the timing."""
        return batch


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

    def taker(self, path: Path) -> Callable[[np.ndarray], Batch]:
        return self.open(path).take


def _without_padding(batch: Batch) -> Batch:
    return batch | {"ids": [row[row >= 0] for row in batch["ids"]]} if "ids" in batch else batch


class OursPadded(Ours):
    """Beside TensorFlow, which pads vectors of varying length."""

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        for batch in super().batches(path, size):
            yield batch | {"ids": batch["ids"].to_padded(-1)} if "ids" in batch else batch

    comparable = staticmethod(_without_padding)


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

    comparable = staticmethod(_without_padding)


class Arrow(Contender):
    def record_batches(self) -> Iterator[Any]:
        import pyarrow as pa

        for group in groups(self.workload.elements, self.workload.per_mebibyte):
            columns = {}
            for key, column in self.workload.collate(group).items():
                dtype, shape = self.workload.fields[key]
                if dtype is bytes:
                    columns[key] = pa.array(column, pa.binary())
                elif shape is None:
                    columns[key] = pa.ListArray.from_arrays(column[1], column[0])
                elif shape:
                    # Arrow has no bfloat16.
                    values = column.view(np.uint16) if dtype.kind == "V" else column
                    columns[key] = pa.FixedSizeListArray.from_arrays(values.reshape(-1), column[0].size)
                else:
                    columns[key] = pa.array(column)
            yield pa.record_batch(columns)

    def peeked(self) -> tuple[Any, Iterator[Any]]:
        batches = self.record_batches()
        first = next(batches)
        return first.schema, itertools.chain([first], batches)

    def to_numpy(self, batch: Any) -> Batch:
        columns = {}
        for (key, (dtype, shape)), column in zip(self.workload.fields.items(), batch.columns, strict=True):
            if shape is None:
                offsets = column.offsets.to_numpy()
                columns[key] = column.flatten().to_numpy(), offsets - offsets[0]
            elif shape:
                columns[key] = column.flatten().to_numpy(zero_copy_only=False).view(dtype).reshape(-1, *shape)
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


class ArrowChat(Arrow):
    def record_batches(self) -> Iterator[Any]:
        import pyarrow as pa

        message = pa.struct({"role": pa.string(), "content": pa.string()})
        schema = pa.schema({"id": pa.int64(), "messages": pa.list_(message), "score": pa.float64()})
        for group in groups(self.workload.elements, self.workload.per_mebibyte):
            yield pa.RecordBatch.from_pylist(group, schema)

    def to_numpy(self, batch: Any) -> Any:
        """Making the dicts needs the GIL, so it is left to the thread that uses them."""
        return batch

    def elements(self, path: Path) -> Iterator[Element]:
        return itertools.chain.from_iterable(batch.to_pylist() for batch in self.batches(path, 0))


class Vortex(Arrow):
    """By default it works on the calling thread and one more, and a third makes it no quicker."""

    takes_in_stored_order = True  # It has no other way.

    def write(self, path: Path) -> None:
        import pyarrow as pa
        import vortex

        path.mkdir()
        vortex.io.write(pa.RecordBatchReader.from_batches(*self.peeked()), str(path / "data"))

    def open(self, path: Path) -> Any:
        import vortex

        return vortex.open(str(path / "data"), memory_map=True)

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        return map(self.to_numpy, self.open(path).to_arrow(batch_size=size))

    def taker(self, path: Path) -> Callable[[np.ndarray], Batch]:
        import pyarrow as pa
        import vortex

        file = self.open(path)

        def take(indices: np.ndarray) -> Batch:
            table = file.to_arrow(indices=vortex.array(pa.array(np.sort(indices).astype(np.uint64)))).read_all()
            return self.to_numpy(table.combine_chunks().to_batches()[0])

        return take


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
    takes_in_stored_order = True  # Another order takes it up to three times as long.

    def write(self, path: Path) -> None:
        import lance
        import pyarrow as pa

        lance.write_dataset(pa.RecordBatchReader.from_batches(*self.peeked()), str(path))

    def open(self, path: Path | str) -> Any:
        import lance

        return lance.dataset(str(path), **self.options)

    def batches(self, path: Path, size: int) -> Iterator[Batch]:
        return map(self.to_numpy, self.open(path).to_batches(batch_size=size))

    def getter(self, path: Path) -> Callable[[int], Element]:
        dataset = self.open(path)

        def get(index: int) -> Element:
            return {key: column[0] for key, column in self.to_numpy(dataset.take([index]).to_batches()[0]).items()}

        return get

    def taker(self, path: Path) -> Callable[[np.ndarray], Batch]:
        import pyarrow as pa

        dataset = self.open(path)

        def take(indices: np.ndarray) -> Batch:
            return self.to_numpy(dataset.take(pa.array(np.sort(indices))).combine_chunks().to_batches()[0])

        return take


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

    def taker(self, path: Path) -> Callable[[np.ndarray], Batch]:
        from array_record.python.array_record_module import ArrayRecordReader

        # A list of indices is decoded on the library's threads.
        reader = ArrayRecordReader(str(path / "data"), "readahead_buffer_size:0")
        return lambda indices: self.workload.collate([pickle.loads(data) for data in reader.read(indices.tolist())])
