"""Importers and exporters of other formats' files.

`importing` gets a `listing` of source files, asks `detection` for their format and `splits` for those that are wanted,
and passes what the format's `Importer` yields to the ordinary writer. `exporting` goes the other way. The `registry`
names the file of each importer and exporter. `sources` lets a job read files or views from any position.
"""
