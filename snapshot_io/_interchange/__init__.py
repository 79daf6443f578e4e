"""Bringing the files of other formats into a snapshot, and taking a snapshot out to them."""
