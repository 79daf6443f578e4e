"""Training with PyTorch. Needs the `torch` extra."""

from snapshot_io.torch._dataset import SnapshotDataset

__all__ = ["SnapshotDataset"]
