"""Every way by which a value gets into a snapshot. Each takes a path and a value, and returns what is read back."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import exact


def _element(path, value):
    return sio.write(path, [{"v": value}])[0]["v"]


def _row_of_a_batch(path, value):
    with sio.Writer(path) as writer:
        writer.write_batch({"v": [value]})
    return sio.open(path)[0]["v"]


def _whole_batch(path, value):
    with sio.Writer(path) as writer:
        writer.write_batch({"v": value})
    return sio.open(path).to_numpy()["v"]


def _part(path, value):
    with sio.begin(path) as transaction:
        return transaction.commit([transaction.write_part([{"v": value}])])[0]["v"]


def _inside_a_list(path, value):
    return sio.write(path, [[value]])[0][0]


def _ragged(path, value):
    return sio.write(path, [sio.Ragged(value, [0, len(value)])])[0].values


def assert_exact(path, value, expected):
    for door in (_element, _row_of_a_batch, _whole_batch, _part, _inside_a_list, _ragged):
        assert exact(door(path / door.__name__, value)) == exact(expected), door.__name__


def assert_refused(path, value, words):
    for door in (_element, _row_of_a_batch, _part, _inside_a_list):
        with pytest.raises(sio.SpecError, match=words):
            door(path, value)
    # In a batch, each item of a list is an element of its own.
    if not isinstance(value, list):
        with pytest.raises(sio.SpecError, match=words):
            _whole_batch(path, value)
    with pytest.raises(sio.SpecError):
        sio.write(path, [value], spec=sio.TensorSpec(None, np.float64))
    for build in (lambda: sio.Ragged(value, [0]), lambda: sio.Sparse([], value, [1])):
        with pytest.raises(ValueError, match=words):
            build()
    assert not (path / "snapshot.metadata").exists()
