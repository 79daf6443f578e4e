"""Reads stay in bounded memory where the average size of an element says too little."""

import tracemalloc

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same
from tests.support.optional import need

MIB = 2**20


@pytest.fixture(autouse=True)
def quickest_threads(monkeypatch):
    """Every task is done as soon as it is queued. No timing of real threads holds more memory than that."""

    monkeypatch.setattr("snapshot_io._base.threads._POOL.start", lambda loan: False)


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_while_reading(view):
    return with_peak(lambda: sum(map(len, view)))


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1])
def test_read_ahead_is_bounded_where_a_few_elements_are_far_larger_than_the_rest(path, step):
    snap = sio.write(path, [b""] * 200_000 + [bytes(MIB)] * 300, threads=2)
    size, peak = peak_while_reading(snap[::step])
    assert size == 300 * MIB
    assert peak < 100 * MIB


def test_read_ahead_is_bounded_where_a_few_blocks_are_far_larger_than_the_rest(path):
    snap = sio.write(path, [bytes(1000)] * 1000 + [bytes(12 * MIB)] * 20, block_bytes=2000, threads=4)
    size, peak = peak_while_reading(snap)
    assert size == 1000 * 1000 + 240 * MIB
    assert peak < 100 * MIB


@pytest.fixture(scope="module", params=["columnar", pytest.param("tensorflow", marks=pytest.mark.slow)])
def sorted_by_size(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("skew") / "s"
    compression = {"columnar": "zstd", "tensorflow": "snappy"}[request.param]
    with sio.Writer(path, format=request.param, compression=compression, threads=2) as writer:
        for i in range(250):
            writer.write(np.full(MIB, i, np.uint8))
        writer.write_batch(np.zeros((30_000, 1), np.uint8))
    return writer.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda snap: snap[:250].shuffle(0),
        lambda snap: snap[:250].shuffle(0, uniform=True),
        pytest.param(lambda snap: snap.shard(0, 64).shuffle(0), marks=pytest.mark.slow),
        pytest.param(lambda snap: snap[249::-1].shuffle(0), marks=pytest.mark.slow),
    ],
)
def test_a_shuffle_of_the_large_elements_holds_a_few_windows_and_keeps_its_order(sorted_by_size, make):
    view = make(sorted_by_size)
    assert peak_while_reading(view)[1] < 4 * 32 * MIB
    assert [element[0] for element in view] == [view[i][0] for i in range(len(view))]


@pytest.mark.slow
def test_views_of_views_are_bounded_where_a_few_elements_are_far_larger_than_the_rest(path, tmp_path):
    snap = sio.write(path, ({"data": bytes(MIB * (i >= 50_000))} for i in range(50_250)), threads=2)
    numbers = sio.write(tmp_path / "numbers", ({"id": i} for i in range(len(snap))), threads=2)
    zipped = sio.zip(numbers, snap)
    for view in (zipped, zipped[50_000:].shuffle(0), sio.mix([snap, numbers], [1, 1]), sio.concat([numbers, snap])):
        size, peak = peak_while_reading(element.get("data", b"") for element in view)
        assert size == 250 * MIB
        assert peak < 4 * 32 * MIB


@pytest.mark.parametrize("gaps", [[], [None]])
def test_a_shuffled_pack_holds_a_long_sequence_once(path, format, gaps):
    if gaps and format == "tensorflow":
        gaps = [np.empty(0, np.int32)]
    rows = sio.write(path, [np.arange(200_000, dtype=np.int32)] * 3 + gaps, format=format).pack((), 1000)
    for read in (rows.shuffle(0).to_numpy, rows.shuffle(0, uniform=True).to_numpy, lambda: rows.take(range(600))):
        batch, peak = with_peak(read)
        assert np.count_nonzero(batch["segment_ids"]) == 600_000
        assert peak < 40 * MIB  # A sequence for each row would be 480 MB.


IMAGE = np.ones((128, 128, 3), np.uint8)
MOSTLY_ABSENT = {
    "absent": [{"id": -1, "image": IMAGE}, *({"id": i, "text": f"line {i}"} for i in range(4000))],
    "in a record": [{"m": {"image": IMAGE}}, {"m": {}}, *[{"m": None}] * 4000],
    "in a list": [{"turns": [{"image": IMAGE}]}, *[{"turns": [{"text": "hi"}] * 4}] * 1000],
}


@pytest.mark.parametrize("name", MOSTLY_ABSENT)
@pytest.mark.parametrize(
    "copy",
    [
        sio.convert,
        lambda snap, target: sio.convert(
            sio.concat([snap[:1], snap[1:]]),
            target,
            hints={"id": sio.TensorSpec((), "int64")} if "id" in snap.spec else None,
        ),
        lambda snap, target: sio.recover(snap.info.path, target),
    ],
)
def test_a_copy_makes_no_zeros_for_absent_arrays(path, tmp_path, name, copy):
    snap = sio.write(path, MOSTLY_ABSENT[name])
    _, peak = with_peak(lambda: copy(snap, tmp_path / "copy"))
    assert peak < 40 * MIB  # The zeros would be 197 MB.
    assert sio.open(tmp_path / "copy").spec == snap.spec
    assert_same(sio.open(tmp_path / "copy"), snap)


@pytest.mark.parametrize("name", MOSTLY_ABSENT)
def test_an_arrow_stream_of_absent_arrays_has_small_batches(path, name):
    pa = need("pyarrow")
    snap = sio.write(path, MOSTLY_ABSENT[name])
    sizes = [(batch.num_rows, batch.nbytes) for batch in pa.RecordBatchReader.from_stream(snap)]
    assert sum(rows for rows, _ in sizes) == len(snap)
    assert max(size for _, size in sizes) < 16 * MIB


def test_pack_and_split_make_no_zeros_for_absent_arrays(path):
    snap = sio.write(path, [{"seq": np.ones(5000, np.int32)}, *[{}] * 10_000])
    for count in (lambda: len(snap.pack("seq", 5000)), lambda: min(map(len, snap.split([0.5, 0.5], key="seq")))):
        found, peak = with_peak(count)
        assert found <= 1 and peak < 40 * MIB  # The zeros would be 200 MB.
