"""Epochs, ranks, workers and their saved state, with no framework.

`loader` is the public face of the `engine`, whose docstring explains the design. `division` gives each rank and worker
its share of an epoch, `state` records how far they have got, and `workers` shares that between processes.
`transforms` runs the user's function on the elements.
"""
