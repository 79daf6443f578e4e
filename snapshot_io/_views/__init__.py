"""Snapshot, and the views that are made from one.

A `view` is a table, a `projection` and an order, and `snapshot` is its public face. `split` makes another order over
the same table. `concat`, `zip` and `pack` are `composed` tables, made of other views, and `combining` has the functions
that build the first two.
"""
