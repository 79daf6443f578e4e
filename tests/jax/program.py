"""Training in JAX on two processes: from a Loader, and from Grain with a Snapshot as its source."""

import json
import os
import shutil
from itertools import islice

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import snapshot_io as sio

BATCH, LENGTH, STOP = 4, 6, 5


def noised(element, rng):
    return element | {"noise": np.float32(rng.random())}


class Model:
    def __init__(self, weight=1.0):
        mesh = Mesh(np.array(jax.devices()), ("data",))
        self.sharding = NamedSharding(mesh, PartitionSpec("data"))
        self.weight = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), np.float32(weight))
        self.compilations = 0
        self._step = jax.jit(self._update)

    def _update(self, weight, tokens, noise):
        self.compilations += 1
        return weight - 0.01 * jax.grad(lambda w: ((w * tokens.mean(axis=1) - noise) ** 2).mean())(weight)

    def train(self, batches):
        seen = []
        for batch in batches:
            local = batch["tokens"], batch["noise"]
            self.weight = self._step(
                self.weight, *(jax.make_array_from_process_local_data(self.sharding, a) for a in local)
            )
            seen.append(batch["id"].tolist())
        return seen


def padded(loader):
    return (batch | {"tokens": batch["tokens"].to_padded(0, length=LENGTH)} for batch in loader)


def with_loader(path):
    def make():
        place = {"rank": jax.process_index(), "world_size": jax.process_count()}
        return sio.Loader(sio.open(path), BATCH, shuffle=True, transform=noised, **place)

    whole, loader = Model(), make()
    epochs = [whole.train(padded(loader)) for _ in range(2)]
    stopped, loader = Model(), make()
    stopped.train(padded(islice(loader, STOP)))
    state, resumed, loader = json.dumps(loader.state_dict()), Model(float(stopped.weight)), make()
    loader.load_state_dict(json.loads(state))
    rest = resumed.train(padded(loader)) + resumed.train(padded(loader))
    return outcome(epochs, rest, whole, resumed)


def pad_tokens(element):
    return element | {"tokens": np.pad(element["tokens"], (0, LENGTH - len(element["tokens"])))}


def with_grain(path):
    def make():
        source = grain.MapDataset.source(sio.open(path)).seed(0).shuffle().repeat(2)
        own = source[jax.process_index() :: jax.process_count()]
        return iter(own.random_map(noised).map(pad_tokens).batch(BATCH).to_iter_dataset())

    whole = Model()
    both = whole.train(make())
    stopped, batches = Model(), make()
    stopped.train(islice(batches, STOP))
    state, resumed, batches = json.dumps(batches.get_state()), Model(float(stopped.weight)), make()
    batches.set_state(json.loads(state))
    return outcome([both[: len(both) // 2], both[len(both) // 2 :]], resumed.train(batches), whole, resumed)


def outcome(epochs, rest, whole, resumed):
    weights = [float(whole.weight), float(resumed.weight)]
    return {"epochs": epochs, "rest": rest, "weights": weights, "compilations": whole.compilations}


def with_grains_checkpoints(path, moved):
    """Grain's DataLoader accepts a checkpoint only if the source has the same repr."""

    def make(snap):
        sampler = grain.samplers.IndexSampler(
            len(snap), grain.sharding.NoSharding(), shuffle=True, num_epochs=1, seed=0
        )
        return iter(grain.DataLoader(data_source=snap, sampler=sampler))

    shutil.copytree(path, moved)
    stopped, resumed = make(sio.open(path)[1:]), make(sio.open(moved)[1:])
    first, state = [int(element["id"]) for element in islice(stopped, STOP)], stopped.get_state()
    resumed.set_state(state)
    try:
        make(sio.open(path)[:-1]).set_state(state)
        refusal = None
    except ValueError as error:
        refusal = str(error)
    return {"seen": first + [int(element["id"]) for element in resumed], "refusal": refusal}


def without_rank(path):
    try:
        return len(sio.Loader(sio.open(path)))
    except ValueError as error:
        return str(error)


def observe(folder):
    rank, address = int(os.environ["RANK"]), f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, int(os.environ["WORLD_SIZE"]), rank, cluster_detection_method="deactivate")
    path = folder / "data"
    seen = {"loader": with_loader(path), "grain": with_grain(path), "without rank": without_rank(path)}
    seen["checkpoints"] = with_grains_checkpoints(path, folder / f"moved-{rank}")
    jax.distributed.shutdown()
    return seen
