"""Time and memory at ten times the size, and the cost of the import. Each is measured in a fresh process."""

import compileall
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import snapshot_io
from benchmarks.method import TAKE, Session, draw_takes, on_new_indices

_STREAM = """
import json, re, sys, time
import numpy as np
action, path, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
if action != "numpy":
    import snapshot_io as sio
    vectors = np.random.default_rng(0).standard_normal((1000, 768), np.float32)
    sio.open, sio.write
start = time.perf_counter()
if action == "write":
    sio.write(path, ({"id": i, "vector": vectors[i % 1000]} for i in range(count)))
elif action != "numpy":
    snap = sio.open(path).shuffle(0) if action == "shuffled read" else sio.open(path)
    if action == "resume at 90%":
        next(snap.shuffle(0)[count * 9 // 10 :].batches(256))
    elif sum(int(batch["id"].sum()) for batch in snap.batches(256)) != count * (count - 1) // 2:
        raise AssertionError("the ids differ")
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps([time.perf_counter() - start, peak]))
"""
_SIZES = {"0.3 GB": 100_000, "3 GB": 1_000_000}
_ACTIONS = ("write", "read", "shuffled read", "resume at 90%")


def _stream(action: str, path: object, count: int) -> list[float]:
    command = [sys.executable, "-c", _STREAM, action, str(path), str(count)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def growth(session: Session) -> None:
    path, bare = session.path("growth"), _stream("numpy", "", 0)[1]
    for label, count in _SIZES.items():
        runs: dict[str, list[list[float]]] = {action: [] for action in _ACTIONS}
        for _ in range(session.repeats):
            for action in _ACTIONS:
                runs[action].append(_stream(action, path, round(count * session.scale)))
            shutil.rmtree(path)
        for action, measured in runs.items():
            seconds, peak = map(statistics.median, zip(*measured, strict=True))
            session.record("growth in seconds", action, {label: seconds})
            session.record("growth in peak MiB", action, {label: peak, "import numpy": bare})


def large_take(session: Session) -> None:
    """Takes from 3 GB of embeddings, beside takes from 0.1 GB."""
    vectors = np.random.default_rng(0).standard_normal((1000, 768), np.float32)
    runs = {}
    for label, full_count in {"0.1 GB": 33_000, "3 GB": 1_000_000}.items():
        count = max(TAKE, round(full_count * session.scale))
        snap = snapshot_io.write(session.path(label), ({"id": i, "vector": vectors[i % 1000]} for i in range(count)))
        first, *repeats = draw_takes(count, session.repeats)
        for indices in first:
            batch = snap.take(indices)
            if not np.array_equal(batch["id"], indices) or not np.array_equal(batch["vector"], vectors[indices % 1000]):
                raise AssertionError(f"a take from {label} is wrong")
        runs[label] = on_new_indices(snap.take, repeats)
    session.race("take by size", "embeddings", first.size, runs)


def imports(session: Session) -> None:
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(Path(snapshot_io.__file__).parent, quiet=1)
    statements = {
        "numpy": "import numpy",
        "snapshot_io": "import snapshot_io",
        "snapshot_io, reader loaded": "from snapshot_io import open",
        "snapshot_io, reader and writer loaded": "from snapshot_io import open, write",
    }
    seconds: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(3 * session.repeats):
        for name, statement in statements.items():
            timed = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
            seconds[name].append(float(subprocess.check_output([sys.executable, "-c", timed])))
    session.record("import in seconds", "import", {name: statistics.median(times) for name, times in seconds.items()})
