"""Sample elements, and exact comparison."""

import numpy as np

import snapshot_io as sio


def records(count, start=0):
    return [
        {"id": i, "x": np.full((2, 3), i, np.float32), "name": b"item-%d" % i, "seq": np.arange(i % 5, dtype=np.int32)}
        for i in range(start, start + count)
    ]


def noise(count, size=1000, start=0):
    """Elements that don't compress."""
    return [
        {"id": i, "data": np.random.default_rng(i).integers(0, 256, size, np.uint8)}
        for i in range(start, start + count)
    ]


def ids(snap):
    return [int(element["id"]) for element in snap]


def exact(value):
    """A form of a value that is equal only if type, dtype, shape and every bit are."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_fields", "tuple"), [exact(item) for item in value]
    if isinstance(value, list) and not _makes_an_array(value):
        return [exact(item) for item in value]
    if isinstance(value, sio.Ragged):
        return "ragged", exact(value.values), exact(value.row_splits)
    if isinstance(value, sio.Sparse):
        return "sparse", exact(value.indices), exact(value.values), exact(value.dense_shape)
    if isinstance(value, bytes | str):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        return array.shape, array.tolist()
    return (
        array.dtype.name,
        array.shape,
        array.astype(array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype).tobytes(),
    )


def _makes_an_array(items):
    """A list of plain values compares as the array that it is stored as."""
    try:
        array = np.array(items)
    except ValueError:
        return False
    return array.dtype != object


def assert_same(got, expected):
    assert [exact(element) for element in got] == [exact(element) for element in expected]


def row_of(batch, index):
    if isinstance(batch, dict):
        return {key: row_of(item, index) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return getattr(batch, "_make", tuple)([row_of(item, index) for item in batch])
    return None if batch is None else batch[index]


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()
    }


def shard_files(folder):
    return sorted(folder.rglob("*.snapshot"))


def flip(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)
