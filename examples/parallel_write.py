"""Write one snapshot from several processes: begin, write a part in each, commit once."""

import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import snapshot_io as sio


def write_files(transaction, files):
    return transaction.write_part({"name": file.name, "source": file.read_bytes()} for file in files)


if __name__ == "__main__":
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    groups = [modules[start : start + 40] for start in range(0, len(modules), 40)]
    with tempfile.TemporaryDirectory() as folder, sio.begin(folder) as transaction, ProcessPoolExecutor() as pool:
        snap = transaction.commit(pool.map(partial(write_files, transaction), groups))
        print(snap)
        print("From", snap[0]["name"], "to", snap[-1]["name"])
