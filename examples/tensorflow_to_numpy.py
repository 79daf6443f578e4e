"""Read a tf.data snapshot as numpy arrays: python tensorflow_to_numpy.py [PATH]

Reading needs no TensorFlow. With no PATH, TensorFlow first saves a small data set to read.
"""

import sys
import tempfile

import snapshot_io as sio


def save_with_tensorflow(path: str) -> str:
    import tensorflow as tf

    dataset = tf.data.Dataset.range(1000).map(lambda i: {"id": i, "digits": tf.strings.bytes_split(tf.as_string(i))})
    dataset.save(path, compression="GZIP")
    return path


with tempfile.TemporaryDirectory() as folder:
    snap = sio.open(sys.argv[1] if len(sys.argv) > 1 else save_with_tensorflow(f"{folder}/saved"))
    print(snap)
    print("The first batch:", next(snap.batches(4)))
    print("For fast reads and shuffles, convert it once:", sio.convert(snap, f"{folder}/converted.snap"))
