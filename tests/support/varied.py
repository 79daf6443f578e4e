"""Elements with a field for each way of storing values. They are the same with every version of numpy."""

import hashlib
from pathlib import Path

import ml_dtypes
import numpy as np

import snapshot_io as sio
from snapshot_io._formats.columnar.frames import BLOCK
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, Stream, TensorMetadata
from tests.support.elements import shard_files
from tests.support.forging import frames_in

ENCODINGS_SAMPLE = Path(__file__).parents[1] / "data" / "samples" / "columnar-1002-encodings"
PHRASES_SAMPLE = ENCODINGS_SAMPLE.with_name("columnar-1002-phrases")
PATCHES_SAMPLE = ENCODINGS_SAMPLE.with_name("columnar-1002-patches")
SAMPLE_LENGTH = 600
EXPECTED = {
    "hashed": "raw",
    "time": "deltas",
    "tokens": "packed",
    "counts": "packed",
    "price": "decimals",
    "vector": "exponents",
    "image": "differences",
    "audio": "differences",
    "widened": "planes",
    "category": "zstd",
    "text": "dictionary",
}


def noise(name, dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype).reshape(shape)


def varied(count):
    times = np.datetime64("2026-01-01", "us") + (10**6 + noise("time", "u1", count).astype(int)).cumsum()
    tokens = (noise("tokens", "u2", count, 12) % 2000).astype(np.int32)
    tokens[::37, 0] = -100_000
    counts = np.where(
        noise("is counted", "u1", count, 8) < 2, noise("counts", "u2", count, 8), noise("few", "u1", count, 8) % 8
    )
    prices = noise("price", "u2", count, 2) / 100
    prices[::11, 0], prices[::50, 1] = np.nan, -0.0
    vectors = (noise("vector", "i4", count, 4) / 2**31).astype(np.float32)
    images = (noise("columns", "u1", count, 1, 16) + noise("grain", "u1", count, 6, 16) % 3).astype(np.uint8)
    audio = (noise("audio", "i1", count * 16) // 8).cumsum().astype(np.int16).reshape(count, 16)
    widened = (noise("widened", "i2", count, 8) / 2**15).astype(ml_dtypes.bfloat16).astype(np.float32)
    categories = noise("categories", "u8", 3)[noise("category", "u1", count) % 3]
    phrases = [phrase.tobytes().hex() + " é " for phrase in noise("phrases", "u1", 100, 16)]
    picks = noise("text", "u1", count, 16) % 100
    hashes = noise("hashed", "u8", count)
    return [
        {
            "hashed": hashes[i],
            "time": times[i],
            "tokens": tokens[i, : i % 13],
            "counts": counts[i],
            "price": prices[i],
            "vector": vectors[i],
            "image": images[i],
            "audio": audio[i],
            "widened": widened[i],
            "category": categories[i],
            "text": "".join(phrases[pick] for pick in picks[i, : i % 17]),
        }
        for i in range(count)
    ]


def prose(count, name="prose"):
    """Sentences of words that are as unevenly common as those of a language."""
    letters = "eeeettaaooinshrdlucmfwypgé"
    words = ["".join(letters[n % 26] for n in row[1 : 3 + row[0] % 7]) for row in noise(name, "u1", 4096, 9).tolist()]
    picks = noise("which", "u2", count, 120) % 4096 >> noise("how common", "u1", count, 120) % 12
    return [" ".join(words[pick] for pick in row[: number * 7 % 121]) for number, row in enumerate(picks.tolist())]


def token_ids(count, vocabulary=50_000, first=0):
    """Vectors of up to 200 ids, of which the lower ones are commoner, as in a tokenizer's vocabulary."""
    picks = noise("ids", "u4", count, 200) % (vocabulary - first) >> noise("how common", "u1", count, 200) % 12
    return [(first + row[: number * 7 % 201]).astype(np.int32) for number, row in enumerate(picks)]


def tokenized(count):
    """Ids as they are, padded, and as labels of which most are ignored."""
    return [
        {
            "ids": ids,
            "padded": np.pad(ids, (0, 250 - len(ids)), constant_values=50_256).astype(np.uint16),
            "labels": np.where(ids % 5, -100, ids.astype(np.int64)),
        }
        for ids in token_ids(count)
    ]


def way_of(tensor):
    stream = tensor.streams[0]
    return (
        "planes"
        if tensor.byte_planes
        else "dictionary"
        if stream.dictionary and stream.codec == Stream.ZSTD
        else Stream.Codec.Name(stream.codec).lower()
    )


def stored_as(path):
    """How the first block stores each field of a dict of arrays."""
    header = next(header for frame, header, _ in frames_in(shard_files(path)[0]) if frame.kind == BLOCK)
    keys, tensors = sorted(sio.open(path).spec), SnapshotTensorMetadata.FromString(header).tensor_metadata
    return {keys[tensor.column]: way_of(tensor) for tensor in tensors if tensor.role == TensorMetadata.VALUES}
