"""Plain text files."""

import gzip

import pytest

import snapshot_io as sio
from snapshot_io._interchange import text_importer
from tests.support.preemption import Preempted, stop_after

TEXT = '80 days\n\n "Zoë"\u2028, NA\x0c\n \n[1] 02116'
LINES = [{"text": line} for line in TEXT.split("\n") if line]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
    ],
)
def test_each_line_that_is_not_empty(tmp_path, path, data):
    (tmp_path / "a.txt").write_bytes(data)
    assert list(sio.convert(tmp_path / "a.txt", path)) == LINES


@pytest.mark.parametrize("line", ["[Chorus]", "[1] Smith", "{sic}", '["Hi" she said]'])
def test_a_bracket_does_not_make_json(tmp_path, path, line):
    (tmp_path / "a.txt").write_text(f"{line}\nmore\n")
    assert list(sio.convert(tmp_path / "a.txt", path)) == [{"text": line}, {"text": "more"}]


def test_json_lines_named_as_text_are_text_only_if_asked(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_text('{"id": 1}\n')
    assert list(sio.convert(data, tmp_path / "a")) == [{"id": 1}]
    (data / "b.txt").write_text("b")
    assert list(sio.convert(data, tmp_path / "b", source_format="text")) == [{"text": '{"id": 1}'}, {"text": "b"}]


def test_another_encoding(tmp_path, path):
    (file := tmp_path / "a.txt").write_bytes("Title\n\nZoë\n".encode("cp1252"))
    with pytest.raises(sio.CorruptSnapshotError, match=r"line 3: it is not valid UTF-8, at the byte 0xeb.*encoding="):
        sio.convert(file, path)
    assert list(sio.convert(file, path, encoding="cp1252", skip_lines=1)) == [{"text": "Zoë"}]
    file.write_bytes("a\nb".encode("utf-16")[:-1])
    with pytest.raises(sio.CorruptSnapshotError, match="not valid UTF-16"):
        sio.convert(file, path, mode="overwrite")


def test_a_resume_over_several_files(tmp_path, path, monkeypatch):
    monkeypatch.setattr(text_importer, "BLOCK_BYTES", 32)
    (data := tmp_path / "data").mkdir()
    (data / "README.txt").write_text("About")
    for part in range(3):
        (data / f"{part}.txt").write_text("\r\n\r\n".join(map(str, range(50 * part, 50 * part + 50))), newline="")
    with pytest.raises(Preempted):
        sio.convert(data, path, mode="resume", shard_bytes=64, threads=1, progress=stop_after(80))
    assert [element["text"] for element in sio.convert(data, path, mode="resume")] == list(map(str, range(150)))
