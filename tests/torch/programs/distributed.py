"""Plain PyTorch with DistributedDataParallel, on a mixed and packed view with a transform."""

import copy
from itertools import islice

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import snapshot_io as sio
from snapshot_io.torch import SnapshotDataset
from tests.torch.programs.common import batches, dataset, report


def rows_of(folder):
    texts = sio.open(folder / "texts").select("tokens")
    return sio.mix([texts[:60], texts[60:]], [3, 2]).pack("tokens", 4)


def noised(row, rng):
    return row | {"noise": rng.random(dtype="float32")}


class Training:
    def __init__(self, folder, saved=None):
        torch.manual_seed(0)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.data = SnapshotDataset(rows_of(folder), 3, shuffle=True, transform=noised)
        self.loader = StatefulDataLoader(self.data, batch_size=None, num_workers=2)
        if saved:
            self.model.load_state_dict(saved["model"])
            self.loader.load_state_dict(saved["loader"])

    def epoch(self, number, steps=None):
        self.data.set_epoch(number)
        seen = []
        for batch in islice(self.loader, steps):
            self.optimizer.zero_grad()
            ((self.model(batch["tokens"] / 100)[:, 0] - batch["noise"]) ** 2).mean().backward()
            self.optimizer.step()
            seen.append(batch["tokens"].tolist())
        return seen

    def state_of_rank_0(self):
        saved = [copy.deepcopy({"model": self.model.state_dict(), "loader": self.loader.state_dict()})]
        dist.broadcast_object_list(saved)
        return saved[0]


def in_mesh(folder, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    data = dataset(folder, rank=mesh["data"].get_local_rank(), world_size=mesh["data"].size())
    return batches(DataLoader(data, batch_size=None))


def after_a_look(loader):
    if dist.get_rank() == 0:
        next(iter(loader))
    return batches(loader)


def observe(folder):
    snap = sio.open(folder / "data")
    made_earlier = sio.Loader(snap, 4)
    dist.init_process_group("gloo")
    whole, stopped = Training(folder), Training(folder)
    seen = {"epochs": [whole.epoch(0), whole.epoch(1)]}
    stopped.epoch(0, steps=3)
    resumed = Training(folder, stopped.state_of_rank_0())
    seen["resumed"] = [resumed.epoch(0), resumed.epoch(1)]
    seen["weights"] = [each.model.module.weight.tolist() for each in (whole, resumed, stopped)]
    seen["tensor parallel"], seen["data parallel"] = in_mesh(folder, (1, 2)), in_mesh(folder, (2, 1))
    seen["no rank"] = [report(sio.Loader, snap)["error"], report(batches, made_earlier)["error"]]
    seen["looked at"] = after_a_look(DataLoader(dataset(folder), batch_size=None, num_workers=2))
    seen["all looked at"] = after_a_look(sio.Loader(snap, 4, shuffle=True, rank=0, world_size=1))
    context = ["fork", "spawn"][dist.get_rank()]
    seen["short"] = batches(DataLoader(dataset(folder, 49), None, num_workers=1, multiprocessing_context=context))
    dist.destroy_process_group()
    return seen
