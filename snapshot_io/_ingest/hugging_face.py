"""Hugging Face's datasets in memory, and what that library notes about its features in Arrow's files."""

import json
from collections.abc import Iterator
from typing import Any

from snapshot_io._columns import libraries, nests
from snapshot_io._columns.libraries import is_from

_SEQUENCES = ("Sequence", "List", "LargeList")
_FIRST_ROWS = 16


def is_dataset(value: Any) -> bool:
    return is_from("datasets", value, "Dataset", "DatasetDict")


def features_in(schema: Any) -> dict[str, Any]:
    """Those of the columns that are there. Without a description that can be read, the Arrow types have to do."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if name in schema.names}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}


def label_names(features: Any) -> dict[str, Any]:
    """The metadata for some features."""
    labels = ((path, leaf.get("names")) for path, leaf in _leaves(features, ()) if leaf["_type"] == "ClassLabel")
    names = {nests.path_name(path): names for path, names in labels if isinstance(names, list)}
    return {"label_names": names} if names else {}


def _leaves(feature: Any, path: nests.Path) -> Iterator[tuple[nests.Path, dict[str, Any]]]:
    if isinstance(feature, list) and feature:
        yield from _leaves(feature[0], path)
    elif not isinstance(feature, dict):
        return
    elif not isinstance(kind := feature.get("_type"), str):
        for key, member in feature.items():
            yield from _leaves(member, (*path, key))
    elif kind in _SEQUENCES:
        yield from _leaves(feature.get("feature"), path)
    else:
        yield path, feature


def json_columns(features: dict[str, Any]) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, dict) and feature.get("_type") == "Json"]


def shown_features(dataset: Any) -> dict[str, Any]:
    """Those that its format doesn't hide."""
    form = getattr(dataset, "format", None)
    shown = None if form is None or form["output_all_columns"] else form["columns"]
    return {name: one for name, one in dataset.features.to_dict().items() if shown is None or name in shown}


def with_json_marked(table: Any, features: dict[str, Any]) -> Any:
    """The column of a Json feature holds values, which its library parses."""
    from snapshot_io._arrow import annotations

    for name in json_columns(features):
        number = table.column_names.index(name)
        field = annotations.with_marks(table.field(number), {libraries.MARK_KEY: libraries.JSON})
        table = table.set_column(number, field, table.column(number))
    return table


def classes_of_dataset(value: Any) -> dict[str, Any]:
    """The metadata with its label names, or none for a value that is no dataset."""
    if not is_from("datasets", value, "Dataset", "IterableDataset") or not value.features:
        return {}
    return label_names(shown_features(value))


def gives_stored_rows(value: Any) -> bool:
    """Whether a value is a dataset whose own iteration gives its tables' rows, with no format and no decoded image."""
    if not is_from("datasets", value, "Dataset") or value.format["type"] not in (None, "arrow"):
        return False
    leaves = _leaves(value.features.to_dict(), ())
    return not any(leaf.get("decode", True) and not _is_plain(leaf) for _, leaf in leaves)


def _is_plain(feature: dict[str, Any]) -> bool:
    return bool(feature["_type"].startswith(("Value", "ClassLabel", "Array")))


def tables_of(dataset: Any, piece_bytes: int, start: int = 0) -> Iterator[Any]:
    """From a row on, with the bytes of any image or sound that it only has the path of. There is at least one."""
    from datasets.table import embed_table_storage

    stored, features, count = dataset.with_format("arrow"), shown_features(dataset), _FIRST_ROWS
    has_files = not all(_is_plain(leaf) for _, leaf in _leaves(features, ()))
    while True:
        table = stored[start : start + count].select(list(features))
        table = embed_table_storage(table) if has_files else table
        yield with_json_marked(table, features)
        if (start := start + count) >= len(dataset):
            return
        count = max(1, min(32 * count, piece_bytes * count // max(1, table.nbytes)))
