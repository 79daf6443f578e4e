"""Specs and the kinds of field.

A `Schema` is a tree of `FieldType`s, each of which is one of the `kinds`. A type makes the `collectors` that fill its
columns, and turns those columns back into elements and batches. `widening` joins two types, going by the `statistics`
of the values that each has held, and `selection` takes a part of a type.
"""

from snapshot_io._schema import kinds as kinds  # Importing it registers them.
