"""What is known of the shapes of a field's arrays."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from snapshot_io._types.columns import Column, shape_fitting
from snapshot_io._types.containers import VarLen
from snapshot_io._types.specs import Shape, TensorSpec, common_shape

Dimensions = tuple[int | None, ...]

_EMPTY_VECTOR = (0,)


@dataclasses.dataclass(frozen=True)
class SeenShapes:
    """`by_rank` has the narrowest shape for each rank that was seen, by ascending rank.

    An empty vector, such as `[]`, can't say what its rows would have looked like. It is noted apart, and is read with
    the other arrays' axes.
    """

    by_rank: tuple[Dimensions, ...]
    has_empty_vector: bool = False

    @classmethod
    def of(cls, shapes: Iterable[Dimensions], has_empty_vector: bool = False) -> "SeenShapes":
        by_rank: dict[int, Any] = {}
        for shape in shapes:
            if shape == _EMPTY_VECTOR:
                has_empty_vector = True
            else:
                by_rank[len(shape)] = common_shape(by_rank.get(len(shape), shape), shape)
        return cls(tuple(by_rank[rank] for rank in sorted(by_rank)), has_empty_vector)

    @classmethod
    def within(cls, shape: Shape) -> "SeenShapes":
        """For arrays of which only the spec is known."""
        return cls(((), (None,)) if shape is None else (shape,))

    @property
    def shape(self) -> Shape:
        if not self.by_rank:
            return _EMPTY_VECTOR
        if len(self.by_rank) > 1:
            return None
        (shape,) = self.by_rank
        if not self.has_empty_vector:
            return shape
        return common_shape(shape, (0, *shape[1:]))

    @property
    def hides_empty_vectors(self) -> bool:
        """Whether some stored arrays lack axes that the spec has."""
        return self.has_empty_vector and len(self.shape or ()) > 1

    def joined(self, other: "SeenShapes") -> "SeenShapes":
        if other == self:
            return self
        return SeenShapes.of([*self.by_rank, *other.by_rank], self.has_empty_vector or other.has_empty_vector)

    def observing(self, column: Column) -> "SeenShapes":
        if not len(column):
            return self
        if not isinstance(column, VarLen):
            return self.joined(SeenShapes.of([column.shape[1:]]))
        shapes = column.shapes
        if shapes.min(initial=1) > 0:  # One rank, and no empty vector.
            return self.joined(SeenShapes.of([shape_fitting(shapes) or ()]))
        ranks = (shapes >= 0).sum(axis=1)
        is_empty_vector = (ranks == 1) & (shapes[:, :1] == 0).all(axis=1)
        others, ranks = shapes[~is_empty_vector], ranks[~is_empty_vector]
        found: list[Any] = [shape_fitting(others[ranks == rank]) for rank in np.unique(ranks)]
        return self.joined(SeenShapes.of(found, bool(is_empty_vector.any())))

    def of_items(self, may_be_scalars: bool) -> "SeenShapes":
        """The shapes of the arrays' items along their first axis. None of the arrays may be a scalar."""
        inner = [shape[1:] for shape in self.by_rank if shape[0] != 0]
        return SeenShapes.of(shape for shape in inner if shape or may_be_scalars)

    def to_json(self) -> dict[str, Any]:
        """What differs from `within` the spec's shape."""
        stored: dict[str, Any] = {}
        if self.by_rank != SeenShapes.within(self.shape).by_rank:
            stored["shapes"] = self.by_rank
        if self.has_empty_vector:
            stored["empty_vector"] = True
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Shape) -> "SeenShapes":
        listed = stored.get("shapes", cls.within(shape).by_rank)
        checked: list[Any] = [TensorSpec(list(dimensions), bool).shape for dimensions in listed]
        seen = cls.of(checked, stored.get("empty_vector") is True)
        if seen.shape != shape:
            raise ValueError(f"the shapes {listed} don't make the shape {shape}")
        return seen
