"""The write path.

`writer` and `transaction` are the public entries. A `run` claims the path and works out where to `resume`. Elements go
through the `run_writer` into the `buffer`, whose blocks the `shard_writer` encodes on `workers`. The run then commits
the shards.
"""
