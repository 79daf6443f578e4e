"""The file calls that differ between Windows and other systems."""

import sys

if sys.platform == "win32":
    from snapshot_io._storage import system_windows as system
else:
    from snapshot_io._storage import system_posix as system

__all__ = ["system"]
