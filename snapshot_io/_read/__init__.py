"""The reading of a table in an order.

`planning` divides the wanted positions into tasks, `fetching` runs those ahead on threads, and `batching` cuts their
results to the size that was asked for.
"""
