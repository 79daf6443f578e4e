"""The integration with PyTorch. Needs the `torch` extra."""

from snapshot_io.torch._batches import TensorList, TensorNullable, TensorVarLen
from snapshot_io.torch._dataset import SnapshotDataset
from snapshot_io.torch._tensors import collate

__all__ = ["SnapshotDataset", "TensorList", "TensorNullable", "TensorVarLen", "collate"]
