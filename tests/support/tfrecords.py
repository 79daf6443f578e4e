"""TFRecord files made by hand, with none of the package's code."""

import struct

import crc32c
import numpy as np

from tests.support.preemption import stop_after


def varint(number):
    number %= 2**64
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))) if values else b"")


def floats(*values):
    return field(2, field(1, np.array(values, "<f4").tobytes()) if values else b"")


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def random_feature(rng, kind=None):
    """The kinds 0 to 2 are integers, floats and strings, and 3 is none."""
    count = rng.choice([0, 1, 1, 2, 5, 40])
    kind = rng.randrange(4) if kind is None else kind
    if kind == 0:
        return ints(*(rng.getrandbits(rng.randint(1, 64)) for _ in range(count)))
    if kind == 1:
        return floats(*(rng.random() for _ in range(count)))
    return strings(*(rng.randbytes(rng.choice([0, 3, 130])) for _ in range(count))) if kind == 2 else b""


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(features=(), **more):
    return field(1, b"".join(entry(name, feature) for name, feature in (dict(features) | more).items()))


def sequence_example(context, **lists):
    steps = {name: b"".join(field(1, step) for step in steps) for name, steps in lists.items()}
    return example(context) + field(2, b"".join(entry(name, value) for name, value in steps.items()))


def _masked_crc(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + _masked_crc(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + _masked_crc(record) for record in records)


def saved(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(framed(records))
    return file


def records_of(data):
    records, start = [], 0
    while start < len(data):
        (length,) = struct.unpack_from("<Q", data, start)
        records.append(data[start + 12 : start + 12 + length])
        start += length + 16
    assert framed(records) == data
    return records


def in_python(value):
    """With lists for arrays, so that == compares it."""
    if isinstance(value, dict):
        return {key: in_python(member) for key, member in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if value is None or isinstance(value, bytes | str | int | float) else list(map(in_python, value))


def in_small_pieces(monkeypatch, size=64):
    """Makes the importers meet the end of a piece every few records."""
    monkeypatch.setattr("snapshot_io._interchange.tfrecord_parsing._FEWEST_BYTES", size)
    monkeypatch.setattr("snapshot_io._interchange.tfrecord_parsing._MOST_BYTES", size)


def stopping_at(count):
    """Options for a conversion that is cut off once it has stored about that many elements."""
    return {"progress": stop_after(count), "shard_bytes": 1, "block_bytes": 64, "threads": 1}
