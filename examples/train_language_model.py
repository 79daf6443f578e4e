"""Train a tiny language model in JAX on two mixed, packed sources, kill it midway, and resume to the same weights."""

import json
import multiprocessing
import os
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import snapshot_io as sio

VOCABULARY, LENGTH, WIDTH = 256, 64, 32
EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 2, 25


def tokenise(transaction, documents):
    """A token is a byte, and a sequence is a paragraph."""
    paragraphs = (paragraph for document in documents for paragraph in document.split("\n\n") if paragraph)
    return transaction.write_part({"ids": np.frombuffer(text.encode(), np.uint8)} for text in paragraphs)


def tokenised_in_parallel(path: Path, documents: list[str]) -> sio.Snapshot:
    groups = [documents[start : start + 10] for start in range(0, len(documents), 10)]
    with sio.begin(path) as transaction, ProcessPoolExecutor(2) as pool:
        return transaction.commit(pool.map(partial(tokenise, transaction), groups))


def initial_weights():
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (LENGTH, WIDTH), "output": (WIDTH, VOCABULARY)}
    shapes |= dict.fromkeys(["query", "key", "value"], (WIDTH, WIDTH))
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def loss_of(weights, batch):
    ids, segments = batch["ids"].astype(jnp.int32), batch["segment_ids"]
    x = weights["tokens"][ids] + weights["positions"][batch["positions"] % LENGTH]
    # A token sees only the earlier ones of its own paragraph.
    visible = (segments[:, :, None] == segments[:, None, :]) & jnp.tri(LENGTH, dtype=bool)
    scores = (x @ weights["query"]) @ (x @ weights["key"]).swapaxes(1, 2) / WIDTH**0.5
    x += jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ (x @ weights["value"])
    log_probabilities = jax.nn.log_softmax(x[:, :-1] @ weights["output"])
    losses = -jnp.take_along_axis(log_probabilities, ids[:, 1:, None], axis=2)[..., 0]
    return losses.mean(where=(segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0))


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


def train(rows: sio.Snapshot, checkpoint: Path, die_at: int | None = None):
    # With drop_remainder every batch has one shape, so the step is compiled once.
    loader = sio.Loader(rows, 16, shuffle=True, seed=0, drop_remainder=True)
    weights, step = initial_weights(), 0
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            weights, step = {name: saved[name] for name in weights}, int(saved["step"])
            loader.load_state_dict(json.loads(str(saved["loader"])))
        print(f"Resuming at step {step}, in epoch {loader.epoch}.")
    while loader.epoch < EPOCHS:
        for batch in loader:
            weights, loss = train_step(weights, batch)
            step += 1
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                unfinished = checkpoint.with_suffix(".new.npz")
                np.savez(unfinished, **weights, step=step, loader=json.dumps(loader.state_dict()))
                unfinished.replace(checkpoint)
            if step == die_at:
                os.kill(os.getpid(), 9)
    return weights, loss


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:30]
        code = tokenised_in_parallel(folder / "code", [file.read_text("utf-8") for file in modules])
        prose = tokenised_in_parallel(folder / "prose", list(topics.values()))
        rows = sio.mix([code.shuffle(0), prose.shuffle(0)], [0.7, 0.3], length=600).pack("ids", LENGTH)

        doomed = multiprocessing.get_context("spawn").Process(target=train, args=(rows, folder / "killed.npz", 87))
        doomed.start()
        doomed.join()
        resumed, loss = train(rows, folder / "killed.npz")
        uninterrupted, _ = train(rows, folder / "whole.npz")

        np.testing.assert_equal(jax.device_get(resumed), jax.device_get(uninterrupted))
        print(f"The resumed run ended with the same weights. Loss: {loss:.2f}, from {np.log(VOCABULARY):.2f}")
