"""How many requests a read takes, and that they overlap."""

import threading

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, noise, shard_files
from tests.support.isolation import run_isolated
from tests.support.optional import need


def write_shards(path, format, count, element_bytes):
    elements = noise(2 * count, element_bytes)
    if format == "tensorflow":
        sio.write(path, elements, format=format, num_shards=count)
    else:
        sio.write(path, elements, shard_bytes=2 * element_bytes, block_bytes=2 * element_bytes)
    assert len(shard_files(path)) == count
    return elements


@pytest.mark.parametrize("element_bytes", [1000, 40_000])
def test_a_scan_never_asks_for_a_size_that_the_manifest_has(web, path, format, element_bytes):
    elements = write_shards(path, format, 12, element_bytes)
    snap = sio.open(f"{web.url}/{path.name}")
    web.requests.clear()
    assert_same(snap, elements)
    needs_index = format == "columnar" and element_bytes > 1000
    assert [request.method for request in web.requests] == ["GET"] * (24 if needs_index else 12)


def test_small_shards_are_fetched_side_by_side(web, path, format):
    elements = write_shards(path, format, 32, 1000)
    snap = sio.open(f"{web.url}/{path.name}")
    lock, waiting, enough = threading.Lock(), [], threading.Event()

    def answer_once_four_wait(request, reply):
        with lock:
            waiting.append(request)
            if len(waiting) == 4:
                enough.set()
        return reply if enough.wait(30) else reply._replace(status=400)

    web.tamper = answer_once_four_wait
    assert_same(snap, elements)


@pytest.mark.slow
def test_hugging_face_cases():
    need("huggingface_hub")
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    run_isolated("pytest", "-q", "tests/storage/hugging_face_cases.py", environment=environment)
