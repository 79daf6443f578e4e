"""Epochs, ranks, workers and their saved state, with no framework.

`loader` is the public face of a `stream`, whose docstring explains the design. `division` gives each rank and worker
its part of an epoch, `state` records how far they have got, and `workers` carries that between processes.
"""
