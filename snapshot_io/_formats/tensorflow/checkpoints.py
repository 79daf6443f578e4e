"""What can be told about a checkpointed Dataset.save that stores no count.

TensorFlow starts new files at each checkpoint. A save that is resumed goes back to its last checkpoint and appends to
the files that are there, so what it had written since then is stored twice. With no count, two signs of that remain:
the resumed save leaves an empty run folder, and the first element of some file comes again there or in the file before.
Either can be lost, so either is enough to refuse the snapshot.
"""

from collections.abc import Callable
from itertools import pairwise

from snapshot_io._errors import CorruptSnapshotError
from snapshot_io._formats.tensorflow.cursors import FileCursor, Piece
from snapshot_io._formats.tensorflow.layouts import Layout
from snapshot_io._formats.tensorflow.streams import DataFile
from snapshot_io._storage.base import Storage

UNCOUNTED_NOTE = "This checkpointed Dataset.save stores no count, so a missing shard or file would go unseen."
REPEATS_ADVICE = (
    "A checkpointed Dataset.save that is stopped and resumed stores the elements since its last checkpoint twice. "
    "Save it again in one go, or copy all that it holds with `snapshot-io recover` and drop any repeats yourself."
)


class RepeatWatch:
    """Looks at the pieces of each file as they are first read."""

    def __init__(self, storage: Storage, layout: Layout, open_cursor: Callable[[DataFile], FileCursor]) -> None:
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
