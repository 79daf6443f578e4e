"""The kernel that reads rows straight into their result, against the Python that it stands in for."""

import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._formats.columnar.block_decoding import StoredBlock
from snapshot_io._formats.columnar.gather import KernelShard
from snapshot_io._views.snapshot import view_of
from tests.support import strategies
from tests.support.elements import assert_same, exact, records, row_of
from tests.support.fetched import fetched
from tests.support.forging import forge_block
from tests.support.memory import kept_bytes, tracing
from tests.support.untidy import HINTS, untidy, untidy_as_read
from tests.support.varied import stored_as, varied
from tests.support.version_1001 import put_1001

pytestmark = pytest.mark.skipif(not hasattr(_kernels.compiled, "Gatherer"), reason="the extension is not in use")


def python_may_not_read():
    return mock.patch.multiple(StoredBlock, read=None, read_one=None, take=None, read_items=None, shapes=None)


def check_every_way(snap, expected, indices):
    wanted = [expected[index] for index in indices]
    assert_same(snap, expected)
    assert_same(map(snap.__getitem__, indices), wanted)
    assert_same(snap.__getitems__(indices), wanted)
    assert_same(snap[indices[0] :], expected[indices[0] :])
    assert_same(snap[indices], wanted)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Several shards of several blocks, with every encoding."""
    path, elements = tmp_path_factory.mktemp("large") / "data.snap", varied(3000)
    sio.write(path, elements, block_bytes=400_000, shard_bytes=200_000)
    return path, elements


@given(strategies.datasets(), st.sampled_from([1, 100, None]), st.sampled_from(["zstd", None]), st.data())
def test_it_reads_any_elements_by_itself(dataset, block_bytes, compression, choices):
    spec, elements = dataset
    with tempfile.TemporaryDirectory() as folder:
        snap = sio.write(
            folder, elements, spec=spec, block_bytes=block_bytes, shard_bytes=3000, compression=compression
        )
        if elements:
            with python_may_not_read():
                check_every_way(snap, elements, choices.draw(st.lists(st.integers(0, len(elements) - 1), min_size=1)))
                with fetched():
                    check_every_way(sio.open(folder), elements, [len(elements) - 1, 0])


def test_it_reads_every_encoding_by_itself(large):
    path, elements = large
    snap = sio.open(path)
    assert snap.info.num_shards > 1
    with python_may_not_read():
        check_every_way(snap, elements, np.random.default_rng(0).integers(3000, size=300).tolist())


def test_it_reads_every_encoding_from_fetched_bytes(large):
    path, elements = large
    with python_may_not_read(), fetched():
        check_every_way(sio.open(path), elements, np.random.default_rng(0).integers(3000, size=300).tolist())


def test_it_reads_an_empty_row_of_byte_planes(path):
    elements = [{"widened": element["widened"][:number]} for number, element in enumerate(varied(600))]
    snap = sio.write(path, elements)
    assert stored_as(path) == {"widened": "planes"}
    with python_may_not_read():
        assert_same([snap[0]], elements[:1])


def test_it_reads_version_1001_by_itself(path):
    with python_may_not_read():
        check_every_way(sio.open(put_1001(path, "thirty")), records(30), [29, 3, 3, 17])


@pytest.mark.parametrize("place", [nullcontext, fetched])
def test_ranges_may_overlap_and_come_in_any_order(large, place):
    path, elements = large
    ranges = [(2900, 3000), (5, 2000), (10, 11), (0, 700), (10, 11), (1999, 2001)]
    with python_may_not_read(), place():
        view = view_of(sio.open(path))
        chunk = view.table.read(*np.array(ranges).T, view.projection.columns)
    assert_same(view.projection.elements(chunk), [elements[i] for one in ranges for i in range(*one)])


@pytest.mark.parametrize("place", [nullcontext, fetched])
def test_it_reads_overlapping_ranges_of_items_in_every_encoding_by_itself(large, place):
    path, elements = large
    positions = np.array([2999, 7, 7, 8, 1500, 7])
    with python_may_not_read(), place():
        table = view_of(sio.open(path)).table
        for column, key in enumerate(sorted(elements[0])):
            arrays = [np.array(elements[position][key], object).reshape(-1) for position in positions]
            sizes = table.shapes(positions, column).prod(axis=1)
            assert sizes.tolist() == list(map(len, arrays))
            starts, stops = sizes * [0, 1, 2, 4, 3, 0] // 4, sizes * [4, 3, 4, 4, 4, 2] // 4
            expected = [item for own, a, b in zip(arrays, starts, stops, strict=True) for item in own[a:b]]
            items = table.read_items(positions, column, starts, stops)
            assert exact(items) == exact(np.array(expected, items.dtype))


def test_python_reads_only_the_blocks_that_need_converting(path):
    values = [*range(40), *np.arange(40, 100) + 0.5]
    snap = sio.write(path, values, block_bytes=80)
    with mock.patch.object(StoredBlock, "read", autospec=True, side_effect=StoredBlock.read) as read:
        assert snap.take([99, 3, 50, 6, 3, 77]).tolist() == [99.5, 3, 50.5, 6, 3, 77.5]
    assert [call.args[2:4] for call in read.call_args_list] == [(3, 7)]


@pytest.mark.parametrize("count", [0, 2])
def test_ranges_that_reach_no_block_are_handed_back(count):
    gatherer = _kernels.compiled.Gatherer(np.int64([0, 5]).tobytes(), (), None, np.empty)
    starts, without_blocks = np.arange(count, dtype=np.int64), KernelShard(b"", b"", None, None)
    assert (
        gatherer.read(lambda shard: without_blocks, None, starts, starts + 1, None, 0, False).tolist() == [True] * count
    )


@pytest.mark.parametrize("block_bytes", [1, 2000])
def test_blocks_of_many_schemas(path, block_bytes):
    snap = sio.write(path, untidy(), hints=HINTS, block_bytes=block_bytes)
    check_every_way(snap, untidy_as_read(), [7, 39, 0, 21, 21, 38, 2])


def test_threads_share_a_reader(large):
    path, elements = large
    snap = sio.open(path)
    draws = np.random.default_rng(1).integers(3000, size=(16, 20)).tolist()
    with ThreadPoolExecutor(4) as pool:
        for indices, batch in zip(draws, pool.map(snap.take, draws), strict=True):
            assert_same((row_of(batch, row) for row in range(20)), (elements[index] for index in indices))


def test_a_take_reads_only_the_pages_that_it_needs(path):
    snap = sio.write(path, np.random.default_rng(0).random((8192, 64)))
    snap.take(range(0, 8192, 2048))
    with sio.profile() as profile:
        snap.take(range(5, 8192, 512))
    assert 16 * 400 < profile.stages["storage"].bytes < 16 * 4096


def test_reads_leak_nothing(large):
    snap = sio.open(large[0])

    def read():
        for index in range(0, 3000, 100):
            snap[index], snap.take([index, 5])
        gc.collect()
        return kept_bytes(), sys.getrefcount(np.dtype(np.float32))

    with tracing():
        before, after = [read() for _ in range(3)][1:]
    assert after[0] - before[0] < 30 * 16  # The smallest object, left once by each call of either kind.
    assert after[1] == before[1]


def outcomes(path):
    found = []
    for read in (list, lambda snap: snap.__getitems__([-1, 0, 1]), lambda snap: [snap[1], snap[-2]]):
        try:
            found.append([exact(element) for element in read(sio.open(path, threads=1))])
        except sio.SnapshotError as error:
            found.append(type(error))
    return found


NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 33, 1024, 2**20, 2**30, 2**31 - 1])


@given(st.sampled_from(sorted(varied(1)[0])), st.data())
def test_a_forged_block_reads_the_same_on_both_paths(key, choices):
    def change(header, body):
        tensor = choices.draw(st.sampled_from(header.tensor_metadata))
        stream = choices.draw(st.sampled_from(tensor.streams))
        places = [(tensor, "offset"), (tensor, "tensor_size_bytes"), (tensor, "column"), (tensor, "role")]
        places += [(stream, name) for name in ("codec", "page_bytes", "value_bytes", "parameter", "dictionary")]
        places += [(dim, "size") for dim in tensor.tensor_shape.dim]
        if choices.draw(st.booleans()):
            setattr(*choices.draw(st.sampled_from(places)), choices.draw(NUMBERS))
            return body
        at = tensor.offset + choices.draw(st.integers(0, 40))
        return body[:at] + bytes([choices.draw(st.integers(0, 255))]) + body[at + 1 :]

    with tempfile.TemporaryDirectory() as folder:
        path = sio.write(folder, [{key: element[key]} for element in varied(80)]).info.path
        forge_block(Path(path), change)
        with mock.patch.object(_kernels, "compiled", None):
            expected = outcomes(path)
        assert outcomes(path) == expected
        with fetched(only_planned=False):
            assert outcomes(path) == expected
