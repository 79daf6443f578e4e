"""recover never takes another snapshot's elements, and keeps what a damaged file can be shown to own."""

import shutil

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import flip, ids, noise, shard_files

TENSORFLOW = [{"format": "tensorflow", "compression": name} for name in ("none", "snappy", "gzip", "zlib")]
FORMATS = [*TENSORFLOW, {"compression": "zstd"}, {"compression": "none"}]
IN_TENS = {"block_bytes": 1200}  # Ten elements of noise(..., 112) to a block.


def recovered(path):
    report = sio.recover(path, path.with_name("out"), mode="overwrite")
    saved = ids(sio.open(path.with_name("out")))
    assert (report.ok, report.num_elements) == (False, len(saved))
    return saved


def replace_shard(path, elements, **options):
    sio.write(path.with_name("other"), elements, **options)
    return shutil.copy(shard_files(path.with_name("other"))[0], shard_files(path)[0])


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("count", [7, 40, pytest.param(55, marks=pytest.mark.slow)])
@pytest.mark.parametrize("block_bytes", [None, pytest.param(1200, marks=pytest.mark.slow)])
def test_a_foreign_shard_of_any_size_whole_or_cut(path, options, count, block_bytes):
    sio.write(path, noise(40, 112), block_bytes=block_bytes, **options)
    file = replace_shard(path, noise(count, 112, start=1000), block_bytes=block_bytes, **options)
    assert recovered(path) == []
    file.write_bytes(file.read_bytes()[:-50])
    assert recovered(path) == []


def test_a_foreign_shard_of_the_same_size_with_fewer_elements(path):
    sio.write(path, [{"id": i, "data": bytes(10)} for i in range(4)], format="tensorflow")
    size = shard_files(path)[0].stat().st_size
    file = replace_shard(path, [{"id": 1000 + i, "data": bytes(73)} for i in range(2)], format="tensorflow")
    assert file.stat().st_size == size
    assert recovered(path) == []


def test_a_foreign_shard_of_the_same_size_that_is_damaged_too(path):
    sio.write(path, noise(20, 112), format="tensorflow")
    flip(replace_shard(path, noise(20, 112, start=1000), format="tensorflow"), 1000)
    assert recovered(path) == []


@pytest.mark.parametrize("options", TENSORFLOW, ids=str)
def test_another_version_that_starts_with_the_same_blocks(path, options):
    sio.write(path, noise(40, 112), **IN_TENS, **options)
    file = replace_shard(path, noise(20, 112) + noise(8, 112, start=1000), **IN_TENS, **options)
    assert recovered(path) == list(range(20))
    file.write_bytes(file.read_bytes()[:-50])
    assert recovered(path) == list(range(20))


@pytest.mark.parametrize("options", [TENSORFLOW[0], FORMATS[-1]], ids=str)
def test_a_copy_of_another_shard_that_stopped_half_way_over_this_one(path, options):
    sio.write(path, noise(40, 112), **IN_TENS, **options)
    own = shard_files(path)[0].read_bytes()
    file = replace_shard(path, noise(40, 112, start=1000), **IN_TENS, **options)
    middle = len(own) * 3 // 8
    file.write_bytes(file.read_bytes()[:middle] + own[middle:])
    assert recovered(path) == list(range(20, 40))


@pytest.mark.parametrize("options", TENSORFLOW, ids=str)
def test_a_cut_copy_gives_its_whole_blocks_and_says_how_to_get_the_rest(path, options):
    run = path / sio.write(path, noise(40, 112), **IN_TENS, **options).info.run_id
    file = shard_files(path)[0]
    file.write_bytes(file.read_bytes()[:-300])
    assert recovered(path) == list(range(30))
    assert any("recover the run's folder" in note for note in sio.verify(path).notes)
    sio.recover(run, path.with_name("trusted"))
    trusted = ids(sio.open(path.with_name("trusted")))
    assert trusted == list(range(len(trusted)))
    assert len(trusted) >= (35 if options["compression"] == "none" else 30)


@pytest.mark.parametrize("options", TENSORFLOW, ids=str)
@pytest.mark.parametrize("change", [lambda data: data[:700] + data[760:], lambda data: data[:700] + b"x" + data[700:]])
def test_blocks_that_have_moved_are_found(path, options, change):
    sio.write(path, noise(40, 112), **IN_TENS, **options)
    file = shard_files(path)[0]
    file.write_bytes(change(file.read_bytes()))
    assert recovered(path)[-30:] == list(range(10, 40))


def test_a_flip_anywhere_in_a_file_of_one_block_costs_one_element_at_most(path):
    sio.write(path, [{"id": np.int8(i)} for i in range(3)], format="tensorflow")
    file = shard_files(path)[0]
    for offset in range(file.stat().st_size):
        flip(file, offset)
        assert sio.verify(path).num_elements >= 2
        flip(file, offset)
