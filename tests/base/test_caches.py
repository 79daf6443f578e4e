"""All caches stay within one budget, whatever happens to them and to the thread that counts."""

import sys
from contextlib import suppress

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._base import caches
from snapshot_io._base.caches import Cache
from tests.support.memory import kept_bytes, tracing

MIB = 2**20


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    monkeypatch.setattr(caches, "_BUDGET", caches._Budget())
    monkeypatch.setattr(caches, "BUDGET_BYTES", MIB)


def test_a_cache_may_go_before_its_entry_is_counted():
    class Busy:
        """It is freed in the middle of the counting, where another thread could run as well."""

        def __del__(self):
            Cache().put("brief", 1)

    cache = Cache()
    cache.put("old", Busy(), MIB * 3 // 4)
    cache.put("new", 2, MIB * 3 // 4)
    assert (cache.get("old"), cache.get("new")) == (None, 2)


@pytest.mark.parametrize("calls", range(8))
def test_entries_are_still_forgotten_after_a_ctrl_c(calls):
    left = iter(range(calls))

    def interrupt(frame, event, function):
        # Python looks for signals when a function of C returns.
        if event == "c_return" and frame.f_code.co_filename == caches.__file__ and next(left, None) is None:
            raise KeyboardInterrupt

    cache = Cache()
    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            cache.put("interrupted", 0)
        finally:
            sys.setprofile(None)
    for key in ("old", "new"):
        cache.put(key, 1, MIB * 3 // 4)
    assert (cache.get("old"), cache.get("new")) == (None, 1)


@pytest.mark.slow
def test_blocks_of_many_short_strings_weigh_what_they_hold(path, monkeypatch):
    monkeypatch.setattr("snapshot_io._formats.columnar.table.has_kernel", lambda: False)
    words = np.array(["a", "few", "short", "words"] * 250, object)
    snap = sio.write(path, ({"words": words[: 900 + i % 100]} for i in range(600)), block_bytes=2**17)
    with tracing():
        assert [len(snap[i]["words"]) for i in range(0, 600, 10)] == [900 + i % 100 for i in range(0, 600, 10)]
        assert kept_bytes() < 1.5 * MIB
