"""Snapshot, View, and how elements are fetched."""
