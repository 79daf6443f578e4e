"""A path that is named like a data file is never made a snapshot's folder."""

import pytest

import snapshot_io as sio
from tests.support.command_line import run
from tests.support.optional import need

WRITES = {
    "write": lambda source, target: sio.write(target, [1]),
    "append": lambda source, target: sio.write(target, [1], mode="append"),
    "Writer": lambda source, target: sio.Writer(target).close(),
    "begin": lambda source, target: sio.begin(target).commit([]),
    "convert": sio.convert,
    "merge": lambda source, target: sio.merge([source], target),
    "recover": sio.recover,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_function_refuses_it_unless_it_ends_in_a_slash(tmp_path, path, write):
    sio.write(path, [1])
    with pytest.raises(ValueError, match=r"out\.csv is named like a file.*export"):
        write(path, tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [path]
    write(path, f"{tmp_path / 'out.csv'}/")
    assert list(sio.write(tmp_path / "out.csv", [2], mode="append"))[-1] == 2


@pytest.mark.parametrize(
    "name",
    "a.CSV a.tsv.GZ a.json a.jsonl.zst a.csv.lz4 a.snappy.parquet a.txt.gzip a.npz a.H5 a.tar.xz a.tgz a.zip a.png "  # noqa: SIM905
    "a.xlsx a.safetensors a.tfrecord-00000-of-00008".split(),
)
def test_the_endings_of_data_files(tmp_path, name):
    with pytest.raises(ValueError, match="named like"):
        sio.write(tmp_path / name, [1])


@pytest.mark.parametrize("name", ["csv", "a.csv.snap", "v1.2", "from_tfrecords", "a.zstd", "a.csv/train"])
def test_other_names_are_free(tmp_path, name):
    assert list(sio.write(tmp_path / name, [1])) == [1]


def test_a_folder_of_other_files_a_url_and_the_command_line(tmp_path, path):
    (tmp_path / "out.parquet").mkdir()
    (tmp_path / "out.parquet/part-0.parquet").touch()
    sio.write(path, [1])
    assert "snapshot-io export" in run("convert", path, tmp_path / "out.parquet", "--overwrite", status=2)
    need("fsspec")
    with pytest.raises(ValueError, match="named like"):
        sio.convert(path, f"memory://{tmp_path.name}/out.csv")
