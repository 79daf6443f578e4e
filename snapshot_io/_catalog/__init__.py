"""The files that both formats share, apart from the shards.

The `metadata` lists shards, which lie in `runs`. A `commit` swaps the metadata, and `prune` removes the runs that it
doesn't list. `discovery` finds the metadata at a path, and `labels` joins the user's part of it.
"""
