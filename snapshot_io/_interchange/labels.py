"""Keeping a label's number to one meaning when data is added to a snapshot."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from snapshot_io._errors import Problem, SpecError

_KEY = "label_names"


def with_new_labels(stored: dict[str, Any], imported: Mapping[str, Any], target: str) -> dict[str, Any]:
    """The target's metadata, with any names that the source has after its own. Raises SpecError if they disagree."""
    ours, theirs = stored.get(_KEY), imported.get(_KEY)
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        return stored
    joined = dict(ours)
    for field, names in theirs.items():
        if not isinstance(known := ours.get(field), list) or not isinstance(names, list):
            continue
        for number, (old, new) in enumerate(zip(known, names, strict=False)):
            if old != new:
                what = f"In {target} the {field} {number} means {old!r}, but in the source it means {new!r}."
                raise SpecError(Problem(what, "Convert all the data in one go, or give the source the same classes."))
        joined[field] = max(known, names, key=len)
    return stored | {_KEY: joined}


def with_labels_of(stored: dict[str, Any], imported: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata that a resume has found, with the classes that its source has now."""
    return stored | {_KEY: imported[_KEY]} if _KEY in stored and _KEY in imported else stored


def warn_of_other_labels(kept: Mapping[str, Any], sources: Iterable[Mapping[str, Any]]) -> None:
    """For snapshots that are joined as they are. `kept` is the metadata of the result."""
    ours = kept.get(_KEY)
    for number, metadata in enumerate(sources):
        if not isinstance(ours, dict) or not isinstance(theirs := metadata.get(_KEY), dict):
            continue
        for field, names in theirs.items():
            known = ours.get(field)
            if isinstance(known, list) and isinstance(names, list) and known[: len(names)] != names:
                warnings.warn(
                    f"Source {number} has other classes for {field!r} than the {_KEY} of the result, so its labels are "
                    "misnamed there. Convert the original files in one go, or pass the right names in the metadata.",
                    stacklevel=1,
                )
                return
