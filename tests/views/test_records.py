"""Lists, nullables and JSON through every way to read."""

import pickle

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same
from tests.support.untidy import HINTS, untidy, untidy_as_read

EXPECTED = untidy_as_read()


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("untidy"), untidy(), hints=HINTS, block_bytes=2000, shard_bytes=30_000)


def test_views_and_random_access(snap):
    assert_same([snap[i] for i in range(len(snap))], EXPECTED)
    assert_same(pickle.loads(pickle.dumps(snap[::-3])), EXPECTED[::-3])
    for shuffled in (snap.shuffle(0, window_bytes=5000), snap.shuffle(0, uniform=True)):
        assert_same(shuffled, [EXPECTED[i] for i in shuffled.to_numpy()["id"]])


@pytest.mark.parametrize("widen", [False, True])
def test_batches_go_back_to_a_writer_with_none_and_absent_kept_apart(snap, path, widen):
    order = [39, 0, 26, 26, 27]
    with sio.Writer(path, **({"widen": True, "hints": HINTS} if widen else {"spec": snap.spec})) as writer:
        for batch in (*snap.batches(7), snap.take(order), snap.take([])):
            writer.write_batch(batch)
    assert_same(writer.close(), EXPECTED + [EXPECTED[i] for i in order])


def test_a_nullable_batch(snap):
    batch = snap.take([25, 27, 26])
    assert batch["score"].valid.tolist() == [True, False, True]
    assert batch["score"].values.tolist() == [25, 0, 26]
    assert batch["score"].filled(-1).tolist() == [25, -1, 26]
    assert [batch["caption"][i] for i in range(3)] == [None, None, "caption 26"]
    assert batch["source"].to_list() == [None, {"url": b"u", "size": 27}, None]
    assert batch["source"].values["url"].tolist() == [b"", b"u", b""]


def test_select_reaches_inside_lists_and_nullable_records(snap):
    expected = [
        {
            "source": element["source"] and {"size": element["source"]["size"]},
            "messages": [{key: m[key] for key in ("role", "calls") if key in m} for m in element["messages"]],
        }
        for element in EXPECTED
    ]
    assert_same(snap.select(("source", "size"), ("messages", "role"), ("messages", "calls", "ids")), expected)
    assert_same(snap.select("messages", "source").select("source/size", "messages/role", "messages/calls"), expected)
    with pytest.raises(ValueError, match=r"messages/rol'. The fields there are \['role', 'text', 'calls'\]"):
        snap.select("messages/rol")


def test_a_key_with_a_slash_comes_before_a_nested_field(path):
    snap = sio.write(path, [{"meta/id": 1, "meta": {"id": 2, "a/b": 3}}])
    assert snap.select("meta/id")[0] == {"meta/id": 1}
    assert snap.select(("meta", "id"), "meta/a/b")[0] == {"meta": {"id": 2, "a/b": 3}}


def test_select_reads_only_its_columns(path):
    random = np.random.default_rng(0)
    elements = [{"turns": [{"n": i, "audio": random.bytes(5000)}, None]} for i in range(200)]
    snap = sio.write(path, elements)
    with sio.profile() as profile:
        assert [element["turns"] for element in snap.select("turns/n")] == [[{"n": i}, None] for i in range(200)]
    assert profile.stages["storage"].bytes < snap.info.stored_bytes / 10
