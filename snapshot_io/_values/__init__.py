"""Elements in memory: dtypes, specs, structures, columns, and the checks on what is written."""
