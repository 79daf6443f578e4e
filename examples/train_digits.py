"""Train a small model on the digits, stop in the middle of an epoch, and resume to the very same weights."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torchdata.stateful_dataloader import StatefulDataLoader

import snapshot_io as sio
from snapshot_io.torch import SnapshotDataset

EPOCHS = 5


def is_held_out(pixels: np.ndarray) -> bool:
    """True for about one image in six. It depends on the image alone, so none changes sides when more are added."""
    digest = hashlib.sha256(pixels.astype(np.uint8).tobytes()).digest()
    return int.from_bytes(digest[:8], "big") % 6 == 0


def digits(held_out: bool):
    for pixels, label in zip(*load_digits(return_X_y=True), strict=True):
        if is_held_out(pixels) == held_out:
            yield {"pixels": (pixels / 16).astype(np.float32), "label": label}


def train(snap: sio.Snapshot, checkpoint: Path, stop_after: int | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    dataset = SnapshotDataset(snap, batch_size=32, shuffle=True, seed=0)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch = step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        first_epoch, step = saved["epoch"], saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(first_epoch, EPOCHS):
        dataset.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
            optimizer.step()
            step += 1
            if step == stop_after:
                torch.save({"epoch": epoch, "step": step} | {n: p.state_dict() for n, p in parts.items()}, checkpoint)
                return model
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training = sio.cached(folder, "digits-training-v1", lambda: digits(held_out=False))
        held_out = sio.cached(folder, "digits-held-out-v1", lambda: digits(held_out=True)).to_numpy()

        uninterrupted = train(training, folder / "unused.pt")
        train(training, folder / "checkpoint.pt", stop_after=111)
        resumed = train(training, folder / "checkpoint.pt")

        torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
        guesses = resumed(torch.from_numpy(held_out["pixels"])).argmax(1).numpy()
        print(f"The resumed run ended with the same weights. Accuracy: {np.mean(guesses == held_out['label']):.1%}")
