"""What every later release must keep: the stored samples open, and shuffle as they did.

The files under tests/data/samples are never written again. A new format version adds a folder beside them.
"""

import collections
import hashlib
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._order.base import Stored
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES, part, shuffled
from tests.support.elements import assert_same, ids
from tests.support.revised import REVISED_SAMPLE, expected_revisions
from tests.support.untidy import untidy, untidy_as_read
from tests.support.varied import ENCODINGS_SAMPLE, EXPECTED, PATCHES_SAMPLE, SAMPLE_LENGTH, stored_as, tokenized, varied

SAMPLES = Path(__file__).parents[1] / "data" / "samples"
Point = collections.namedtuple("Point", "y x")


def sample_elements(with_times):
    return [
        {
            "id": i,
            "text": "é" * (i % 4),
            "blobs": np.array([b"\0" * i, b"\xff"], object),
            "counter": np.arange(i * 100, i * 100 + 100),
            "scrambled": np.frombuffer(hashlib.sha512(bytes([i])).digest(), np.uint16),
            "grid": np.full((i % 3, 2), i / 4, ml_dtypes.bfloat16),
            "nest": (Point(np.complex64(i + 1j), None), i % 2 == 0),
            "ragged": sio.Ragged(np.arange(i % 5, dtype=np.int8), [0, 0, i % 5]),
            "sparse": sio.Sparse([[i, 0]], [np.float32(i)], [50, 2]),
            "time": np.datetime64(i, "D") if with_times else None,
        }
        for i in range(40)
    ]


@pytest.mark.parametrize("name", ["columnar-1001", "tensorflow-2"])
def test_samples_open_whole(name):
    snap = sio.open(SAMPLES / name)
    assert (snap.info.version, snap.metadata) == (int(name.rpartition("-")[2]), {"sample": True})
    assert_same(snap, sample_elements(with_times=name.startswith("columnar")))
    assert sio.verify(SAMPLES / name).ok


def test_the_sample_of_version_1002_opens_whole():
    snap = sio.open(SAMPLES / "columnar-1002")
    assert (snap.info.version, snap.metadata) == (1002, {"sample": True})
    assert_same(snap, untidy_as_read())
    assert sio.verify(SAMPLES / "columnar-1002").ok


def test_the_sample_of_every_encoding_opens_whole():
    assert_same(sio.open(ENCODINGS_SAMPLE), varied(SAMPLE_LENGTH))
    assert set(stored_as(ENCODINGS_SAMPLE).values()) == set(EXPECTED.values())
    assert sio.verify(ENCODINGS_SAMPLE).ok


def test_the_sample_of_patches_opens_whole():
    assert_same(sio.open(PATCHES_SAMPLE), tokenized(40))
    assert set(stored_as(PATCHES_SAMPLE).values()) == {"patched"}
    assert sio.verify(PATCHES_SAMPLE).ok


def test_the_sample_of_revisions_opens_whole():
    for revision, elements in zip(sio.history(REVISED_SAMPLE), expected_revisions(), strict=True):
        assert_same(sio.open(REVISED_SAMPLE, revision.number), elements)
    assert sio.open(REVISED_SAMPLE, "scored").info.revision == 3
    assert sio.verify(REVISED_SAMPLE).ok


def test_the_split_the_shuffle_and_a_state_of_that_sample_stay_the_same():
    snap = sio.open(REVISED_SAMPLE)
    assert snap.split([0.7, 0.3])[1].to_numpy()["key"].tolist() == [2, 4, 6, 8, 9, 25, 26, 27, 31, 32]
    assert snap.shuffle(0, window_bytes=600).to_numpy()["key"].tolist()[:8] == [38, 25, 5, 41, 22, 34, 4, 20]
    loader = sio.Loader(sio.open(REVISED_SAMPLE, 5), 10, shuffle=True)
    state = {"snapshot_io": 1, "snapshot": [3953718366905154577, 25, 1336, 4], "shuffle": 1, "seed": 0}
    state |= {
        "drop_remainder": 0,
        "window_bytes": 33554432,
        "epoch": 0,
        "stages": [],
        "workers": 1,
        "lanes": [[0, [[1, 10, 1]]]],
    }
    loader.load_state_dict(state)  # Of revision 4.
    assert [batch["key"].tolist() for batch in loader] == [[20, 29, 37, 36, 26, 33, 27, 6, 32, 5], [4, 22, 39, 25, 8]]


def test_the_sample_of_version_1002_still_knows_what_it_can_widen_to(path):
    shutil.copytree(SAMPLES / "columnar-1002", path)
    with sio.Writer(path, mode="append", widen=True) as writer:
        with pytest.raises(sio.SpecError, match="field 'hash'"):
            writer.write(untidy()[0] | {"hash": 0.5})
        writer.write(untidy()[0] | {"id": 0.5})
    assert writer.close().to_numpy()["id"].tolist() == [*range(40), 0.5]


def test_shuffles_of_version_1002_stay_the_same():
    snap = sio.open(SAMPLES / "columnar-1002")
    assert ids(snap.shuffle(0))[:8] == [4, 27, 15, 5, 11, 18, 39, 25]
    assert ids(snap.shuffle(1, window_bytes=4000).shard(1, 2))[:8] == [31, 38, 28, 11, 21, 5, 15, 8]
    assert ids(snap.shuffle(2, uniform=True))[:8] == [25, 3, 37, 14, 30, 31, 10, 20]


def test_shuffles_stay_the_same():
    snap = sio.open(SAMPLES / "columnar-1001")
    assert ids(snap.shuffle(0))[:8] == [8, 6, 37, 9, 33, 16, 21, 4]
    assert ids(snap.shuffle(1, window_bytes=12_000).shard(1, 2))[:8] == [39, 5, 6, 25, 4, 38, 7, 24]
    assert ids(snap.shuffle(2, uniform=True))[:8] == [25, 3, 37, 14, 30, 31, 10, 20]


def test_a_shuffle_of_ten_million_elements_stays_the_same():
    large = shuffled(Stored(np.arange(0, 10**7 + 1, 1000), 10**10), derive_key(0), DEFAULT_WINDOW_BYTES)
    assert large.locate(np.array([0, 1, 9_999_999])).tolist() == [3117209, 7679510, 2269135]
    assert part(large, 10**6, 2 * 10**6).locate(np.array([0, 1])).tolist() == [412717, 3885496]
