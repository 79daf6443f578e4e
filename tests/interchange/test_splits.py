"""Which files belong to a split, and the columns that only a file's path has."""

import io
import tarfile

import pytest

import snapshot_io as sio
from tests.interchange.lines import saved
from tests.support import tfrecords
from tests.support.optional import need


@pytest.fixture
def imported(tmp_path, path):
    """Makes files whose one row has their name, and converts the folder or something in it."""

    def convert(names, source="", **options):
        for name in names.split():
            saved(tmp_path / "in" / name, [{"name": name}, {"name": name}])
        sources = [tmp_path / "in" / each for each in source.split() or [""]]
        return list(sio.convert(sources, path, mode="overwrite", **options)[::2])

    return convert


LAYOUTS = {
    "files": {"test.jsonl": "test", "train.jsonl": "train", "valid.json": "valid"},
    "shards": {"c4-train.0.json": "train", "c4-train.1.json": "train", "c4-validation.0.json": "validation"},
    "suffix": {"test_data.jsonl": "test", "train_data_1.jsonl": "train", "train_data_2.jsonl": "train"},
    "capitals": {"MyTest.jsonl": "test", "MyTrain.jsonl": "train"},
    "longer": {"testset/a.jsonl": "test", "trainset/a.jsonl": "train"},
    "folder wins": {"test/unseen-in-train.jsonl": "test", "train/a.jsonl": "train", "train/test.jsonl": "train"},
    "another folder": {"extra/train.jsonl": "extra", "test/a.jsonl": "test", "train/a.jsonl": "train"},
    "subsets": {"de/dev.jsonl": "dev", "de/train.jsonl": "train", "en/train/0.jsonl": "train"},
    "sources": {"books_train.jsonl": "train", "wiki_test.jsonl": "test", "wiki_train.jsonl": "train"},
    "named folder": {"training_data/test.jsonl": "test", "training_data/train.jsonl": "train"},
    "named set": {"eval_suite-test.jsonl": "test", "eval_suite-train.jsonl": "train"},
    "hub": {"data/train-00000-of-00001-9f3a0c51d2e47b68.json": "train", "data/rest-00000-of-00001.json": "rest"},
    "variants": {"test_easy.jsonl": "test_easy", "test_hard.jsonl": "test_hard", "train.jsonl": "train"},
    "hive": {"split=test/a.jsonl": "test", "split=train/a.jsonl": "train"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_splits_need_a_choice(imported, layout):
    splits, names = LAYOUTS[layout], " ".join(LAYOUTS[layout])
    for source in ("", "**/*.json*"):
        with pytest.raises(ValueError, match=f"has the splits {str(sorted(set(splits.values())))[1:-1]}.*split="):
            imported(names, source)
    assert {row["name"]: row["split"] for row in imported(names, split="all")} == splits
    for split in set(splits.values()):
        expected = [name for name in splits if splits[name] == split]
        for source in ("", names):
            assert [row["name"] for row in imported(names, source, split=split)] == expected
    with pytest.raises(ValueError, match="has no split 'other', only the splits"):
        imported(names, split="other")


@pytest.mark.parametrize(
    ("names", "source"),
    [
        ("bus.jsonl car.jsonl train.jsonl", ""),
        ("contest.jsonl latest.jsonl pretrain.jsonl trainer.jsonl", ""),
        ("a.jsonl b.jsonl blood_test.jsonl c.jsonl train_times.jsonl", ""),
        ("env=dev/a.jsonl env=test/a.jsonl", ""),
        ("train.jsonl train_extra.jsonl", ""),
        ("train/a.jsonl train/test.jsonl", "train"),
    ],
)
def test_what_needs_no_choice(imported, names, source):
    rows = imported(names, source)
    assert [row["name"] for row in rows] == names.split() and "split" not in rows[0]


@pytest.mark.parametrize("other", ["train_extra.jsonl", "train-extra/a.jsonl", "aug.train.jsonl", "training.jsonl"])
def test_an_unclear_file_is_listed(imported, other):
    with pytest.raises(ValueError, match=f"belong to the split 'train': .*{other}"):
        imported(f"train.jsonl test.jsonl {other}", split="train")


@pytest.mark.parametrize("sources", ["train.jsonl val.jsonl", "train/a.jsonl val/a.jsonl", "train val"])
def test_a_list_joins_splits_only_when_asked(imported, sources):
    names = "train/a.jsonl val/a.jsonl" if sources == "train val" else sources
    with pytest.raises(ValueError, match="The list of sources has the splits 'train', 'val'"):
        imported(names, sources)
    assert [row["split"] for row in imported(names, sources, split="all")] == ["train", "val"]


def test_data_in_no_split(imported):
    with pytest.raises(ValueError, match=r"has the split 'test', beside other data such as data\.jsonl"):
        imported("data.jsonl test.jsonl")
    with pytest.raises(ValueError, match=r"data\.jsonl looks like data, but is named for no split"):
        imported("train.jsonl", split="all")
    assert imported("", split="data") == [{"name": "data.jsonl"}]


def test_folders_that_are_given_are_their_splits(imported):
    rows = imported("train/a.jsonl test/unseen-in-train.jsonl", "train test", split="all")
    assert [row["split"] for row in rows] == ["train", "test"]


def test_a_field_of_that_name_must_agree(tmp_path, path):
    saved(tmp_path / "in/train.jsonl", [{"split": "train"}]), saved(tmp_path / "in/test.jsonl", [{"split": "test"}])
    assert list(sio.convert(tmp_path / "in", path, split="all")) == [{"split": "test"}, {"split": "train"}]
    for rows, message in [([{"split": "train"}], "has a field 'split' with 'train'"), ([1], "no dicts")]:
        saved(tmp_path / "in/test.jsonl", rows)
        with pytest.raises(sio.SpecError, match=rf"test\.jsonl .*{message}"):
            sio.convert(tmp_path / "in", path, split="all", mode="overwrite")


def save_one_row(folder, format):
    folder.mkdir(parents=True)
    if format == "tfrecord":
        tfrecords.saved(folder / "a.tfrecord", [tfrecords.example(x=tfrecords.ints(1))])
    elif format == "webdataset":
        with tarfile.open(folder / "a.tar", "w") as tar:
            tar.addfile(tarfile.TarInfo("a.x"), io.BytesIO())
    elif format == "parquet":
        need("pyarrow.parquet").write_table(need("pyarrow").table({"x": [1]}), folder / "a.parquet")
    elif format == "arrow":
        need("pyarrow.feather").write_feather(need("pyarrow").table({"x": [1]}), folder / "a.arrow")
    else:
        saved(folder / "a.jsonl", [{"x": 1}])


@pytest.mark.parametrize("format", ["jsonl", "tfrecord", "webdataset", "parquet", "arrow", "files"])
def test_every_format_gets_the_columns_of_its_paths(tmp_path, path, format):
    folders = ["test/n=NULL/k=__HIVE_DEFAULT_PARTITION__", "train/n=1/k=007", "train/n=2/k=a%2Fb", "train/n=3/k=NULL"]
    for folder in folders:
        save_one_row(tmp_path / "in" / folder, format)
    snap = sio.convert(tmp_path / "in", path, source_format=format, split="all")
    expected = [("test", None, None), ("train", 1, "007"), ("train", 2, "a/b"), ("train", 3, None)]
    assert [(row["split"], row["n"], row["k"]) for row in snap] == expected and "label" not in snap.spec
    with pytest.raises(ValueError, match="has the splits 'test', 'train'"):
        sio.convert(tmp_path / "in", path, source_format=format, mode="overwrite")


def test_a_stored_column_wins_over_its_partition(tmp_path, path):
    saved(tmp_path / "in/day=1/a.jsonl", [{"day": "Monday"}])
    assert list(sio.convert(tmp_path / "in", path)) == [{"day": "Monday"}]
