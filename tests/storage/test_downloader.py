"""The downloader: which requests it makes, how many at once, and what it does when a server misbehaves."""

import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapshot_io._base.threads import Cancelled, TaskQueue
from snapshot_io._storage.base import FileRange, SizeMismatch
from snapshot_io._storage.locate import storage_at
from tests.support.optional import need
from tests.support.ranges import Files, watch_own_client
from tests.support.web import Reply, serving

need("fsspec"), need("pycurl")
from snapshot_io._storage import downloader  # noqa: E402

MIB = 2**20


@pytest.fixture
def left(monkeypatch):
    return watch_own_client(monkeypatch)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def own_downloader(monkeypatch):
    """Its limits are not those that earlier tests have left."""
    monkeypatch.setattr(downloader, "_downloaders", {})


def spans(ranges):
    return sorted(
        {(part.start, part.stop) for part in downloader.join_ranges([FileRange("a", 10**9, *r) for r in ranges])}
    )


def test_small_gaps_are_always_joined_and_the_smallest_of_the_others_while_the_waste_is_low():
    assert spans([(4000, 1), (0, 1), (9000, 1)]) == [(0, 4001), (9000, 9001)]
    ranges = [(0, 50_000), (70_000, 50_000), (130_000, 50_000), (195_000, 50_000)]
    assert spans(ranges) == [(0, 50_000), (70_000, 245_000)]
    assert len(spans([(0, 50 * MIB), (52 * MIB, 50 * MIB)])) == 2


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 300_000), st.integers(1, 60_000)), max_size=20))
def test_each_range_lies_in_its_part_and_no_byte_is_fetched_twice(wanted):
    ranges = [FileRange(name, 10**6, offset, size) for name, offset, size in wanted]
    parts = downloader.join_ranges(ranges)
    for (name, _, offset, size), part in zip(ranges, parts, strict=True):
        assert (part.name, min(part.start, offset), max(part.stop, offset + size)) == (name, part.start, part.stop)
    for one, other in itertools.combinations(set(parts), 2):
        assert one.name != other.name or one.stop < other.start or other.stop < one.start


def test_ranges_in_any_order_that_overlap_or_are_empty_or_long(web, tmp_path, left):
    files = Files(tmp_path, count=500)
    size, draw = 5_000_000, random.Random(0)
    ranges = [FileRange(name, size, draw.randrange(size), draw.randrange(9000)) for name in [*files.data] * 20]
    files.check(storage_at(web.url), [*ranges, ranges[0], FileRange("a", size, 5, 0), FileRange("a", size, size, 9)])
    web.requests.clear()
    files.check(storage_at(web.url), [FileRange("a", size, 3, size), FileRange("a", size, 2 * MIB, 10)])
    assert len(web.requests) == 3
    assert not left


def test_a_file_of_another_size_is_named_whichever_range_is_read(web, files):
    with pytest.raises(SizeMismatch, match=r"^a$"):
        storage_at(web.url).read_ranges([files.ranges[-1], FileRange("a", 50_000, 0, 10)])


def test_a_whole_file_may_come_as_if_there_were_no_range(web, files, left):
    web.has_ranges = False
    files.check(storage_at(web.url), [FileRange("a", 40_000, 0, 40_000)])
    assert not left


@pytest.mark.parametrize("header", [("Transfer-Encoding", "chunked"), ("Content-Encoding", "aws-chunked")])
def test_a_reply_may_come_in_chunks_or_say_how_it_was_uploaded(web, files, left, header):
    web.fail("", lambda reply: reply._replace(headers=[*reply.headers, header]))
    files.check(storage_at(web.url))
    assert not left


def test_the_general_client_takes_over_if_libcurl_is_missing_or_fails(web, files, monkeypatch, left):
    monkeypatch.setattr(downloader._Request, "prepare", lambda *arguments: 1 / 0)
    files.check(storage_at(web.url))
    monkeypatch.setattr("snapshot_io._storage.links.IS_AVAILABLE", False)
    monkeypatch.setattr(downloader, "download", None)
    files.check(storage_at(web.url))
    assert len(left) == 16


