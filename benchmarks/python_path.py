"""The Python path beside commit b34acd6, which had no extension. Each runs in a process of its own."""

import contextlib
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import snapshot_io as sio
from benchmarks.data import Workload
from benchmarks.method import Session

RELEASE = "b34acd6"
PURE = "Python path"
OF_PHRASES = "scan of phrases"
_ROOT = Path(__file__).parents[1]
_SHARE = 3

# It does each operation that it is told, and answers with an empty line.
_WORKER = """
import gc, pickle, sys
import numpy as np
import snapshot_io as sio
package, source, path, other_path = sys.argv[1:]
assert sio.__file__.startswith(package), sio.__file__
with open(source, "rb") as file:
    elements, batch_size = pickle.load(file)
gc.freeze()
random, snap = np.random.default_rng(1), None

def check(batch, indices):
    for key, column in batch.items():
        assert all(np.array_equal(got, elements[i][key]) for got, i in zip(column, indices, strict=True)), key

for operation in sys.stdin:
    if operation == "write\\n":
        sio.write(path, iter(elements))
    elif operation == "check\\n":
        snap = sio.open(path)
        check(next(snap.batches(len(elements))), range(len(elements)))
        indices = random.choice(len(elements), 256)
        check(snap.take(indices), indices)
        check({key: [value] for key, value in snap[7].items()}, [7])
    elif operation.startswith("scan"):
        for batch in sio.open(path if operation == "scan\\n" else other_path).batches(batch_size):
            pass
    elif operation == "take\\n":
        for _ in range(2):
            snap.take(random.choice(len(elements), 256))
    elif operation == "snap[i]\\n":
        for index in random.choice(len(elements), 512).tolist():
            snap[index]
    print(flush=True)
"""


def _released(cache: Path) -> Path:
    folder = cache / RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "snapshot_io"], cwd=_ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def _ask(worker: subprocess.Popen[str], operation: str) -> None:
    print(operation, file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        raise AssertionError(f"a worker failed at {operation}")


def python_path(session: Session, workload: Workload) -> None:
    """On the first third of the workload."""
    elements, folder = workload.elements[: len(workload.elements) // _SHARE], session.path("python path")
    folder.mkdir()
    (folder / "input").write_bytes(pickle.dumps((elements, workload.per_mebibyte)))
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, package in {PURE: _ROOT, RELEASE: _released(session.cache)}.items():
            other = folder / (name if name == RELEASE else "compiled")
            command = [sys.executable, "-c", _WORKER, package, folder / "input", folder / name, other]
            environment = os.environ | {"PYTHONPATH": str(package), "SNAPSHOT_IO_PURE_PYTHON": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[name] = stack.enter_context(subprocess.Popen(command, cwd=package, env=environment, **pipes))
            _ask(workers[name], "start")

        def runs(operation: str) -> dict[str, partial[None]]:
            return {name: partial(_ask, worker, operation) for name, worker in workers.items()}

        count = len(elements)
        session.race(f"{PURE} write", workload.name, count, runs("write"), lambda n: shutil.rmtree(folder / n, True))
        for check in runs("check").values():
            check()
        for operation, size in {"scan": count, "take": 512, "snap[i]": 512}.items():
            session.race(f"{PURE} {operation}", workload.name, size, runs(operation))
        # Only strings are stored differently by the two paths.
        if workload.name == "tokens":
            sio.write(folder / "compiled", elements)
            session.race(f"{PURE} {OF_PHRASES}", workload.name, count, runs(OF_PHRASES))
