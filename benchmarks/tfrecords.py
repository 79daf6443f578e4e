"""Converting a TFRecord file to a snapshot, beside TensorFlow only reading and parsing it."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import snapshot_io as sio
from benchmarks.data import Workload
from benchmarks.method import Session, drain
from benchmarks.suites import OURS, UNCOMPRESSED

MEASURE, PARSING = "TFRecord import", "parse_example"
_BATCH_SIZES = (64, 256, 1024, 8192)
_READ_BUFFERS = (256 << 10, 8 << 20)


def _as_stored(workload: Workload) -> Workload:
    """As an Example holds the elements: with integers in 64 bits, and the pixels of an image as bytes."""

    def stored(value: Any) -> Any:
        if isinstance(value, bytes):
            return value
        array = np.asarray(value)
        if array.dtype == np.uint8:
            return array.tobytes()
        return array.astype(np.int64) if array.dtype.kind == "i" else array

    return Workload(workload.name, [{key: stored(value) for key, value in e.items()} for e in workload.elements])


def _features(tf: Any, workload: Workload) -> dict[str, Any]:
    features = {}
    for key, (dtype, shape) in workload.fields.items():
        dtype = tf.string if dtype is bytes else tf.as_dtype(dtype)
        features[key] = tf.io.RaggedFeature(dtype) if shape is None else tf.io.FixedLenFeature(shape, dtype)
    return features


def _parsed(tf: Any, file: Path, features: dict[str, Any], batch_size: int, buffer_size: int) -> Any:
    records = tf.data.TFRecordDataset(str(file), buffer_size=buffer_size).batch(batch_size)
    parse = partial(tf.io.parse_example, features=features)
    return records.map(lambda batch: parse(batch), num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def _seconds(dataset: Any) -> float:
    start = time.perf_counter()
    drain(dataset)
    return time.perf_counter() - start


def imports(session: Session, workload: Workload) -> None:
    import tensorflow as tf

    workload = _as_stored(workload)
    folder = session.path(MEASURE)
    folder.mkdir()
    file, target = folder / "data.tfrecord", folder / "converted"
    sio.export(sio.write(folder / "source", workload.elements), file)
    workload.check(OURS, sio.convert(file, target))

    features = _features(tf, workload)
    datasets = [_parsed(tf, file, features, size, buffer) for size in _BATCH_SIZES for buffer in _READ_BUFFERS]
    best = min(datasets, key=lambda dataset: min(_seconds(dataset), _seconds(dataset)))

    def comparable(column: Any) -> Any:
        is_ragged = isinstance(column, tf.RaggedTensor)
        return (column.values.numpy(), column.row_splits.numpy()) if is_ragged else column.numpy()

    workload.check_batches(PARSING, ({key: comparable(column) for key, column in batch.items()} for batch in best))
    runs = {
        OURS: partial(sio.convert, file, target),
        UNCOMPRESSED: partial(sio.convert, file, target, compression="none"),
        PARSING: partial(drain, best),
    }
    session.race(MEASURE, workload.name, len(workload.elements), runs, lambda name: shutil.rmtree(target, True))
