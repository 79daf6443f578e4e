"""The Snapshot and how it fetches elements."""
