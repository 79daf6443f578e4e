"""Run a module's `observe(folder)` on several ranks, in a network namespace that has only loopback."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.isolation import run_isolated
from tests.support.loopback import has_only_loopback

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
_ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "USE_TF": "0"}
_ON_CPUS |= {"JAX_PLATFORMS": "cpu"}
_SECONDS = 280


def observe_on_ranks(module, folder, ranks):
    """What `observe` returned on each rank."""
    run_isolated(__name__, module, folder, ranks, environment=_OFFLINE | _ON_CPUS | {"HF_HOME": str(folder / "hf")})
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def _start_ranks(ranks):
    processes = []
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        environment = os.environ | {name: str(value) for name, value in place.items() if ranks > 1}
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], str(rank)]
        processes.append(subprocess.Popen(command, env=environment))
    deadline = time.monotonic() + _SECONDS
    # A rank would wait for ever for one that has failed.
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    for process in processes:
        process.kill()
    return 0 if codes == [0] * ranks else f"The ranks ended with {codes}"


if __name__ == "__main__":
    assert has_only_loopback()
    module, folder, ranks, *rank = sys.argv[1:]
    if not rank:
        sys.exit(_start_ranks(int(ranks)))
    observed = importlib.import_module(module).observe(Path(folder))
    Path(folder, f"rank-{rank[0]}.json").write_text(json.dumps(observed))
