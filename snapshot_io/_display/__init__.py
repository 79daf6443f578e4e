"""Showing a snapshot to people.

The command line and the `notebook` share the `preview` of its fields and first elements.
"""
