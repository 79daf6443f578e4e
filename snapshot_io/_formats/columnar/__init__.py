"""Our own format, version 1001; docs/format.md describes it."""
