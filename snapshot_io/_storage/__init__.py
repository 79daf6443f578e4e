"""The storage that files live in: a local folder or an fsspec URL.

`locate` turns a path into a `Storage`, which `base` defines. `local` implements it with `locks` and the calls in
`system`. `remote` implements it with a `connection` to some `clients`, retries what `failures` calls transient, and
commits with `conditions`. It can keep what it reads in a `download_cache`, and `secrets` keeps credentials hidden.
"""
