"""The storage that files live in: a local folder or an fsspec URL.

`locate` turns a path into a `Storage`, which `base` defines. `local` implements it with `locks` and the calls in
`system`. `remote` implements it with a `connection` to the store's own `clients`, retries what `failures` calls
transient, and commits with `conditions`. Its reads go to the `downloader`, which sends signed `links`, and only
what that can't get goes to a client. It can keep what it reads in a `download_cache`, it writes through `uploads`,
and `secrets` keeps credentials hidden.
"""
