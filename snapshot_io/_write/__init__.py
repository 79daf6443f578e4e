"""The write path.

`writer` and `transaction` are the public entries, and check their `options`. A `run` claims the path and works out
where to `resume`. Elements, or the rows of `tables`, go through the `run_writer` into the `buffer`, whose blocks the
`shard_writer` encodes on threads. A resume first takes off those that are stored. The run then commits the shards.
Other processes write `parts`, for a transaction or for a job.
"""
