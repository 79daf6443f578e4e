"""Hive's partitions: columns whose values are only in the names of folders, such as year=2020/part-0.parquet."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from snapshot_io._interchange.source_file import SourceFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A number with leading zeros may be a code, which has to keep them.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(files: Sequence[SourceFile]) -> list[dict[str, Any]]:
    """For each file, its partition's values as Arrow scalars.

    The folders below the one that was given count, and those further up only if they tell the files apart.
    """
    found = [_pairs_in(file.name.replace(os.sep, "/")) | _pairs_in(file.path) for file in files]
    below = {key for file in files for key in _pairs_in(file.path)}
    kinds = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        texts = {pairs.get(key) for pairs in found}
        if key in below or len(texts) > 1:
            is_integer = all(_INTEGER.fullmatch(text) for text in texts if text is not None and text != _NULL)
            kinds[key] = pa.int64() if is_integer else pa.string()
    return [{key: _scalar(pairs.get(key, _NULL), kind) for key, kind in kinds.items()} for pairs in found]


def _pairs_in(path: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(key): unquote(value) for key, equals, value in folders if key and equals}


def _scalar(text: str, kind: pa.DataType) -> pa.Scalar:
    return pa.scalar(None if text == _NULL else int(text) if kind == pa.int64() else text, kind)
