"""The checks on a snapshot that stores no count: for repeats in a checkpointed save, and for gaps in stored positions.

TensorFlow starts new files at each checkpoint. A save that is resumed goes back to its last checkpoint and appends to
the files that are there, so what it had written since then is stored twice. With no count, two signs of that remain:
the resumed save leaves an empty run folder, and the first element of some file comes again there or in the file before.
Either can be lost, so either is enough to refuse the snapshot.

`Dataset.snapshot` stores each element's position as its first component. It stores no count, so the positions are all
that can show a shard to be missing or cut.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import CorruptSnapshotError, SnapshotError, incomplete, missing, problem_of
from snapshot_io._columns.columns import Chunk, TensorSpec
from snapshot_io._columns.dtypes import INT64
from snapshot_io._formats.tensorflow.cursors import FileCursor, Piece, ShardCursor
from snapshot_io._formats.tensorflow.decoding import RecordDecoder
from snapshot_io._formats.tensorflow.layouts import FileLayout
from snapshot_io._formats.tensorflow.streams import DataFile
from snapshot_io._storage.base import Storage

UNCOUNTED_NOTE = "This checkpointed Dataset.save stores no count, so a missing shard or file would go unseen."
REPEATS_ADVICE = (
    "A checkpointed Dataset.save that is stopped and resumed stores the elements since its last checkpoint twice. "
    "Save it again in one go, or copy all that it holds with `snapshot-io recover` and drop any repeats yourself."
)
POSITION_NOTE = (
    "The first component looks like the position that Dataset.snapshot adds. "
    "A structure= with one leaf fewer than the components drops it."
)
# TensorFlow makes a shard for each of the writer's cores.
_MAX_SHARDS = 1024


class RepeatCheck:
    """The check for elements that a resumed save stored twice. It sees each file's pieces as they are first read."""

    def __init__(self, storage: Storage, layout: FileLayout, open_cursor: Callable[[DataFile], FileCursor]) -> None:
        self._storage = storage
        self._layout = layout
        self._open_cursor = open_cursor
        self._following = {a.name: b for files in layout.shards.values() for a, b in pairwise(files)}
        self._repeated: set[str] = set()

    def watcher(self, file: DataFile) -> Callable[[Piece], None] | None:
        """A function to call with each piece of `file`, in order."""
        if not self._layout.is_uncounted:
            return None
        following = self._following.get(file.name)
        firsts: dict[str, bytes] = {}

        def look(piece: Piece) -> None:
            data, start, stop = bytes(piece.data), int(piece.bounds[0]), int(piece.bounds[-1])
            own_start = start
            if not firsts:
                firsts[file.name] = self._first_element(file)
                own_start += len(firsts[file.name])
                if following is not None:
                    firsts[following.name] = self._first_element(following)
            for name, element in firsts.items():
                if element and data.find(element, own_start if name == file.name else start, stop) >= 0:
                    self._repeated.add(name)

        return look

    def _first_element(self, file: DataFile) -> bytes:
        piece = self._open_cursor(file).take(1)
        return b"" if piece is None else bytes(piece.data[piece.bounds[0] : piece.bounds[-1]])

    def doubt(self) -> str | None:
        """Why elements may be stored twice, going by what has been read so far."""
        signs = [sign for sign in (self._folder_sign(), self._repeat_sign()) if sign]
        if not signs:
            return None
        return (
            f"{self._storage.root} has no count, and may hold elements twice: {' and '.join(signs)}. {REPEATS_ADVICE}"
        )

    def check(self) -> None:
        if (doubt := self.doubt()) is not None:
            raise CorruptSnapshotError(doubt)

    def _folder_sign(self) -> str | None:
        runs = self._layout.empty_runs
        return f"the empty run folder {runs[0]} shows that a save was resumed" if runs else None

    def _repeat_sign(self) -> str | None:
        # No resume goes back to before the first checkpoint, so a repeat from there is in the nature of the data.
        if not self._repeated or any(name.endswith("/00000000.snapshot") for name in self._repeated):
            return None
        return f"the first element of {min(self._repeated)} is repeated"


def _first_component(chunk: Chunk) -> Any:
    return chunk.columns[0][0].tolist()


def _with_caveat(error: SnapshotError) -> SnapshotError:
    problem = problem_of(error)
    caveat = (
        "This goes by the positions in the first component. If those are ids of your own, say so with a structure= "
        "that has a leaf for every component."
    )
    return type(error)(problem.restated(f"{problem.what} {caveat}"))


class PositionCheck:
    """The check for missing or cut shards, by the positions that `Dataset.snapshot` stores as the first component."""

    def __init__(
        self, storage: Storage, layout: FileLayout, decoder: RecordDecoder, cursor: Callable[[DataFile], FileCursor]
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
