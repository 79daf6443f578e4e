"""Run a module's `observe(folder)` on several ranks, in a network namespace that has only loopback."""

import gc
import importlib.util
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from tests.support.isolation import run_isolated
from tests.support.loopback import has_only_loopback
from tests.support.optional import need

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
_ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "USE_TF": "0"}
_ON_CPUS |= {"JAX_PLATFORMS": "cpu"}
_SECONDS = 560


def need_on_ranks(*packages):
    """Like `need`, without the seconds that it would take to import them in this process too."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            need(package)


def observe_on_ranks(module, folder, *sizes):
    """For a group of each size, what `observe` returned on each of its ranks."""
    run_isolated(__name__, module, folder, *sizes, environment=_OFFLINE | _ON_CPUS | {"HF_HOME": str(folder / "hf")})
    return [[json.loads(_report_of(folder, rank, ranks).read_text()) for rank in range(ranks)] for ranks in sizes]


def _report_of(folder, rank, ranks):
    return folder / f"rank-{rank}-of-{ranks}.json"


def _be_rank(observe, folder, rank, ranks):
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        os.environ.update({name: str(value) for name, value in place.items()})
    _report_of(folder, rank, ranks).write_text(json.dumps(observe(folder)))


def _run_group(observe, folder, ranks):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_be_rank, args=(observe, folder, rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + _SECONDS
    # A rank would wait for ever for one that has failed.
    while None in (codes := [each.exitcode for each in processes]) and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in processes:
        process.kill()
    if codes != [0] * ranks:
        sys.exit(f"The ranks ended with {codes}")


if __name__ == "__main__":
    assert has_only_loopback()
    module, folder, *sizes = sys.argv[1:]
    # The frameworks take seconds to import, so that is done once, before the ranks are forked.
    gc.disable()
    program = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for size in sizes:
        _run_group(program.observe, Path(folder), int(size))
