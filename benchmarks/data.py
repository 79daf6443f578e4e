"""The four workloads, and the check that a contender gives back what it was given."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snapshot_io._tools import workloads

Element = dict[str, Any]
NAMES = list(workloads.WORKLOADS)


@dataclass
class Workload:
    name: str
    elements: list[Element]

    @cached_property
    def element_bytes(self) -> float:
        sizes = (len(v) if isinstance(v, bytes) else np.asarray(v).nbytes for e in self.elements for v in e.values())
        return sum(sizes) / len(self.elements)

    @property
    def per_mebibyte(self) -> int:
        return max(1, round(2**20 / self.element_bytes))

    @cached_property
    def fields(self) -> dict[str, tuple[Any, tuple[int, ...] | None]]:
        """Each field's dtype, or `bytes`, and its shape, or None for a vector of varying length."""
        fields: dict[str, Any] = {}
        for key, value in self.elements[0].items():
            varies = len({np.shape(element[key]) for element in self.elements[:100]}) > 1
            fields[key] = (
                (bytes, ())
                if isinstance(value, bytes)
                else (np.asarray(value).dtype, None if varies else np.shape(value))
            )
        return fields

    def check(self, who: str, got: Iterable[Element], indices: Iterable[int] | None = None) -> None:
        wanted = self.elements if indices is None else [self.elements[i] for i in indices]
        for number, (element, expected) in enumerate(zip(got, wanted, strict=True)):
            for key, value in expected.items():
                same = element[key] == value if isinstance(value, bytes) else np.array_equal(element[key], value)
                if not same:
                    raise AssertionError(f"{who} read {self.name} wrongly: element {number}, field {key}")


def load(name: str, scale: float = 1.0) -> Workload:
    make, count = workloads.WORKLOADS[name]
    count = round(count * scale)
    if name != "images":
        return Workload(name, make(count))
    from sklearn.datasets import load_sample_images

    return Workload(name, workloads.images(count, load_sample_images().images))
