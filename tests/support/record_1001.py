"""Write tests/data/version-1001.tar.gz, with a checkout of commit b34acd6 first on the path.

    cd CHECKOUT_OF_B34ACD6 && PYTHONPATH=. python PATH/TO/tests/support/record_1001.py

The files were written once, and a failing test is never a reason to write them again.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from elements import records

import snapshot_io as sio

EVERY_KIND = [
    {
        "n": np.arange(40) * i,
        "t": ["é"] * i,
        "r": sio.Ragged(np.ones((i, 2), np.int8), [0, i]),
        "s": sio.Sparse([[i]], [b"v"], [3]),
    }
    for i in (1, 2)
]


def interrupt(path, mode, durable, lost):
    """Leave a run as a crash would, with a checkpoint after `durable` and an unfinished shard after that."""
    live = path.with_name("live")
    if path.exists():
        path.rename(live)
    writer = sio.Writer(live, mode=mode, block_bytes=300, shard_bytes=2000, threads=1, metadata={"by": "b34acd6"})
    for element in durable:
        writer.write(element)
    writer.checkpoint()
    for element in lost:
        writer.write(element)
    shutil.copytree(live, path)
    writer.abort()
    shutil.rmtree(live)


def write_all(folder):
    sio.write(folder / "six", records(6), block_bytes=150, shard_bytes=1000)
    sio.write(folder / "thirty", records(30), block_bytes=300, shard_bytes=2000, metadata={"by": "b34acd6"})
    sio.write(folder / "one", [1])
    sio.write(folder / "empty", [])
    sio.write(folder / "zeros", [np.zeros(1000, np.uint8)], spec=sio.TensorSpec((None,), "uint8"))
    sio.write(folder / "growing", [np.arange(size) for size in (2, 2, 3, 4)], block_bytes=1)
    for compression in ("zstd", "none"):
        sio.write(folder / f"every-kind-{compression}", EVERY_KIND, compression=compression)
    interrupt(folder / "interrupted", "resume", records(30), records(6, 30))
    sio.write(folder / "interrupted-append", records(10))
    interrupt(folder / "interrupted-append", "append", records(20, 10), records(6, 30))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_all(Path(temporary))
        assert sio.open(Path(temporary) / "one").info.version == 1001
        with tarfile.open(Path(__file__).parents[1] / "data" / "version-1001.tar.gz", "w:gz") as archive:
            for snapshot in sorted(Path(temporary).iterdir()):
                archive.add(snapshot, snapshot.name, filter=without_owner)
