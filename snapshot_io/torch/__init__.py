"""Training with PyTorch. Needs the `torch` extra."""

from snapshot_io.torch._collate import collate
from snapshot_io.torch._dataset import SnapshotDataset
from snapshot_io.torch._records import TensorList, TensorNullable
from snapshot_io.torch._varlen import TensorVarLen

__all__ = ["SnapshotDataset", "TensorList", "TensorNullable", "TensorVarLen", "collate"]
