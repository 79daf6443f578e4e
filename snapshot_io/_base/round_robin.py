"""The rule by which elements that were dealt to several shards come back in their written order.

A round takes one element from each shard that hasn't ended. Scanning, salvage and random access all go by this rule.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

S = TypeVar("S")


def phases(shards: Iterable[S], ready: Callable[[S], int]) -> Iterator[tuple[list[S], int]]:
    """The shards that take part in the next rounds, and the number of those rounds.

    `ready(shard)` is how many elements it can give now, and is 0 only once it has ended. Before the next phase, the
    caller takes an element from each of the shards for each round.
    """
    active = list(shards)
    while True:
        counts = [ready(shard) for shard in active]
        active = [shard for shard, count in zip(active, counts, strict=True) if count]
        if not active:
            return
        yield active, min(filter(None, counts))


def positions_in_phase(turns: Any, starts: Any) -> Any:
    """Where the elements with these numbers in a phase lie, given where each shard's first one in that phase does."""
    rounds, shards = np.divmod(turns, len(starts))
    return starts[shards] + rounds
