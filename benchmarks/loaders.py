"""Shuffled epochs beside other loaders, in one process and in two that are ranks of one job."""

import contextlib
import gc
import multiprocessing
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.loader_peers import LOADERS, ROW_LENGTH, WEIGHTS, Rank, decoded, go_offline
from benchmarks.method import Session, drain
from benchmarks.suites import OURS

TASKS = {"tokens": "tokens", "packed": "mixed and packed", "jpegs": "jpegs"}
MEASURES = {1: "loader, one process", 2: "loader, two processes"}
BEST = "the best peer"
_THREADS, _JPEGS = 2, 1024
# A peer that mixes at random ends a little early, and none packs its last few rows.
_LEAST_PACKED = 0.9
# A peer that takes this many times as long as the best one is timed only once.
_HOPELESS = 4


def _write(name: str, path: Path, sources: dict[str, list[data.Element]]) -> None:
    path.mkdir()
    for source, elements in sources.items():
        LOADERS[name].write(path / source, elements)


def _run(name: str, task: str, path: Path, rank: Rank) -> None:
    drain(getattr(LOADERS[name], task)(path, rank))


def _facts(task: str, batches: Any) -> np.ndarray:
    """A number for each element, or for each token that was packed."""
    if task == "packed":
        return np.concatenate([batch["ids"][batch["segment_ids"] > 0] for batch in batches])
    pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
    if task == "tokens":
        return np.array([zlib.crc32(text, zlib.crc32(np.asarray(ids, np.int32).tobytes())) for ids, text in pairs])
    return np.array([int(image.sum()) + 2**40 * int(label) for image, label in pairs])


def _observe(name: str, task: str, path: Path, rank: Rank) -> np.ndarray:
    facts = _facts(task, getattr(LOADERS[name], task)(path, rank))
    gc.collect()
    gc.freeze()  # Otherwise a timed run pays for a sweep over every library that is loaded.
    return facts


def _expected(task: str, sources: dict[str, list[data.Element]]) -> np.ndarray:
    if task == "packed":
        return np.concatenate([element["ids"] for element in sources["tokens"]])
    if task == "tokens":
        return _facts(task, (([e["ids"]], [e["text"]]) for e in sources["tokens"]))
    return _facts(task, (([decoded(e["jpeg"], np.random.default_rng(0))], [e["label"]]) for e in sources["jpegs"]))


def _check(name: str, task: str, got: np.ndarray, expected: np.ndarray) -> None:
    if task == "packed":
        stored = np.bincount(expected)
        is_right = (np.bincount(got, minlength=len(stored)) <= stored).all()
        is_right &= len(got) >= _LEAST_PACKED * len(expected) - 100 * ROW_LENGTH
        is_right &= name != OURS or len(got) >= len(expected) - 10 * ROW_LENGTH
    else:
        is_right = np.array_equal(np.sort(got), np.sort(expected)) and not np.array_equal(got, expected)
    if not is_right:
        raise AssertionError(f"{name} gave a wrong or unshuffled epoch of {task}")


def _on_ranks(pools: list[ProcessPoolExecutor], work: Callable[..., Any], *arguments: Any) -> list[Any]:
    ranks = [Rank(number, len(pools), _THREADS // len(pools)) for number in range(len(pools))]
    futures = [pool.submit(work, *arguments, rank) for pool, rank in zip(pools, ranks, strict=True)]
    return [future.result() for future in futures]


def loaders(session: Session) -> None:
    """The processes are started beforehand. An epoch includes opening the files and making the pipeline."""
    tokens = data.load("tokens", session.scale, session.cache).elements
    jpegs = data.load("jpegs", session.scale, session.cache).elements[:_JPEGS]
    ids, cut = [{"ids": element["ids"]} for element in tokens], round(len(tokens) * WEIGHTS[0])
    sources = {"tokens": tokens, "large": ids[:cut], "small": ids[cut:], "jpegs": jpegs}
    spawning = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawning, go_offline)) for _ in range(max(MEASURES))]
        writes = [pools[n % 2].submit(_write, name, session.path(name), sources) for n, name in enumerate(LOADERS)]
        drain(write.result() for write in writes)
        for task, title in TASKS.items():
            expected = _expected(task, sources)
            for count, measure in MEASURES.items():
                runs, seconds, elements = {}, {}, len(jpegs if task == "jpegs" else tokens)
                for name in LOADERS:
                    arguments = name, task, session.path(name)
                    shares = _on_ranks(pools[:count], _observe, *arguments)
                    _check(name, task, np.concatenate(shares), expected)
                    runs[name] = partial(_on_ranks, pools[:count], _run, *arguments)
                    start = time.perf_counter()
                    runs[name]()
                    seconds[name] = time.perf_counter() - start
                session.record(measure, title, {name: elements / seconds[name] for name in LOADERS})
                limit = _HOPELESS * min(seconds[name] for name in LOADERS if name != OURS)
                session.race(measure, title, elements, {n: runs[n] for n in runs if n == OURS or seconds[n] < limit})
                rates = session.results[measure][title]
                session.record(measure, title, {BEST: max(rates[name] for name in LOADERS if name != OURS)})
