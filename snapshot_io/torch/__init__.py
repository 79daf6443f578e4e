"""The integration with PyTorch. Needs the `torch` extra."""

from snapshot_io.torch._batches import TensorList, TensorNullable, TensorVarLen, collate
from snapshot_io.torch._dataset import SnapshotDataset

__all__ = ["SnapshotDataset", "TensorList", "TensorNullable", "TensorVarLen", "collate"]
