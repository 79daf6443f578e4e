"""Operations on whole snapshots, built on the read and write paths.

`convert` also has merge, and `verify` also has recover. `cached` builds a snapshot once, and `bench` measures speed.
`map` and a `shared_import` each run a `job`, which hands `tasks` to its `workers`. A resume checks the `fingerprint`.
"""
