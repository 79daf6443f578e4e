"""The utilities that every layer may use: errors, limits, checks on arguments, caches, threads and profiling.

None of it knows about snapshots.
"""
