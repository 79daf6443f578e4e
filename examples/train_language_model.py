"""The whole path to a tiny language model in JAX: import text, tokenise it, remove duplicates, pack, train, get killed,
and resume to the same weights. The first run downloads GPT-2's tokenizer."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

import snapshot_io as sio

VOCABULARY, LENGTH, WIDTH = 2048, 64, 32
EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 2, 25


def prepare(corpus: Path, folder: Path) -> sio.Snapshot:
    """Rows of tokens, from a file with a paragraph on each line."""
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")

    def tokenise(batch):
        encodings = tokenizer.encode_batch(list(batch["text"]))
        # GPT-2's common tokens have the small ids. To stay tiny, this model has one id for all the others.
        return {"ids": [np.minimum(encoding.ids, VOCABULARY - 1) for encoding in encodings]}

    text = sio.convert(corpus, folder / "text.snap", mode="resume")
    tokens = sio.map(text, folder / "tokens.snap", tokenise, batch_size=256, mode="resume")

    firsts = {}
    for position, element in enumerate(tokens):
        firsts.setdefault(hash(element["ids"].tobytes()), position)
    print(f"Removing {len(tokens) - len(firsts)} duplicates from {len(tokens)} paragraphs.")
    tokens = sio.revise(folder / "tokens.snap", tokens[list(firsts.values())], message="Remove duplicates")
    return tokens.shuffle(0).pack("ids", LENGTH)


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
    loader = sio.Loader(rows, 8, shuffle=True, seed=0, drop_remainder=True)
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
        paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")]
        (folder / "corpus.txt").write_text("\n".join(paragraphs[:1000]), "utf-8")
        rows = prepare(folder / "corpus.txt", folder)

        doomed = multiprocessing.get_context("spawn").Process(target=train, args=(rows, folder / "killed.npz", 87))
        doomed.start()
        doomed.join()
        resumed, loss = train(rows, folder / "killed.npz")
        uninterrupted, _ = train(rows, folder / "whole.npz")

        np.testing.assert_equal(jax.device_get(resumed), jax.device_get(uninterrupted))
        print(f"The resumed run ended with the same weights. Loss: {loss:.2f}, from {np.log(VOCABULARY):.2f}")
