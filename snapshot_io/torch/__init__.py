"""Training with PyTorch. Needs the `torch` extra."""

from snapshot_io.torch._dataset import SnapshotDataset
from snapshot_io.torch._tensors import TensorVarLen

__all__ = ["SnapshotDataset", "TensorVarLen"]
