"""Our own format, in versions 1001 and 1002. docs/format.md describes its bytes.

A shard is a sequence of `frames`, most of which are blocks. A block stores each column as `tensors`, whose bytes are
cut into `pages`. `sink` writes blocks with `block_encoding`. `table` finds them with the index in `shards`, gets their
bytes through `shard_files`, and decodes them with the kernel behind `gather` or else with `block_decoding`.
"""
