"""Large arrays get the memory of earlier ones, but never while anything still refers to that."""

import threading

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._base.allocator import Recycler
from tests.support.memory import kept_bytes, tracing

SHAPE, DTYPE = (512, 1024), np.dtype(np.float32)


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a[3:5].T.view(np.uint8)[1:], memoryview], ids=range(3))
def test_memory_is_used_again_only_once_its_last_view_is_gone(keep):
    recycler = Recycler()
    with recycler:
        first = recycler.empty((2**20,), np.dtype(np.uint8))
        address, view = first.ctypes.data, keep(first)
        del first
        second = recycler.empty((2**20,), np.dtype(np.uint8))
        assert second.ctypes.data != address
        del view
        decoy = np.empty(2**20 + 2**17, np.uint8)  # This would get the memory if it had been freed.
        assert recycler.empty((2**18,), DTYPE).ctypes.data == address != decoy.ctypes.data


def test_spare_memory_is_bounded_and_goes_with_the_last_stream():
    recycler = Recycler()
    with tracing():
        with recycler:
            arrays = [recycler.empty(SHAPE, DTYPE) for _ in range(100)]
            late = arrays.pop()
            del arrays
            assert kept_bytes() < 20 * late.nbytes
        del late
        assert kept_bytes() < 2**18


@pytest.mark.parametrize("shuffled", [False, True])
def test_batches_that_are_kept_stay_as_they_were(path, shuffled):
    values = np.arange(4096 * 1024, dtype=np.int32).reshape(-1, 1024)
    with sio.Writer(path) as writer:
        writer.write_batch(values)
    snap = sio.open(path).shuffle(0, window_bytes=2**20) if shuffled else sio.open(path)
    kept = [batch[::50] for number, batch in enumerate(snap.batches(100)) if number % 3 == 0]
    assert np.array_equal(np.concatenate(kept), snap.take([n for n in range(0, 4096, 50) if n // 100 % 3 == 0]))


def test_the_measure_of_leaks_sees_our_allocations_and_not_those_of_another_thread():
    ours, theirs = [], []
    other = threading.Thread(target=theirs.extend, args=[map(bytes, [10**6])])
    with tracing():
        ours.append(np.ones(100_000, np.uint8))
        other.start()
        other.join()
        assert len(theirs[0]) == 10**6
        assert 100_000 <= kept_bytes() < 110_000
