"""What a write keeps of the snapshots that it adds to or copies: metadata, class names and the layout of files."""

import pytest

import snapshot_io as sio
from tests.support.command_line import run
from tests.support.elements import contents, shard_files

CHOSEN = {"level": 9, "shard_bytes": 3000, "block_bytes": 1000}
ELEMENTS = [{"text": f"{i * 7919 % 1000} bottles of water on wall {i % 13}, " * 3, "label": 0} for i in range(500)]


def classes(*names):
    return {"label_names": {"label": list(names)}}


@pytest.fixture
def labelled(tmp_path):
    def write(*names, **metadata):
        elements = [{"label": label, "name": name} for label, name in enumerate(names)]
        return sio.write(tmp_path / "-".join(names), elements, metadata=classes(*names) | metadata)

    return write


def in_parts(path, sources, **options):
    with sio.begin(path, **options) as transaction:
        return transaction.commit(map(transaction.write_part, sources))


def appending(append):
    def join(first, second, path, **options):
        sio.convert(first, path)
        return append(second, path, mode="append", **options)

    return join


def resumed_append(first, second, path, **options):
    sio.convert(first, path)
    writer = sio.Writer(path, mode="append")
    writer.write(second[0])
    writer.checkpoint()
    writer.abort()
    return sio.write(path, second, mode="resume", **options)


JOINS = {
    "merge": lambda first, second, path, **options: sio.merge([first, second], path, **options),
    "convert": lambda first, second, path, **options: sio.convert([first, second[:]], path, **options),
    "parts": lambda first, second, path, **options: in_parts(path, [first, second], **options),
    "append by convert": appending(sio.convert),
    "append by merge": appending(lambda source, path, **options: sio.merge([source], path, **options)),
    "append by write": appending(lambda source, path, **options: sio.write(path, source, **options)),
    "append in parts": appending(lambda source, path, **options: in_parts(path, [source], **options)),
    "resumed append": resumed_append,
}
joins = pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)


@joins
@pytest.mark.parametrize("metadata", [None, {"day": 2}, classes("cat", "dog")])
def test_classes_that_clash_are_refused(path, labelled, join, metadata):
    with pytest.raises(sio.SpecError, match=r"label 0 means 'cat'.*'dog'"):
        join(labelled("cat", "dog"), labelled("dog", "fox"), path, metadata=metadata)
    assert not (path / "snapshot.metadata").exists() or len(sio.open(path)) == 2


@joins
@pytest.mark.parametrize("step", [1, -1])
def test_the_longer_list_of_classes_wins_and_keys_are_added(path, labelled, join, step):
    snap = join(*[labelled("cat"), labelled("cat", "dog")][::step], path, metadata=classes("cat") | {"day": 2})
    assert snap.metadata == classes("cat", "dog") | {"day": 2} and len(snap) == 3


@joins
def test_a_field_that_was_selected_away_does_not_clash(path, labelled, join):
    assert join(labelled("cat"), labelled("dog").select("name"), path).metadata == classes("cat")


@pytest.mark.parametrize("mode", ["append", "resume"])
def test_given_classes_must_agree_with_the_stored(path, mode):
    sio.write(path, [{"label": 0}], mode="resume", metadata=classes("cat"))
    before = contents(path)
    with pytest.raises(sio.SpecError, match="means 'dog'"):
        sio.Writer(path, mode=mode, metadata=classes("dog"))
    assert contents(path) == before


def test_a_copy_keeps_its_classes_unless_it_renames_them(tmp_path, labelled):
    source = labelled("n01", "n02", by="me")
    assert sio.write(tmp_path / "written", source[::-1]).metadata == classes("n01", "n02")
    assert sio.cached(tmp_path / "cache", "key", lambda: source).metadata == classes("n01", "n02")
    for _ in range(2):
        renamed = sio.convert(source, tmp_path / "renamed", mode="resume", metadata=classes("cat", "dog"))
        assert renamed.metadata == classes("cat", "dog") | {"by": "me"}


