"""The kernels that deal out a mix's turns, copy its rows and number a pack's items, against their Python twins."""

import struct

import numpy as np
import pytest

from snapshot_io import _kernels
from snapshot_io._columns import columns
from snapshot_io._columns.columns import Chunk, stack
from snapshot_io._order import mix
from snapshot_io._views import pack
from tests.support.elements import exact

pytestmark = pytest.mark.skipif(_kernels.compiled is None, reason="needs the compiled kernels")


@pytest.mark.parametrize("weights", [[1], [1, 1], [0.7, 0.2, 0.1], [1e-12, 1], [*range(1, 40)]])
@pytest.mark.parametrize(("start", "count"), [(0, 0), (0, 1), (3, 999), (mix.MAX_LENGTH - 999, 999)])
def test_dealing(monkeypatch, weights, start, count):
    def dealt():
        turns = mix.Schedule(weights).deal_range(start, start + count)
        return sorted((source, first, places.tolist()) for source, first, places in turns)

    compiled = dealt()
    monkeypatch.setattr(mix, "compiled", None)
    assert compiled == dealt()


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "M8[s]", "c16", object])
@pytest.mark.parametrize("shapes", [[()], [(3, 2)], [(0,)], [(2,), (0,), (70,)], [(1, 2), (2, 1)], [(2,), (2, 2)]])
def test_interleaving(monkeypatch, is_compiled, dtype, shapes):
    if not is_compiled:
        monkeypatch.setattr(columns, "compiled", None)
    arrays = [np.full(shapes[n % len(shapes)], n).astype(dtype) for n in range(12)]
    places = [np.array(own) for own in ([0, 2, 6], [5], [1, 3, 4, 7, 8, 9, 10, 11])]
    chunks = [Chunk(len(own), [stack([arrays[n] for n in own])]) for own in places]
    (column,) = columns.interleaved(chunks, places).columns
    assert [exact(np.asarray(value, dtype)) for value in column] == list(map(exact, arrays))


def test_ramps(monkeypatch):
    runs = np.array([[5, 0, 9, 2], [0, 1, 1, 1], [2, 3, 0, 1]])
    with pytest.raises(ValueError, match="size"):
        pack.ramps(*-runs)
    compiled = pack.ramps(*runs)
    monkeypatch.setattr(pack, "compiled", None)
    assert exact(compiled) == exact(pack.ramps(*runs)) == exact(np.int32([5, 5, 0, 1, 2, 2]))


def test_nothing_is_copied_outside_an_array():
    scatter, target, values = _kernels.compiled.scatter, np.zeros(4), np.ones(2)
    runs = [([3], [0], [2]), ([0], [0], [3]), ([0], [2], [1]), ([-1], [0], [1])]
    for places, *bounds in [([0, 4],), ([-1, 0],), *runs]:
        with pytest.raises(IndexError):
            scatter(target, np.array(places), values, *map(np.array, bounds))
    for other in (np.ones(2, "f4"), np.ones((2, 1)), np.ones(3), np.ones(4)[::2]):
        assert scatter(target, np.arange(2), other) is False
    for bounds in ([np.arange(2)], [np.arange(2), np.arange(1)], [np.arange(1), np.arange(1)]):
        assert scatter(target, np.arange(2), values, *bounds) is False


@pytest.mark.parametrize("fork", [(0.5, 0, 2), (0.5, -1, 0), (2.0, 0, 1), (np.nan, 0, 1)])
def test_a_wrong_fork_is_refused(fork):
    with pytest.raises(ValueError, match="fork"):
        _kernels.compiled.deal_range(struct.pack("<dqq", *fork), 0, 5)
