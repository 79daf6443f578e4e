"""When text is stored as phrases, and reading it in every way."""

import shutil

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._formats.columnar.frames import BLOCK, DICTIONARY, FRAME_BYTES
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata
from tests.support.elements import assert_same, flip, shard_files
from tests.support.forging import forge_block, frames_in
from tests.support.varied import PHRASES_SAMPLE, SAMPLE_LENGTH, noise, prose, stored_as, way_of

needs_kernels = pytest.mark.skipif(_kernels.compiled is None, reason="only the extension chooses phrases")
TEXTS = prose(SAMPLE_LENGTH)


def ways(path):
    headers = [header for frame, header, _ in frames_in(shard_files(path)[0]) if frame.kind == BLOCK]
    return [way_of(SnapshotTensorMetadata.FromString(header).tensor_metadata[-1]) for header in headers]


@pytest.mark.parametrize("level", [1, 2])
def test_prose_is_stored_as_phrases_only_where_they_are_quick_and_speed_is_wanted(path, level):
    snap = sio.write(path, ({"text": text} for text in TEXTS), level=level)
    assert (stored_as(path)["text"] == "phrases") == (level == 1 and _kernels.compiled is not None)
    assert snap.info.stored_bytes < 0.6 * len("".join(TEXTS))
    assert snap.to_numpy()["text"].tolist() == TEXTS


def test_long_repeats_and_random_bytes_are_not_stored_as_phrases(path):
    jpegs = noise("jpegs", "u1", len(TEXTS), 300)
    sio.write(path, ({"log": text[:100] * 10, "jpeg": jpeg.tobytes()} for text, jpeg in zip(TEXTS, jpegs, strict=True)))
    assert "phrases" not in stored_as(path).values()


@needs_kernels
def test_text_that_the_phrases_dont_suit_is_stored_in_another_way(path):
    greek = str.maketrans("etaoinshrdlucmfwypg", "ετaοινσηρδλυψμφωυπγ")
    texts = prose(1200) + [text.translate(greek) for text in prose(900)]
    snap = sio.write(path, texts, block_bytes=200_000)
    assert ways(path)[0] == "phrases" != ways(path)[-1]
    assert list(snap) == texts


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_shuffle_gives_strings_of_every_shape_as_they_were_written(path, threads):
    texts = prose(1500)
    elements = [
        {
            "bytes": text.encode(),
            "grid": np.array([[text[:3], "\ud800"], ["", str(number)]], object),
            "id": np.int64(number),
            "text": text,
            "words": np.array(text.split()[:4], object),
        }
        for number, text in enumerate(texts)
    ]
    sio.write(path, elements[1:], block_bytes=400_000)
    view = sio.open(path, threads=threads).shuffle(0, window_bytes=300_000)
    ids = [view[number]["id"] for number in range(len(view))]
    assert sorted(ids) == list(range(1, 1500))
    assert_same(view, [elements[number] for number in ids])


def test_a_shuffle_says_where_forged_text_is_no_utf_8(path):
    sio.write(path, [f"text {number:04}" for number in range(2000)], compression="none")
    forge_block(path, lambda header, body: body.replace(b"text 1234", b"\xffext 1234"))
    with pytest.raises(sio.CorruptSnapshotError, match=shard_files(path)[0].name):
        list(sio.open(path).shuffle(0, window_bytes=20_000))


def test_the_sample_opens_whole():
    snap = sio.open(PHRASES_SAMPLE)
    assert ways(PHRASES_SAMPLE) == ["phrases"]
    assert list(snap) == [snap[number] for number in range(len(snap))] == TEXTS
    assert sio.verify(PHRASES_SAMPLE).ok


def test_damage_costs_a_page_or_with_both_copies_of_the_dictionary_the_text(path):
    shutil.copytree(PHRASES_SAMPLE, path)
    (file,), offsets, offset = shard_files(path), {}, 0
    for frame, header, _ in frames_in(file):
        offsets.setdefault(frame.kind, []).append(offset + FRAME_BYTES + (len(header) if frame.kind == BLOCK else 0))
        offset += frame.total_bytes
    flip(file, offsets[DICTIONARY][0] + 100)
    flip(file, offsets[DICTIONARY][1] - FRAME_BYTES - 1)
    assert list(sio.open(path)[:-30]) == TEXTS[:-30]
    with pytest.raises(sio.CorruptSnapshotError, match="checksum"):
        sio.open(path)[-1]
    flip(file, offsets[DICTIONARY][1] + 100)
    with pytest.raises(sio.CorruptSnapshotError, match="no sound copy"):
        sio.open(path)[5]
