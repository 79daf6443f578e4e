"""The stored formats.

The `registry` finds the `Format` of a snapshot. That opens a `Table` to read it, or a `Sink` to write it. The layers
above use only those three interfaces.
"""
