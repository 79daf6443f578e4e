"""TensorFlow's formats, in versions 0 to 2.

Files are `streams` of `records`, which `decoding` turns into columns. `scanned_table` reads TensorFlow's own files
through `cursors`, once `layouts` has found them and their types. `sink` writes files with an index, which
`indexed_table` reads.
"""
