"""Checksums and compression, on bytes alone."""
