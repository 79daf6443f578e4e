"""The files that both formats share, apart from the shards.

The `metadata` lists shards, which lie in `runs`, and any `deletions`. A `commit` swaps the metadata, and puts the
revision before it into the `history`, whose public calls are in `revisions`. `prune` removes the runs that no kept
revision lists. `discovery` finds the metadata at a path, and `labels` joins the user's part of it.
"""
