"""Snapshots and interrupted runs of format version 1001, as record_1001.py made them."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "data" / "version-1001.tar.gz"


def put_1001(path, name):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            top, _, inside = member.name.partition("/")
            if top == name and member.isfile():
                (path / inside).parent.mkdir(parents=True, exist_ok=True)
                (path / inside).write_bytes(archive.extractfile(member).read())
    assert path.exists(), name
    return path
