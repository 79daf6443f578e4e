"""Train a classifier on stored JPEGs with random augmentation, kill it midway, and resume to the very same weights."""

import io
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader

import snapshot_io as sio
from snapshot_io.torch import SnapshotDataset

EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 3, 25
STORED_SIZE, CROP_SIZE = 20, 18


def digits_as_jpegs():
    from sklearn.datasets import load_digits

    digits = load_digits()
    for pixels, label in zip(digits.images, digits.target, strict=True):
        file = io.BytesIO()
        Image.fromarray((pixels * 15).astype(np.uint8)).resize((STORED_SIZE, STORED_SIZE)).save(file, "JPEG")
        yield {"jpeg": file.getvalue(), "label": label}


def decoded(element, left=1, top=1, degrees=0.0):
    image = Image.open(io.BytesIO(element["jpeg"])).rotate(degrees).crop((left, top, left + CROP_SIZE, top + CROP_SIZE))
    return {"pixels": np.asarray(image, np.float32).ravel() / 255, "label": element["label"]}


def augmented(element, rng):
    """All its randomness comes from `rng`, which is the same after a resume."""
    left, top = rng.integers(STORED_SIZE - CROP_SIZE + 1, size=2)
    return decoded(element, left, top, degrees=rng.uniform(-10, 10))


def train(snap: sio.Snapshot, checkpoint: Path, die_at: int | None = None) -> torch.nn.Module:
    torch.set_num_threads(1)  # The workers need the cores more than this tiny model does.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(CROP_SIZE**2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    dataset = SnapshotDataset(snap, batch_size=32, shuffle=True, seed=0, transform=augmented)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch = step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        first_epoch, step = saved["epoch"], saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"Resuming at step {step}, in epoch {first_epoch}.")
    for epoch in range(first_epoch, EPOCHS):
        dataset.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
            optimizer.step()
            step += 1
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"epoch": epoch, "step": step} | states, checkpoint.with_suffix(".new"))
                checkpoint.with_suffix(".new").replace(checkpoint)
            if step == die_at:
                os.kill(os.getpid(), 9)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training, held_out = sio.cached(folder, "digit-jpegs-v1", digits_as_jpegs).split([0.85, 0.15])

        doomed = multiprocessing.get_context("spawn").Process(target=train, args=(training, folder / "killed.pt", 87))
        doomed.start()
        doomed.join()
        resumed = train(training, folder / "killed.pt")
        uninterrupted = train(training, folder / "whole.pt")

        torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
        (test,) = SnapshotDataset(held_out, len(held_out), transform=lambda element, rng: decoded(element))
        accuracy = (resumed(test["pixels"]).argmax(1) == test["label"]).float().mean()
        print(f"The resumed run ended with the same weights. Accuracy: {accuracy:.1%}")
