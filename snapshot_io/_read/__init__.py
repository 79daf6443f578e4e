"""The reading of a table in an order.

`planning` divides the wanted positions into tasks that each call `Table.read`, `fetching` runs those ahead on threads,
and `batching` cuts their results to the size that was asked for.
"""
