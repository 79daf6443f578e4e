"""Elements in memory: dtypes, specs, structures, columns, and the checks on what is written."""

from snapshot_io._types import kinds as kinds  # Importing it registers them.
