"""The folder of downloads may be spoilt or removed at any time, and reads stay right."""

import os
import shutil
from pathlib import Path

import pytest

import snapshot_io as sio
from snapshot_io._storage.download_cache import DownloadCache
from tests.support.elements import assert_same, flip, noise, shard_files

PIECE = 256 * 1024
DATA = b"".join(bytes([number]) * PIECE for number in range(8))


def read(cache, offset, size, download=lambda offset, size: DATA[offset : offset + size]):
    return cache.read("key", len(DATA), offset, size, download)


def unreachable(offset, size):
    raise ConnectionError


@pytest.mark.parametrize("by_index", [False, True])
def test_a_piece_that_was_bad_when_it_came_poisons_no_later_read(web, path, tmp_path, format, by_index):
    def read_all():
        snap = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
        return [snap[i] for i in range(4)] if by_index else list(snap)

    elements = noise(4, 100_000)
    sio.write(path, elements, format=format)
    flip(shard_files(path)[0], 150_000)
    with pytest.raises(sio.CorruptSnapshotError):
        read_all()
    assert not list((tmp_path / "cache").glob("*.piece"))
    flip(shard_files(path)[0], 150_000)
    assert_same(read_all(), elements)
    web.requests.clear()
    assert_same(read_all(), elements)
    assert not [request for request in web.requests if request.path.endswith(".snapshot")]


@pytest.mark.parametrize("by_index", [False, True])
@pytest.mark.parametrize("shard", [0, 3])
def test_nor_does_a_bad_piece_of_tensorflows_own_files(web, corpus, path, tmp_path, shard, by_index):
    def read_all():
        snap = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
        return [snap[i] for i in range(len(snap))] if by_index else list(snap)

    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    flip(shard_files(path)[shard], 14)
    with pytest.raises(sio.CorruptSnapshotError):
        read_all()
    flip(shard_files(path)[shard], 14)
    assert_same(read_all(), sio.open(path))


def test_nor_does_one_that_a_merge_finds(web, path, tmp_path):
    snap = sio.write(path, noise(4, 100_000))
    remote = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
    flip(shard_files(path)[0], 150_000)
    with pytest.raises(sio.CorruptSnapshotError):
        sio.merge([remote], tmp_path / "merged")
    flip(shard_files(path)[0], 150_000)
    assert_same(sio.merge([remote], tmp_path / "merged"), snap)


def test_a_piece_that_fails_its_own_checksum_is_dropped(tmp_path):
    cache = DownloadCache(tmp_path, 10 * PIECE)
    read(cache, 0, 9)
    (piece,) = tmp_path.glob("*.piece")
    flip(piece, 100)
    with pytest.raises(ConnectionError):
        read(cache, 0, 9, unreachable)
    assert not piece.exists()


def test_the_folder_is_made_again(tmp_path):
    def download_while_it_is_removed(offset, size):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)  # Windows keeps the lock that is held.
        return DATA[offset : offset + size]

    cache = DownloadCache(tmp_path / "a" / "b", 10 * PIECE)
    shutil.rmtree(tmp_path / "a")
    assert read(cache, PIECE, 2, download_while_it_is_removed) == b"\1\1"
    assert read(cache, PIECE, 2, unreachable) == b"\1\1"


def test_a_piece_that_another_process_has_open_on_windows(tmp_path, monkeypatch, request):
    cache = DownloadCache(tmp_path, 3 * PIECE)
    read(cache, 0, 1, lambda offset, size: b"x" * size)
    (held,) = tmp_path.glob("*.piece")
    unlink = Path.unlink

    def unlink_unless_held(path, **options):
        if path == held:
            raise PermissionError("The file is being used by another process")
        unlink(path, **options)

    if os.name == "nt":
        request.addfinalizer(held.open("rb").close)
    else:
        monkeypatch.setattr(Path, "unlink", unlink_unless_held)
    assert read(cache, PIECE, 7 * PIECE) == DATA[PIECE:]
    assert read(cache, 7 * PIECE, 1, unreachable) == b"\7"
    assert sum(piece.stat().st_size for piece in tmp_path.glob("*.piece")) <= 3 * PIECE
    cache.drop("key")
    assert read(cache, 0, 1) == b"\0"