def test_metadata_adds_keys_and_erases_none(tmp_path, path):
    sio.write(path, [1], metadata={"a": 1, "b": 1})
    writer = sio.Writer(path, mode="append", metadata={"b": 2, "c": 2})
    writer.write(2)
    writer.checkpoint()
    writer.abort()
    sio.write(path, [2, 3], mode="resume", metadata={"d": 3})
    expected = {"a": 1, "b": 2, "c": 2, "d": 3, "e": 4}
    assert in_parts(path, [[4]], mode="append", metadata={"e": 4}).metadata == expected
    assert sio.convert(path, tmp_path / "copy", metadata={"a": 5}).metadata == expected | {"a": 5}
    assert sio.merge([path], tmp_path / "merged", metadata={}).metadata == expected
    sio.recover(path, tmp_path / "saved", metadata={"f": 6})
    assert sio.open(tmp_path / "saved").metadata == expected | {"f": 6}


def test_an_import_keeps_its_classes_beside_given_keys(tmp_path, path):
    for name in ("cat", "dog"):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "1.jpg").write_text(name)
    snap = sio.convert(tmp_path / "in", path, source_format="files", metadata={"day": 2})
    assert snap.metadata == classes("cat", "dog") | {"day": 2}


def sizes(path):
    return [file.stat().st_size for file in shard_files(path)]


REWRITES = {
    "convert": sio.convert,
    "of a view": lambda source, path: sio.convert(sio.concat([sio.open(source)[:200], sio.open(source)[200:]]), path),
    "merge of a view": lambda source, path: sio.merge([sio.open(source)[:]], path),
    "write": lambda source, path: sio.write(path, sio.open(source)),
    "recover": sio.recover,
    "command line": lambda source, path: run("convert", source, path),
}


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
@pytest.mark.parametrize("options", [CHOSEN, {"compression": "none", "shard_bytes": 9000}])
def test_a_rewrite_keeps_the_layout(tmp_path, path, rewrite, options):
    source = sio.write(tmp_path / "source", ELEMENTS, **options)
    rewrite(tmp_path / "source", path)
    for _ in range(2):
        assert sio.open(path).info.compression == source.info.compression
        assert sizes(path) == pytest.approx(sizes(tmp_path / "source"), rel=0.02)
        sio.convert(path, path, mode="overwrite")


@pytest.mark.parametrize("level", [-7, 9])
@pytest.mark.parametrize("mode", ["append", "resume"])
def test_an_append_and_a_resume_keep_the_layout(tmp_path, path, mode, level):
    options = CHOSEN | {"level": level}
    sio.write(tmp_path / "whole", ELEMENTS, **options)
    writer = sio.Writer(path, **options)
    writer.write(ELEMENTS[0])
    writer.checkpoint()
    writer.close() if mode == "append" else writer.abort()
    with sio.Writer(path, mode=mode) as writer:
        for element in ELEMENTS:
            writer.write(element)
    assert sizes(path)[1:] == sizes(tmp_path / "whole")


def test_recover_finds_the_layout_in_the_shards(tmp_path, path):
    sio.write(tmp_path / "source", ELEMENTS, level=9, shard_bytes=3000)
    (tmp_path / "source/snapshot.metadata").unlink()
    sio.recover(tmp_path / "source", path)
    assert sizes(path) == pytest.approx(sizes(tmp_path / "source"), rel=0.02)


def test_given_options_win_and_another_format_lends_none(tmp_path):
    plain = sio.write(tmp_path / "plain", ELEMENTS, compression="none", shard_bytes=9000)
    assert sio.convert(plain, tmp_path / "a", level=3).info.compression == "zstd"
    assert sio.convert(plain, tmp_path / "b", shard_bytes=10**30).info.num_shards == 1
    packed = sio.write(tmp_path / "packed", ELEMENTS, level=19)
    assert sio.convert(packed, tmp_path / "c", compression="none").info.compression == "none"
    assert sio.convert([plain, packed], tmp_path / "d").info.compression == "zstd"
    gzipped = sio.convert(packed, tmp_path / "e", format="tensorflow", compression="gzip")
    assert sio.convert(gzipped, tmp_path / "f", format="tensorflow").info.compression == "gzip"
    bare = sio.convert(packed, tmp_path / "g", format="tensorflow")
    assert (bare.info.compression, sio.convert(bare, tmp_path / "h").info.compression) == ("none", "zstd")


def test_an_append_has_the_layout_of_its_target_and_not_of_its_source(tmp_path, path):
    plain = sio.write(tmp_path / "plain", ELEMENTS, compression="none", shard_bytes=9000)
    sio.write(path, ELEMENTS)
    snap = sio.merge([plain], path, mode="append")
    assert (snap.info.compression, snap.info.num_shards) == ("zstd", 2)
    assert sizes(path)[1] == pytest.approx(sizes(path)[0], rel=0.02)
