"""Our own format, versions 1001 and 1002; docs/format.md describes it."""
