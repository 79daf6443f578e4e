"""Strings that reach the writer in one buffer must be stored as their objects would be."""

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._columns.columns import JoinedStrings, concatenated
from tests.support.plain import plain

TEXTS = ["é\0", "", "", "a longer text", "日本", "z"]


def joined(strings):
    encoded = [each.encode() if isinstance(each, str) else each for each in strings]
    data = np.frombuffer(b"before" + b"".join(encoded) + b"after", np.uint8)
    return JoinedStrings(data, np.cumsum([6, *map(len, encoded)]), isinstance(strings[0], str))


def objects(strings):
    return np.array(strings, object)


@pytest.mark.parametrize("shape", [(6,), (3, 2), (3, 1, 2)])
@pytest.mark.parametrize("index", [1, -1, slice(1, 3), slice(2, 1), slice(None, None, -2), [0, 1], [0, 2], [2, 2, 0]])
def test_any_choice_is_that_of_an_array(shape, index):
    index = np.array(index) if isinstance(index, list) else index
    got, expected = (np.asarray(make(TEXTS).reshape(shape)[index], object) for make in (joined, objects))
    assert (got.shape, got.tolist()) == (expected.shape, expected.tolist())


def test_pieces_stay_joined_unless_some_are_objects():
    both = concatenated([joined(TEXTS)[3:], objects([]), joined(TEXTS)[:2]])
    assert isinstance(both, JoinedStrings) and both.tolist() == TEXTS[3:] + TEXTS[:2]
    assert concatenated([joined(TEXTS), objects(["more"])]).tolist() == [*TEXTS, "more"]


@pytest.mark.parametrize("strings", [TEXTS, [text.encode() + b"\xff" for text in TEXTS]])
@pytest.mark.parametrize("options", [{}, {"block_bytes": 64}, {"format": "tensorflow"}])
def test_they_are_stored_as_their_objects_are(tmp_path, strings, options):
    def written(make):
        with sio.Writer(tmp_path / make.__name__, **options) as writer:
            for own in (strings, strings[::-1]):
                vectors = sio.VarLen(make(own), np.array([[1], [0], [5]]))
                writer.write_batch({"one": make(own)[:3], "pair": make(own).reshape(3, 2), "some": vectors})
                writer.write({"one": own[0], "pair": own[:2], "some": own})
        return writer.close()

    got, expected = written(joined), written(objects)
    assert got.spec == expected.spec and len(got) == 8
    assert list(map(plain, got)) == list(map(plain, expected))


def test_a_hint_gets_the_strings_and_a_wrong_spec_refuses_them(tmp_path):
    with sio.Writer(tmp_path / "a", hints={"some": sio.JsonSpec()}) as writer:
        writer.write_batch({"some": sio.VarLen(joined(TEXTS), np.array([[1], [5]]))})
    assert [element["some"] for element in writer.close()] == [TEXTS[:1], TEXTS[1:]]
    writer = sio.Writer(tmp_path / "b", spec=sio.TensorSpec((), bytes))
    with writer, pytest.raises(sio.SpecError, match="Element 0: expected bytes, got str"):
        writer.write_batch(joined(TEXTS))


def test_no_object_is_made_on_the_way_to_a_block(path, monkeypatch):
    with monkeypatch.context() as patch, sio.Writer(path, block_bytes=64) as writer:
        patch.delattr(JoinedStrings, "_objects")
        for _ in range(3):
            writer.write_batch({"text": joined(TEXTS)})
    assert writer.close().to_numpy()["text"].tolist() == TEXTS * 3


@pytest.mark.parametrize("block_bytes", [64, None])
def test_text_that_the_writer_joins_comes_back_through_each_widening(path, block_bytes):
    texts = [*TEXTS, "\ud83d", "\ude00", "\ud83d\ude00", "\U0001f600"]
    elements = [{"text": text, "turns": [{"role": text}], "free": text} for text in texts]
    elements += [{"text": None, "turns": [{"role": None}, {}], "free": [text]} for text in texts]
    elements += [{"turns": None, "free": {"key": text}, "late": text} for text in texts]
    snap = sio.write(path, elements * 2, hints={"free": sio.JsonSpec()}, block_bytes=block_bytes)
    assert list(snap) == elements * 2
