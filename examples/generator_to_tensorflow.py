"""Feed tf.data from a Python generator, by way of a snapshot that TensorFlow loads."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import snapshot_io as sio


def lines_of_this_file():
    for line in Path(__file__).read_text().splitlines():
        yield {"text": line, "word_lengths": np.array([len(word) for word in line.split()], np.int32)}


with tempfile.TemporaryDirectory() as folder:
    sio.write(folder, lines_of_this_file(), format="tensorflow")

    dataset = tf.data.Dataset.load(folder)
    print(int(dataset.cardinality()), "elements of", dataset.element_spec)
    print(next(iter(dataset.padded_batch(3)))["word_lengths"])
