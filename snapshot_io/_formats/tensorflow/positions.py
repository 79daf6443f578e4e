"""The position that Dataset.snapshot stores before each element.

Such a snapshot has no count, so the positions are all that can show a shard to be missing or cut.
"""

from collections.abc import Callable
from typing import Any

from snapshot_io._errors import SnapshotError, incomplete, missing, problem_of
from snapshot_io._formats.tensorflow.cursors import FileCursor, ShardCursor
from snapshot_io._formats.tensorflow.decoding import Decoder
from snapshot_io._formats.tensorflow.layouts import Layout
from snapshot_io._formats.tensorflow.streams import DataFile
from snapshot_io._lazy import cached_property
from snapshot_io._storage.base import Storage
from snapshot_io._types.columns import Chunk
from snapshot_io._types.dtypes import INT64
from snapshot_io._types.specs import TensorSpec

POSITION_NOTE = (
    "The first component looks like the position that Dataset.snapshot adds. "
    "A structure= with one leaf fewer than the components drops it."
)
# TensorFlow makes a shard for each of the writer's cores.
_MAX_SHARDS = 1024


def _first_component(chunk: Chunk) -> Any:
    return chunk.columns[0][0].tolist()


def _with_caveat(error: SnapshotError) -> SnapshotError:
    problem = problem_of(error)
    caveat = (
        "This goes by the positions in the first component. If those are ids of your own, say so with a structure= "
        "that has a leaf for every component."
    )
    return type(error)(problem.restated(f"{problem.what} {caveat}"))


class Positions:
    def __init__(
        self, storage: Storage, layout: Layout, decoder: Decoder, cursor: Callable[[DataFile], FileCursor]
    ) -> None:
        self._storage = storage
        self._layout = layout
        self._decoder = decoder
        self._cursor = cursor
        self._possible = layout.may_hold_positions and decoder.outline.fields[:1] == [TensorSpec(None, INT64)]

    @property
    def step(self) -> int:
        """The number of shards that were dealt to, if the first component is the position; otherwise 0."""
        return self._step_in_first_elements if self._possible else 0

    @cached_property
    def _step_in_first_elements(self) -> int:
        shards, steps = self._layout.shards, set()
        if not 0 < len(shards) <= _MAX_SHARDS:
            return 0
        for number, files in shards.items():
            shard = ShardCursor(files, self._cursor)
            pieces = [piece for piece in (shard.take(1), shard.take(1)) if piece is not None]
            values = [_first_component(piece.decode(self._decoder, [0])) for piece in pieces]
            if values[:1] != [number] or isinstance(values[-1], list):
                return 0
            steps |= {value - number for value in values[1:]}
        step: int = steps.pop() if steps else len(shards)
        return step if not steps and max(shards) < step <= _MAX_SHARDS else 0

    def check_shards(self) -> None:
        if absent := set(range(self.step)) - set(self._layout.shards):
            name = f"{self._layout.record.run_id}/{min(absent):08d}.shard"
            raise _with_caveat(missing(self._storage.describe(name)))

    def look_uneven(self, counts: list[int]) -> bool:
        """Whether the shards' lengths are not those of dealing in turn."""
        return bool(self.step) and (counts != sorted(counts, reverse=True) or counts[0] - counts[-1] > 1)

    def check_ends(self, counts: list[int], last_elements: list[Chunk]) -> None:
        """Of uneven shards. If the positions hold to the end of each, the short one was cut."""
        lasts = list(map(_first_component, last_elements))
        if lasts == [shard + (count - 1) * self.step for shard, count in enumerate(counts)]:
            file = self._layout.shards[lasts.index(min(lasts))][-1]
            reason = f"ends at offset {file.size}, though other shards hold later elements"
            raise _with_caveat(incomplete(self._storage.describe(file.name), reason))