@pytest.mark.parametrize(("limit", "value"), [("_MAX_REQUESTS", 20), ("_MAX_BYTES", 2000)])
def test_the_requests_and_bytes_in_flight_are_bounded_for_all_threads(
    web, tmp_path, own_downloader, monkeypatch, left, limit, value
):
    monkeypatch.setattr(downloader, limit, value)
    files, storage, counts = Files(tmp_path, count=20), storage_at(web.url), []
    files.check(storage, files.ranges[:1])
    (own,) = downloader._downloaders.values()
    together = threading.Barrier(20, lambda: counts.append(len(own._running)), timeout=60)
    web.tamper = lambda request, reply: (together.wait(), reply)[1]
    other = threading.Thread(target=files.check, args=(storage,))
    other.start()
    files.check(storage)
    other.join()
    assert (counts, left) == ([20] * 4, [])


def test_each_failure_costs_one_more_request(web, tmp_path, left):
    def fail_once(request, reply):
        if (key := (request.path, request.headers["Range"])) in seen:
            return reply
        seen.add(key)
        broken_off = Reply(206, reply.body[:50], [*reply.headers, ("Content-Length", 100)])
        return [Reply(503, b"busy"), Reply(500), None, broken_off, reply._replace(body=b"short")][next(turns) % 5]

    files, seen, turns, web.tamper = Files(tmp_path, count=10), set(), itertools.count(), fail_once
    files.check(storage_at(web.url))
    assert (len(web.requests), left) == (40, [])


def test_a_slow_request_is_sent_again(web, tmp_path, monkeypatch, left):
    def hold_the_first(request, reply):
        if next(turns) == 0:
            is_done.wait(60)
        return reply

    files, storage = Files(tmp_path, count=15), storage_at(web.url)
    with monkeypatch.context() as patient:
        patient.setattr(downloader, "_HEDGED_SHARE", 0.05)
        patient.setattr(downloader.Download, "patience", lambda self: 1e9)
        files.check(storage)
    turns, is_done, web.tamper = itertools.count(), threading.Event(), hold_the_first
    files.check(storage, files.ranges[:1])
    is_done.set()
    assert (len(web.requests), left) == (32, [])


def test_few_requests_are_sent_again_however_many_are_slow(monkeypatch):
    monkeypatch.setattr(downloader, "_HEDGED_SHARE", 0.05)  # The servers of other tests turn hedging off.
    pace = downloader._Pace()
    for _ in range(210):
        pace.note_reply(0.03, 1000)
    assert not pace.pay_for_hedge(2 * MIB)
    assert sum(pace.pay_for_hedge(1000) for _ in range(200)) == 10


@pytest.mark.slow
def test_a_silent_server_is_left_to_the_general_client(web, files, own_downloader, monkeypatch, left):
    monkeypatch.setattr(downloader, "_SILENCE_SECONDS", 1)
    is_done = threading.Event()
    web.tamper = lambda request, reply: (request.headers["User-Agent"] != "snapshot_io" or is_done.wait(60)) and reply
    files.check(storage_at(web.url), files.ranges[:1])
    is_done.set()
    assert len(left) == 1


def test_the_limit_falls_while_a_store_says_to_slow_down_and_then_recovers():
    pace = downloader._Pace()
    for number in range(1, 1051):
        pace.note_reply(0.03, 1000) if number % 100 else pace.slow_down(b"")
    assert pace.limit >= 512, "a stray refusal is soon forgotten"
    for _ in range(100):
        pace.slow_down(b"")
    assert pace.limit == 4
    for _ in range(800):
        pace.note_reply(0.03, 1000)
    assert pace.limit >= 512


def test_a_store_that_says_to_slow_down_gets_fewer_requests_at_once(web, tmp_path, own_downloader, no_waiting, left):
    def refuse_once(request, reply):
        with lock:
            tries[key := (request.path, request.headers["Range"])] += 1
        return reply if tries[key] > 1 else Reply(429)

    files, storage, tries, lock = (
        Files(tmp_path, count=20),
        storage_at(web.url),
        collections.Counter(),
        threading.Lock(),
    )
    web.tamper = refuse_once
    files.check(storage)
    (own,), counts = downloader._downloaders.values(), []
    web.tamper = lambda request, reply: counts.append(len(own._running)) or reply
    files.check(storage)
    assert max(counts) < 20
    assert not left


