"""Run a `map` in a folder on a local Dask cluster, one of whose workers is killed midway."""

import os
import sys
from pathlib import Path

import snapshot_io as sio

if __name__ == "__main__":
    from distributed import Client

    folder = Path(sys.argv[1])

    def add_one(element):
        if element["id"] == 100 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), 9)
        return {"id": element["id"] + 1}

    source = sio.write(folder / "in", ({"id": i} for i in range(200)))
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        sio.map(source, folder / "out", add_one, executor=client.get_executor())
