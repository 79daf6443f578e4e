"""Which encoding the writer chooses for what data, and what damage to a dictionary or a page costs."""

import shutil
import threading

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar import sink
from snapshot_io._formats.columnar.frames import BLOCK, DICTIONARY, FRAME_BYTES
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata
from tests.support.elements import assert_same, flip, shard_files
from tests.support.forging import forge_index, frames_in
from tests.support.native import read_record
from tests.support.varied import ENCODINGS_SAMPLE, EXPECTED, SAMPLE_LENGTH, noise, stored_as, varied, way_of

COUNT = 16_000
random = np.random.default_rng(0)
normal = random.normal(size=COUNT)
COLUMNS = {
    "hashed ids": (noise("ids", "u8", COUNT), "raw", 1.02),
    "counter": (np.arange(COUNT) + 2**62, "deltas", 0.03),
    "falling times": (np.datetime64("2026", "ns") - random.integers(0, 10**6, COUNT).cumsum(), "deltas", 0.35),
    "around zero": (random.integers(-100, 100, COUNT), "packed", 0.15),
    "the top of uint64": (np.uint64(2**64 - 1) - random.integers(0, 16, COUNT, np.uint64), "packed", 0.09),
    "flags": (normal[:, None] + random.normal(size=(COUNT, 8)) > 0, "packed", 0.15),
    "sparse counts": (random.integers(1, 10**6, COUNT) * (random.random(COUNT) < 0.01), "packed", 0.04),
    "prices with gaps": (np.where(random.random(COUNT) < 0.1, np.nan, (100 + 20 * normal).round(2)), "decimals", 0.38),
    "whole floats": (random.integers(0, 1000, COUNT).astype(np.float32), "decimals", 0.36),
    "bfloat16": (random.normal(size=(COUNT // 4, 16)).astype(ml_dtypes.bfloat16), "exponents", 0.77),
    "complex": (random.normal(size=(COUNT, 2)).astype(np.float32).view(np.complex64), "exponents", 0.9),
    "stereo": (random.normal(0, 30, (16, 2000, 2)).cumsum(axis=1).astype(np.int16), "differences", 0.52),
    "masks": (random.integers(0, 200, (40, 4, 4), np.uint8).repeat(16, 1).repeat(16, 2), "zstd", 0.055),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_is_stored_in_the_way_that_suits_it(path, name):
    values, way, share = COLUMNS[name]
    with sio.Writer(path) as writer:
        writer.write_batch({"x": values})
    assert stored_as(path) == {"x": way}
    assert shard_files(path)[0].stat().st_size < share * values.nbytes + 1000
    assert sio.open(path).to_numpy()["x"].tobytes() == values.tobytes()


def test_the_choice_goes_by_the_values_and_not_the_names(path):
    names = dict(zip(sorted(EXPECTED), sorted(EXPECTED, reverse=True), strict=True))
    sio.write(path, ({names[key]: value for key, value in element.items()} for element in varied(SAMPLE_LENGTH)))
    assert stored_as(path) == {names[key]: way for key, way in EXPECTED.items()}


def test_without_compression_every_page_is_raw(path):
    sio.write(path, varied(SAMPLE_LENGTH), compression="none")
    assert set(stored_as(path).values()) == {"raw"}


def test_a_higher_level_gives_smaller_text(tmp_path):
    words = [word.tobytes().hex() for word in noise("words", "u1", 3000, 4)]
    texts = [" ".join(words[pick % 3000] for pick in picks) for picks in noise("picks", "u2", 1500, 40).tolist()]
    sizes = [sio.write(tmp_path / str(level), texts, level=level).info.stored_bytes for level in (1, 9)]
    assert sizes[1] < 0.9 * sizes[0]


def test_the_choice_follows_data_that_changes(path):
    values = np.concatenate([np.arange(4096), noise("later", "u8", 3)[noise("which", "u1", 4096) % 3].view(np.int64)])
    with sio.Writer(path, block_bytes=2048 * 8) as writer:
        writer.write_batch(values)
    headers = [header for frame, header, _ in frames_in(shard_files(path)[0]) if frame.kind == BLOCK]
    tensors = [SnapshotTensorMetadata.FromString(header).tensor_metadata[0] for header in headers]
    assert list(map(way_of, tensors)) == ["deltas", "deltas", "zstd", "zstd"]
    assert sio.open(path).to_numpy().tolist() == values.tolist()


def test_the_stored_blocks_dont_depend_on_the_threads(tmp_path):
    elements, stored = varied(2400), []
    for threads in (1, 3):
        sio.write(tmp_path / str(threads), elements, block_bytes=350_000, threads=threads)
        (file,) = shard_files(tmp_path / str(threads))
        stored.append([(header, body) for frame, header, body in frames_in(file) if frame.kind in (BLOCK, DICTIONARY)])
    assert stored[0] == stored[1]


def test_the_caller_encodes_rather_than_waits_and_an_interruption_there_ends_the_write_at_once(path, monkeypatch):
    caller, has_helped, encode, taken = threading.get_ident(), threading.Event(), sink.encode_block, []

    def encode_block(*arguments):
        if threading.get_ident() != caller:
            assert has_helped.wait(60)
            return encode(*arguments)
        has_helped.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(sink, "encode_block", encode_block)
    with pytest.raises(KeyboardInterrupt):
        sio.write(path, (taken.append(i) or i for i in range(100)), block_bytes=1, threads=2)
    assert len(taken) == 5  # The blocks that may be under way.


def test_each_shard_has_the_dictionaries_that_it_needs(path, tmp_path):
    texts = [element["text"] for element in varied(2400)]
    sio.write(path, texts, block_bytes=200_000, shard_bytes=1)
    assert read_record(path).manifest.features.to_read == ["light encodings", "dictionaries", "phrases"]
    files = shard_files(path)
    assert [[frame.kind for frame, *_ in frames_in(file)] for file in files[:3]] == [[1, 5, 4, 5, 3]] * 3
    assert list(sio.merge([path, path], tmp_path / "merged")) == texts * 2
    (path / "snapshot.metadata").unlink()
    sio.recover(path, tmp_path / "recovered")
    assert list(sio.open(tmp_path / "recovered")) == texts


@pytest.fixture
def sample(path):
    """A copy of the sample's file, and the offsets of its frames by their kind."""
    shutil.copytree(ENCODINGS_SAMPLE, path)
    (file,), offsets, offset = shard_files(path), {}, 0
    for frame, _, _ in frames_in(file):
        offsets.setdefault(frame.kind, []).append(offset)
        offset += frame.total_bytes
    return file, offsets


@pytest.mark.parametrize("copy", [0, 1])
@pytest.mark.parametrize("within", [20, FRAME_BYTES + 100])
def test_one_damaged_copy_of_a_dictionary_costs_nothing_but_is_reported(path, sample, tmp_path, copy, within):
    file, offsets = sample
    flip(file, offsets[DICTIONARY][copy] + within)
    texts = [element["text"] for element in varied(SAMPLE_LENGTH)]
    assert sio.open(path).to_numpy()["text"].tolist() == texts
    assert not sio.verify(path).ok
    sio.recover(path, tmp_path / "recovered")
    assert sio.open(tmp_path / "recovered").to_numpy()["text"].tolist() == texts


def test_without_its_dictionary_only_that_field_is_lost(path, sample):
    file, offsets = sample
    for offset in offsets[DICTIONARY]:
        flip(file, offset + FRAME_BYTES + 100)
    with pytest.raises(sio.CorruptSnapshotError, match=f"{offsets[DICTIONARY][0]}.*no sound copy"):
        sio.open(path)[5]
    assert_same(sio.open(path).select("price"), ({"price": element["price"]} for element in varied(SAMPLE_LENGTH)))


def test_verify_finds_an_index_that_leads_to_no_dictionary(path, sample):
    forge_index(path, lambda summary: summary.ClearField("dictionaries"))
    assert not sio.verify(path).ok


@pytest.mark.parametrize("key", sorted(EXPECTED))
def test_a_damaged_byte_costs_the_elements_of_one_page(path, sample, key):
    file, offsets = sample
    ((_, header, _),) = (found for found in frames_in(file) if found[0].kind == BLOCK)
    tensors = SnapshotTensorMetadata.FromString(header).tensor_metadata
    tensor = next(tensor for tensor in tensors if (tensor.column, tensor.role) == (sorted(EXPECTED).index(key), 0))
    flip(file, offsets[BLOCK][0] + FRAME_BYTES + len(header) + tensor.offset + 9)
    snap, expected = sio.open(path).select(key), varied(SAMPLE_LENGTH)
    page_bytes = tensor.streams[0].page_bytes * (4 if tensor.byte_planes else 1)
    sizes = (len(e[key].encode()) if key == "text" else np.asarray(e[key]).nbytes for e in expected)
    intact = 1 + int(np.searchsorted(np.fromiter(sizes, int).cumsum(), page_bytes))
    assert_same(snap[intact:], ({key: element[key]} for element in expected[intact:]))
    with pytest.raises(sio.CorruptSnapshotError, match="checksum"):
        snap.take([1, SAMPLE_LENGTH - 1])