def test_no_request_is_sent_before_the_time_that_a_store_names(web, files, left):
    times = []
    web.tamper = lambda request, reply: (
        times.append(time.monotonic()) or (reply if len(times) > 1 else Reply(503, headers=[("Retry-After", 1)]))
    )
    files.check(storage_at(web.url), files.ranges[:1])
    assert times[1] - times[0] >= 1
    assert not left


def test_a_redirect_is_followed_once_for_each_file_and_without_the_secrets(web, tmp_path, files, left):
    with serving(tmp_path) as other:
        web.tamper = lambda request, reply: Reply(302, headers=[("Location", f"{other.url}{request.path}?s=%2F%7e")])
        storage = storage_at(f"http://user:sesame@{web.host}", {"headers": {"Key": "sesame"}})
        assert storage.read_small("a", 10) == files.data["a"][:10]
        files.check(storage), files.check(storage)
        secrets = [(request.headers["Key"], request.headers["Authorization"]) for request in web.requests]
        assert secrets == [("sesame", "Basic dXNlcjpzZXNhbWU=")] * 2
        assert {request.query for request in other.requests} == {"s=%2F%7e"}
        assert not {"Key", "Authorization"} & {name for request in other.requests for name in request.headers}
        assert not left


def test_redirects_without_end(web, files, no_waiting):
    web.tamper = lambda request, reply: Reply(307, headers=[("Location", request.path)])
    with pytest.raises(OSError, match="TooManyRedirects"):
        files.check(storage_at(web.url), files.ranges[:1])


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_cancels_what_is_under_way(web, files, own_downloader):
    together = threading.Barrier(len(files.ranges), lambda: os.kill(os.getpid(), signal.SIGINT), timeout=60)
    storage, is_done = storage_at(web.url), threading.Event()
    web.tamper = lambda request, reply: (together.wait(), is_done.wait(60), reply)[-1]
    with pytest.raises(KeyboardInterrupt):
        files.check(storage)
    web.tamper = lambda request, reply: reply
    files.check(storage)
    (own,) = downloader._downloaders.values()
    assert not own._running
    is_done.set()


@pytest.mark.parametrize("options", [{}, {"cookies": {"for": "the general client"}}])
def test_a_task_that_is_cancelled_stops_waiting(web, files, options):
    def hold(request, reply):
        has_begun.set()
        is_done.wait(60)

    has_begun, is_done, web.tamper, queue = threading.Event(), threading.Event(), hold, TaskQueue(1)
    task = queue.submit(lambda: files.check(storage_at(web.url, options)))
    has_begun.wait(60)
    queue.close()
    with pytest.raises(Cancelled):
        task.result()
    is_done.set()


def test_a_task_that_is_cancelled_tries_nothing_again(web):
    def refuse(request, reply):
        is_submitted.wait(60)
        queue.cancel()
        return Reply(500)

    is_submitted, web.tamper, queue = threading.Event(), refuse, TaskQueue(1)
    task = queue.submit(lambda: storage_at(web.url).is_file("a"))
    is_submitted.set()
    with pytest.raises(Cancelled):
        task.result()
    assert len(web.requests) == 1


SCRIPT = """
import asyncio, os, sys, warnings
from snapshot_io._storage import remote
from snapshot_io._storage.base import FileRange
from snapshot_io._storage.locate import storage_at

warnings.filterwarnings("ignore", ".*fork")
del remote._read_parts
storage, ranges = storage_at(sys.argv[1]), [FileRange("a", 40_000, 10_000 * n, 9) for n in range(4)]

async def in_a_notebook():
    return storage.read_ranges(ranges)

first = asyncio.run(in_a_notebook())
if hasattr(os, "fork"):
    if not os.fork():
        sys.exit(storage.read_ranges(ranges) != first)
    assert os.wait()[1] == 0
assert storage.read_ranges(ranges) == first
"""


def test_in_a_running_loop_and_on_both_sides_of_a_fork_and_nothing_warns_at_exit(web, files):
    result = subprocess.run([sys.executable, "-W", "always", "-c", SCRIPT, web.url], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
    assert len(web.requests) == (12 if hasattr(os, "fork") else 8)
