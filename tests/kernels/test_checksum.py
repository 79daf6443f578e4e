"""The extension's CRC32C, against the crc32c package."""

import numpy as np
import pytest
from crc32c import crc32c

from snapshot_io import _kernels


@pytest.mark.parametrize("size", [0, 1, 9, 1535, 1536, 1537, 10_001, 49_151, 49_152, 49_153, 300_000])
def test_any_length_place_and_earlier_checksum(size):
    rng = np.random.default_rng(size)
    data = rng.bytes(size + 3)
    for start, previous in enumerate([0, 2**32 - 1, *rng.integers(2**32, size=2).tolist()]):
        piece = memoryview(data)[start : start + size]
        assert _kernels.crc32c(piece, previous) == _kernels.crc32c(piece, previous, False) == crc32c(piece, previous)
    assert _kernels.crc32c(data) == crc32c(data)


@pytest.mark.parametrize("arguments", [(), ("text",), (b"", "text"), (b"", 0, None), (b"", 0, 0, 0)])
def test_wrong_arguments(arguments):
    with pytest.raises(TypeError):
        _kernels.crc32c(*arguments)
