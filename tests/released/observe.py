"""What a program can see of a release, through the public API alone: signatures, orders and resumed batches.

`record.py` saves these observations of a release, and the tests beside it make them again.
"""

import hashlib
import inspect
import json
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np

import snapshot_io as sio

RECORDS = Path(__file__).parents[1] / "data" / "released"
MIB = 2**20

VIEWS = {
    "stored": lambda s: s,
    "shuffle": lambda s: s.shuffle(0),
    "negative seed": lambda s: s.shuffle(-7),
    "small windows": lambda s: s.shuffle(1, window_bytes=3 * MIB),
    "tiny windows": lambda s: s.shuffle(2, window_bytes=40_000),
    "uniform": lambda s: s.shuffle(3, uniform=True),
    "shuffled twice": lambda s: s.shuffle(4, window_bytes=2 * MIB).shuffle(5, window_bytes=5 * MIB),
    "uniform, shuffled": lambda s: s.shuffle(6, uniform=True).shuffle(7, window_bytes=2 * MIB),
    "slice, shuffled": lambda s: s[11:-17].shuffle(8, window_bytes=4 * MIB),
    "stride, shuffled": lambda s: s[::-3].shuffle(9, window_bytes=MIB),
    "slice of a shuffle, shuffled": lambda s: s.shuffle(10, window_bytes=2 * MIB)[30:-9].shuffle(11, window_bytes=MIB),
    "stride of a shuffle, shuffled": lambda s: s.shuffle(12)[::2].shuffle(13, window_bytes=3 * MIB),
    "slice of a uniform, shuffled": lambda s: s.shuffle(14, uniform=True)[5:].shuffle(15, window_bytes=3 * MIB),
    "shard of a shuffle": lambda s: s.shuffle(16, window_bytes=3 * MIB).shard(1, 3),
    "padded shard": lambda s: s.shuffle(17, window_bytes=100_000).shard(6, 7, remainder="pad"),
    "cut shard": lambda s: s.shuffle(18).shard(0, 7, remainder="drop"),
    "shard of a shard": lambda s: s.shuffle(19, window_bytes=2 * MIB).shard(1, 2).shard(0, 2),
    "shard of a uniform": lambda s: s.shuffle(20, uniform=True).shard(2, 5),
    "shard, shuffled": lambda s: s.shard(1, 4).shuffle(21, window_bytes=MIB),
}

# Each is a snapshot, a view of it, the dataset's options, and stretches of one epoch: (ranks, workers, batch, steps).
TRAININGS = {
    "one process": ("small-blocks", "stored", {"shuffle": True}, [(1, 0, 64, 5), (1, 0, 64, 3), (1, 0, 50, None)]),
    "no shuffle": ("small-blocks", "stored", {}, [(2, 2, 100, 3), (3, 0, 90, None)]),
    "other ranks": (
        "small-blocks",
        "stored",
        {"shuffle": True, "seed": 3, "window_bytes": 20_000},
        [(4, 0, 16, 7), (3, 0, 16, 5), (5, 0, 33, None)],
    ),
    "same workers": (
        "small-blocks",
        "slice, shuffled",
        {"shuffle": True, "seed": 4, "window_bytes": 20_000},
        [(2, 2, 64, 3), (2, 2, 64, 2), (1, 2, 128, None)],
    ),
    "other workers and ranks": (
        "large-blocks",
        "stored",
        {"shuffle": True, "seed": 5, "window_bytes": 4 * MIB, "drop_remainder": True},
        [(2, 3, 8, 7), (3, 2, 8, 5), (2, 0, 25, None)],
    ),
    "TensorFlow's own files": (
        "tensorflow-save-three-shards",
        "stored",
        {"shuffle": True, "seed": 6, "window_bytes": 2 * MIB},
        [(2, 0, 32, 6), (3, 0, 47, None)],
    ),
    "a uniform view": ("two-blocks", "uniform", {}, [(2, 0, 7, 4), (3, 0, 1, None)]),
}
EPOCH = 2


