"""dataset_info.json: the splits of a dataset, and the files of each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from snapshot_io._errors import IncompleteSnapshotError, Problem
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import Split, chosen_among

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD_DIGITS = 5
_ABOUT = {"name": "name", "configName": "config", "version": "version", "citation": "citation"}


class Shards(NamedTuple):
    files: list[SourceFile]
    lengths: list[int | None]  # Of the files, in records. The oldest datasets don't say.
    about: dict[str, Any]


def shards_of(info_file: SourceFile, split: str | None) -> Shards:
    info = info_file.json()
    with _reporting_damage(info_file):
        file_format = info.get("fileFormat") or "tfrecord"
        splits = {str(each["name"]): each for each in info.get("splits", [])}
        if "tfrecord" not in [file_format, *info.get("alternativeFileFormats", [])]:
            reason = f"the dataset is stored in {file_format} files, and only TFRecord files can be read"
            advice = 'Prepare it with file_format="tfrecord", or pass what tfds.data_source gives to write().'
            raise info_file.unsupported("", reason, advice)
    if not splits:
        raise IncompleteSnapshotError(f"{info_file.name} lists no splits. Prepare the dataset with TFDS first.")
    names = chosen_among(info_file.name, splits, split)
    with _reporting_damage(info_file):
        shards = [shard for name in names for shard in _shards(info_file, info, splits[name])]
    about = {key: info[stored] for stored, key in _ABOUT.items() if stored in info} | {"split": split or names[0]}
    return Shards([file for file, _ in shards], [length for _, length in shards], about)


@contextmanager
def _reporting_damage(info_file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise info_file.damaged("", f"it doesn't describe a dataset as TFDS does ({error!r})") from None


def _shards(info_file: SourceFile, info: Any, split: Any) -> Iterator[tuple[SourceFile, int | None]]:
    lengths = [int(length) for length in split["shardLengths"]] if "shardLengths" in split else None
    count = int(split.get("numShards", 0)) if lengths is None else len(lengths)
    listed = info_file.neighbours()
    for index in range(count):
        name = _file_name(split.get("filepathTemplate") or _DEFAULT_TEMPLATE, info["name"], split["name"], index, count)
        if (file := listed.get(name) or info_file.beside(name)) is None:
            what = f"{info_file.name} lists the shard {name!r}, which is not beside it."
            raise IncompleteSnapshotError(Problem(what, "Copy or prepare the dataset again."))
        file.split = Split(split["name"])
        yield file, None if lengths is None else lengths[index]


def _file_name(template: str, dataset: str, split: str, index: int, count: int) -> str:
    digits = max(len(str(count)), _SHARD_DIGITS)
    parts = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{count:0{digits}}",
    }
    return re.sub(r"\{(\w+)\}", lambda match: parts[match[1]], template)
