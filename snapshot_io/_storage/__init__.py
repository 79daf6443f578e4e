"""Where the files live: a local folder or an fsspec URL.

`locate` turns a path into a `Storage`, which `base` defines. `local` implements it with `locks` and the calls in
`system`. `remote` implements it with a `connection` to some `clients`, retries what `failures` calls passing, and
commits with `conditions`.
"""
