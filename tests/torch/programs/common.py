import functools
import os
import warnings
from itertools import islice

import snapshot_io as sio

COUNT = 100  # In batches of 4 that is an odd number of batches, and on two ranks 13 steps.
STEPS = 13
# Accelerate's modes and the numbers of workers, where not every pair has to be tried.
ONE_PROCESS = [("dispatch", 0), ("shard", 0), ("dispatch", 2)]
TRAINERS = [("dispatch", 0), ("shard", 2)]


def write_data(folder):
    sio.write(folder / "data", ({"id": i} for i in range(COUNT)), block_bytes=80)
    sio.write(folder / "texts", map(text_of, range(COUNT)), block_bytes=400)


def text_of(number):
    return {"id": number, "text": f"text {number}", "tokens": [number] * (1 + number % 5)}


def dataset(folder, batch_size=4, name="data", **options):
    from snapshot_io.torch import SnapshotDataset

    return SnapshotDataset(sio.open(folder / name), batch_size, shuffle=True, **options)


def batches(loader, most=None):
    return [batch["id"].tolist() for batch in islice(loader, most)]


@functools.cache
def plain_epoch(folder, epoch, workers=0, rank=0, ranks=1):
    """The batches under a plain loader and `set_epoch`, which the frameworks are compared with."""
    from torch.utils.data import DataLoader

    data = dataset(folder, rank=rank, world_size=ranks)
    data.set_epoch(epoch)
    return batches(DataLoader(data, batch_size=None, num_workers=workers))


def spawned():
    """A loader's options for a worker that gets the dataset as a pickle. That takes seconds, so one rank has it."""
    context = "spawn" if os.environ["RANK"] == "0" else "fork"
    return {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}


def flat(lists):
    return [item for each in lists for item in each]


def result_of(observed, name):
    """Each rank's result from a program that was told nothing."""
    assert [(rank[name]["error"], rank[name]["warnings"]) for rank in observed] == [(None, [])] * len(observed)
    return [rank[name]["result"] for rank in observed]


def state_after(folder, epoch, steps, **options):
    data = dataset(folder, **options)
    data.set_epoch(epoch)
    batches(data, steps)
    return data.state_dict()


def report(program, *arguments, **options):
    """A program's result, and what it was told about its SnapshotDataset."""
    result = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = program(*arguments, **options)
        except (ValueError, RuntimeError) as raised:
            error = str(raised)
    told = sorted({str(warning.message) for warning in caught if " SnapshotDataset" in str(warning.message)})
    return {"result": result, "error": error, "warnings": told}
