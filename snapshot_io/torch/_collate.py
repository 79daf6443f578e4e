"""A collate function for elements of every kind."""

from collections.abc import Mapping, Sequence
from typing import Any

from snapshot_io._types import collating
from snapshot_io._types.hints import checked_hints
from snapshot_io.torch._tensors import to_tensors


def collate(elements: Sequence[Any], *, hints: Mapping[Any, Any] | None = None) -> Any:
    """Make one batch of tensors, like those of a `SnapshotDataset`, for `DataLoader(snap, collate_fn=collate)`.

    Elements that a DataLoader has fetched from a Snapshot keep its spec. Any others are batched as their own values
    suggest, so arrays that happen to be equally long become one tensor.

    Args:
        elements: A list of elements, with anything in them that `write` takes.
        hints: Specs for some fields, as in `write`, which then have the same type in every batch.

    Raises:
        SpecError: The elements have values that no one type holds.
        TypeError: `elements` is not a list.
        ValueError: It is empty.

    Example:
        >>> snap = sio.write("a.snap", [{"ids": [1, 2], "score": None}, {"ids": [3], "score": 0.5}])
        >>> (batch,) = torch.utils.data.DataLoader(snap, batch_size=2, collate_fn=collate)
        >>> batch["ids"].to_padded(0).tolist(), batch["score"].to_list()
        ([[1, 2], [3, 0]], [None, 0.5])
    """
    if not isinstance(elements, list | tuple):
        raise TypeError(
            f"collate takes a list of elements, not a {type(elements).__name__}. Give the DataLoader a batch_size, or "
            "no collate_fn if its dataset yields whole batches."
        )
    if not elements:
        raise ValueError("collate needs at least one element, to know the fields of the batch")
    originals = getattr(elements, "originals", None)
    return to_tensors(collating.collate(elements, checked_hints(hints), originals, "Element {} of the batch".format))
