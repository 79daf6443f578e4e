"""What a format has to offer for a snapshot to be exported to it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO

from snapshot_io._views.snapshot import Snapshot


class Exporter(ABC):
    """The constructor refuses a spec that the format can't hold, before any file is made."""

    round_floats = False  # Set before `write`: whether floats may round, in a format that has only narrower ones.

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    @abstractmethod
    def write(self, stream: BinaryIO) -> Iterator[int]:
        """Write all the elements, and yield how many more are done after each few MiB.

        The stream has `write` and `tell`, but can't seek. Compressing all of it, and closing it, are the caller's.
        """
