"""Arrow's files and streams, Feather, and what Hugging Face's datasets saves."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.arrow_columns import arrow_columns
from tests.support.elements import ids
from tests.support.isolation import run_isolated
from tests.support.optional import need


@pytest.fixture
def pa():
    return need("pyarrow")


def saved(pa, file, table, kind, rows=3):
    options = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "file" else None)
    with getattr(pa.ipc, f"new_{kind}")(str(file), table.schema, options=options) as writer:
        writer.write_table(table, rows)
    return file


@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize("rows", [4, 0])
def test_every_type(pa, tmp_path, path, kind, rows):
    table = pa.table(arrow_columns(pa))[:rows]
    got = sio.convert(saved(pa, tmp_path / "no ending", table, kind), path).to_arrow()
    assert (got.schema, got.to_pylist()) == (table.schema, table.to_pylist())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.filterwarnings("ignore:.*[Ff]eather")
def test_feather(pa, tmp_path, path, version):
    table = pa.table({"id": [1, 2], "text": ["a", None]})
    need("pyarrow.feather").write_feather(table, tmp_path / "a.feather", version=version)
    assert sio.convert(tmp_path / "a.feather", path).to_arrow() == table


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_a_file_that_is_cut_anywhere(pa, tmp_path, path, kind):
    file = saved(pa, tmp_path / "a.arrow", pa.table({"id": np.arange(6)}), kind)
    sound = file.read_bytes()
    for size in range(0, len(sound), 8):
        file.write_bytes(sound[:size])
        with pytest.raises(sio.CorruptSnapshotError, match=r"a\.arrow, (the schema|record batch \d|offset \d)"):
            sio.convert(file, path, threads=1)
    assert not path.exists()


def test_offsets_that_lead_outside_and_a_second_stream(pa, tmp_path, path):
    file = saved(pa, tmp_path / "a.arrow", pa.table({"text": ["abc", "defgh"]}), "stream")
    sound = file.read_bytes()
    file.write_bytes(sound.replace(np.int32([0, 3, 8]).tobytes(), np.int32([0, 2**30, 8]).tobytes()))
    with pytest.raises(sio.CorruptSnapshotError, match="record batch 0"):
        sio.convert(file, path)
    file.write_bytes(sound * 2)
    with pytest.raises(sio.CorruptSnapshotError, match=f"offset {len(sound)}: the stream ends there"):
        sio.convert(file, path)


def test_a_resume_over_several_files(pa, tmp_path, path):
    files = [saved(pa, tmp_path / f"{n}.arrow", pa.table({"id": np.arange(10) + 10 * n}), "stream") for n in range(3)]

    def stop(done):
        if done >= 14:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sio.convert(files, path, mode="resume", shard_bytes=56, threads=1, progress=stop)
    assert ids(sio.convert(files, path, mode="resume")) == list(range(30))


@pytest.mark.slow
def test_hugging_face():
    need("datasets")
    run_isolated("pytest", "-q", "tests/interchange/hugging_face_cases.py", environment={"HF_HUB_OFFLINE": "1"})
