"""The reader and the writer for Ray Data. Needs the `ray` extra."""

from snapshot_io.ray._reading import read_snapshot
from snapshot_io.ray._writing import write_snapshot

__all__ = ["read_snapshot", "write_snapshot"]