def unpack_snapshots(folder):
    with tarfile.open(RECORDS / "snapshots.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def recorded(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def summary(ids):
    """Short, and equal only for equal sequences."""
    ids = np.asarray(ids, "<i8")
    return f"{len(ids)}: {' '.join(map(str, ids[:6].tolist()))} ... {hashlib.sha256(ids.tobytes()).hexdigest()[:16]}"


def order_of(view):
    return summary(view.select("id").to_numpy()["id"])


def train(snap, options, layout, rank, state, through_loader):
    """One rank's batches in one stretch of an epoch, and its loader's state after them."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    from snapshot_io.torch import SnapshotDataset

    ranks, workers, batch_size, steps = layout
    dataset = SnapshotDataset(snap.select("id"), batch_size, **options, rank=rank, world_size=ranks)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=workers)
    if state is None:
        dataset.set_epoch(EPOCH)
    else:
        (loader if through_loader else dataset).load_state_dict(state)
    batches = [batch["id"].tolist() for batch in islice(loader, steps)]
    ends_marked = [number for batch in batches for number in (*batch, -1)]
    return summary(ends_marked), json.loads(json.dumps(loader.state_dict()))


def parameters(function):
    """Each parameter as [name, kind, default]. The default is its repr, or None if it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def command_line():
    """For each command: its arguments in order, and its flags, with whether each takes a value."""
    from importlib.metadata import entry_points

    (script,) = {entry.load() for entry in entry_points(group="console_scripts", name="snapshot-io")}
    return {
        name: {
            "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
            "flags": {flag: not p.is_flag for p in command.params if p.param_type_name == "option" for flag in p.opts},
        }
        for name, command in script.commands.items()
    }


def received_objects(folder):
    """One of each type that users get from calls, which they need no name for."""
    elements = [{"v": [1] * n, "s": sio.Sparse([[0]], [n], [2])} for n in (1, 2)]
    snap = sio.write(folder / "a", elements)
    with sio.begin(folder / "b") as transaction, sio.profile() as profile:
        part = transaction.write_part([1])
    writer = sio.Writer(folder / "c")
    writer.abort()
    return {
        "snapshot": snap,
        "writer": writer,
        "info": snap.info,
        "report": sio.verify(folder / "a"),
        "transaction": transaction,
        "part": part,
        "profile": profile,
        "stage": profile.stages["storage"],
        "varying batch": snap.to_numpy()["v"],
        "sparse batch": snap.to_numpy()["s"],
        "sparse": elements[0]["s"],
        "ragged": sio.Ragged([1], [0, 1]),
        "tensor spec": snap.spec["v"],
        "sparse spec": snap.spec["s"],
        "ragged spec": sio.RaggedSpec((None, None), "int8"),
    }


def torch_objects(folder):
    from snapshot_io.torch import SnapshotDataset

    dataset = SnapshotDataset(sio.write(folder / "t", [[1], [1, 2]]), 2)
    return {"dataset": dataset, "varying tensors": next(iter(dataset))}


_PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__getitems__", "__enter__", "__exit__")


def members(value):
    """The public members that this package defines: the parameters of a method, and None for anything else."""
    ours = [kind for kind in type(value).__mro__ if kind.__module__.startswith("snapshot_io")]
    names = {name for holder in (*ours, value) for name in getattr(holder, "__dict__", ())}
    found = {}
    for name in sorted(names):
        if name in _PROTOCOLS:
            found[name] = None
        elif not name.startswith("_"):
            member = getattr(value, name)
            found[name] = parameters(member) if inspect.ismethod(member) else None
    return found


def exports(module):
    """The parameters of each exported function or class, and the bases of each error."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        found[name] = {"bases": [base.__name__ for base in value.__mro__]} if is_error else parameters(value)
    return found
