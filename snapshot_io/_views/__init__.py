"""Snapshot, and the views that are made from one.

A `view` is a table, a `projection` and an order, and `snapshot` is its public face. `split` makes another order over
the same table. `concat`, `zip`, `pack` and `windows` are `composed` tables, made of other views. `combining` has the
functions that build the first two, and `sequences` measures the fields that the other two cut.
"""
