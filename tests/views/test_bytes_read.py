"""A view fetches only what it needs."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same

COUNT = 600


@pytest.fixture
def opened(web, path):
    """The same elements on a disk and behind a URL. They don't compress, and nearly all their bytes are in `data`."""
    random = np.random.default_rng(0)
    elements = ({"id": i, "data": random.integers(0, 256, 4000 + i, np.uint8)} for i in range(COUNT))
    return sio.write(path, elements, block_bytes=100_000), sio.open(f"{web.url}/{path.name}")


def zipped(snap):
    return sio.zip(snap.select("data"), snap.select("id")[::-1])


# Each view, and the most that reading it may fetch, as a share of the snapshot.
CASES = {
    "indices": (lambda snap: snap[[590, 3, 3, 200]], 0.1),
    "mask": (lambda snap: snap[np.arange(COUNT) // 60 == 4], 0.2),
    "split": (lambda snap: snap.split([0.9, 0.1], key="id")[1].select("id"), 0.05),
    "part of a concat": (lambda snap: sio.concat([snap, snap])[COUNT - 30 : COUNT + 30], 0.25),
    "field of a zip": (lambda snap: zipped(snap).select("id"), 0.05),
    "zip of a shuffle": (lambda snap: zipped(snap.shuffle(0)), 1.2),
    "start of a mix": (lambda snap: sio.mix([snap, snap[300:]], [2, 1])[:60], 0.25),
    "mix of shuffles": (lambda snap: sio.mix([snap[:400].shuffle(0), snap[400:].shuffle(1)], [2, 1]), 1.2),
    "shuffled mix": (lambda snap: sio.mix([snap[:400].shuffle(0), snap[400:]], [2, 1]).shuffle(1), 1.3),
    "rows of a pack": (lambda snap: snap.pack("data", 1000)[1500:1510], 0.1),
    "rows of a whole pack": (lambda snap: snap.pack("data", 10_000, whole=True)[[7, 200]], 0.1),
    "pack of a mix": (lambda snap: sio.mix([snap[:400].shuffle(0), snap[400:]], [2, 1]).pack("data", 999), 1.3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_bytes_fetched(opened, web, name):
    (local, remote), (make, most) = opened, CASES[name]
    web.bytes_sent = 0
    assert_same(make(remote), make(local))
    assert web.bytes_sent < most * local.info.stored_bytes


@pytest.mark.slow
def test_a_few_elements_of_a_large_shard_fetch_only_their_own_blocks_tables_of_pages(web, path):
    noise = np.random.default_rng(0).integers(0, 256, (120, 1024, 1000), np.uint8)
    with sio.Writer(path) as writer:
        for batch in noise:
            writer.write_batch(batch)
    remote = sio.open(f"{web.url}/{path.name}")
    web.bytes_sent, indices = 0, [5, 30_000, 60_000, 90_000, 120_000]
    assert np.array_equal(remote.take(indices), noise.reshape(-1, 1000)[indices])
    # The tables of all the blocks take 120 kB.
    assert web.bytes_sent < 60_000
