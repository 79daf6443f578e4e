"""Where the files live: a local folder or an fsspec URL."""
