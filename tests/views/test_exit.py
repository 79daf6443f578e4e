"""An iterator that is still unfinished when Python exits is cleaned up in silence."""

import subprocess
import sys

import pytest

import snapshot_io as sio
from tests.support.elements import noise
from tests.support.optional import need

# What a module keeps alive may be finalized after that module and those imported later have been emptied. An extension
# that holds on to modules, as `sys.kept` does here, has the same effect on all of them.
PROGRAM = """
import os, sys, contextlib, snapshot_io as sio
os.unfinished = []

def start(*iterables):
    for iterable in iterables:
        os.unfinished.append(iter(iterable))
        next(os.unfinished[-1])

def start_every_kind():
    for path in sys.argv[1:]:
        for threads in (1, 4):
            snap = sio.open(path, threads=threads)
            start(snap, snap.batches(2), snap.shuffle(0))

{body}
sys.kept = list(sys.modules.values())
"""
LOADERS = """
from torch.utils.data import DataLoader
from snapshot_io.torch import SnapshotDataset
dataset = SnapshotDataset(sio.open(sys.argv[1], threads=4), 2, shuffle=True)
start(dataset, DataLoader(dataset, batch_size=None))
"""


def assert_exits_in_silence(body, *paths):
    command = [sys.executable, "-c", PROGRAM.format(body=body), *map(str, paths)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_our_own_files(path, format):
    sio.write(path, noise(300), format=format, block_bytes=20_000)
    assert_exits_in_silence("start_every_kind()", path)


@pytest.mark.slow
def test_an_iterator_still_serves_an_exit_handler(path):
    sio.write(path, noise(300), block_bytes=20_000)
    body = "import atexit; start(sio.open(sys.argv[1], threads=4))\n"
    assert_exits_in_silence(body + "@atexit.register\ndef rest(): assert len(list(os.unfinished[0])) == 299", path)


@pytest.mark.slow
def test_an_object_store(s3):
    sio.write(s3.url, noise(300), block_bytes=20_000, storage_options=s3.options)
    assert_exits_in_silence("start_every_kind()", s3.url)


@pytest.mark.slow
def test_a_dataset_and_its_loader(path):
    need("torch")
    sio.write(path, noise(300), block_bytes=20_000)
    assert_exits_in_silence(LOADERS, path)


@pytest.mark.slow
def test_under_a_profile(path):
    sio.write(path, noise(300), block_bytes=20_000)
    assert_exits_in_silence("with sio.profile(): start_every_kind()", path)


@pytest.mark.slow
def test_the_files_of_tensorflow(corpus):
    names = ["tf2.21.0-distributed-snappy", "tf2.1.4-legacy-snappy-threads2", "tf2.21.0-save-checkpointed"]
    assert_exits_in_silence("start_every_kind()", *(corpus / name / "snapshot" for name in names))
