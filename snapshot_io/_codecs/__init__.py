"""Checksums and compression, on bytes alone. Each file wraps one codec for the formats to use."""
