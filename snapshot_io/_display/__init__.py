"""Descriptions of a snapshot for people to read.

The command line and the `notebook` share the `preview` of its fields and first elements. `thumbnails` draws images for
the notebook, and `field_sizes` measures the fields for the command line.
"""
