"""Elements for every container that pads, and what padding does to plain lists."""

import numpy as np

import snapshot_io as sio

ROWS = [[1, 2, 3], [], [4]]
PAIRS = [[[item, item] for item in row] for row in ROWS]
# The elements, the padded items of each, and what pads those.
PADDED_CASES = {
    "vectors": ([np.uint8(row) for row in ROWS], ROWS, -1),
    "matrices": ([np.uint8(row).reshape(-1, 2) for row in PAIRS], PAIRS, [-1, -1]),
    "nullable vectors": ([np.uint8(row) if row else None for row in ROWS], ROWS, -1),
    "nullable of one shape": ([np.uint8([1, 2]), None], [[1, 2], []], -1),
    "lists with gaps": ([[1, None, 3], [], [4]], [[1, -1, 3], [], [4]], -1),
    "lists of lists": ([[[1], [2, 3]], [], [[4]]], [[[1, -1], [2, 3]], [], [[4, -1]]], [-1, -1]),
    "nullable lists": ([[1, None, 3], None, [4]], [[1, -1, 3], [], [4]], -1),
}
NUMPY_CASES = {
    "ragged": (
        [sio.Ragged(np.uint8([1, 2, 3]), [0, 1, 3]), sio.Ragged(np.uint8([4]), [0, 1])],
        [[[1, -1], [2, 3]], [[4, -1]]],
        [-1, -1],
    ),
    "ragged with varying items": (
        [sio.Ragged(np.uint8([[1], [2]]), [0, 1, 2]), sio.Ragged(np.uint8([[3, 4]]), [0, 1])],
        [[[[1, -1]], [[2, -1]]], [[[3, 4]]]],
        [[-1, -1]],
    ),
    "sparse": ([sio.Sparse([[2]], np.uint8([7]), [3]), sio.Sparse([[0]], np.uint8([8]), [1])], [[-1, -1, 7], [8]], -1),
}


def padded(rows, fill, length, side):
    length = max(map(len, rows)) if length is None else length
    if side == "right":
        return [(row + [fill] * length)[:length] for row in rows]
    return [([fill] * length + row)[len(row) :] for row in rows]


def assert_pads(batch, rows, fill, dtype):
    for length in (None, 0, 1, 2, 5):
        for side in ("right", "left"):
            got, mask = batch.to_padded(-1, length=length, side=side, dtype=dtype), batch.mask(length, side)
            assert (got.dtype, got.tolist()) == (dtype, padded(rows, fill, length, side))
            assert str(mask.dtype).endswith("bool")
            assert mask.tolist() == padded([[True] * len(row) for row in rows], False, length, side)
