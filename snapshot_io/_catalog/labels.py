"""The rule for joining users' metadata, which keeps a label's number to one meaning."""

from collections.abc import Mapping
from typing import Any

from snapshot_io._base.errors import Problem, SpecError

LABEL_NAMES = "label_names"


def joined_metadata(sources: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The metadata of data that is put together. `sources` has each one's metadata, under its name for messages.

    The first source to have a key decides its value. Class names are joined field by field: a list that extends another
    wins, and any other difference raises SpecError.
    """
    joined: dict[str, Any] = {}
    classes: dict[str, Any] = {}
    named_by: dict[str, str] = {}
    for source, metadata in sources.items():
        joined |= {key: value for key, value in metadata.items() if key not in joined}
        for field, names in classes_in(metadata).items():
            known = classes.setdefault(field, names)
            first = named_by.setdefault(field, source)
            if not isinstance(known, list) or not isinstance(names, list):
                continue
            for number, (old, new) in enumerate(zip(known, names, strict=False)):
                if old != new:
                    what = f"In {first} the {field} {number} means {old!r}, but in {source} it means {new!r}."
                    advice = "Convert all the files in one go, or give the sources the same classes."
                    raise SpecError(Problem(what, advice))
            if len(names) > len(known):
                classes[field], named_by[field] = names, source
    return joined | {LABEL_NAMES: classes} if classes else joined


def with_fields_renamed(new_names: Mapping[str, str | None], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of data in which some fields have other names, or with None were left out."""
    classes = classes_in(metadata)
    kept = {new: names for field, names in classes.items() if (new := new_names.get(field, field)) is not None}
    if kept == classes:
        return dict(metadata)
    return {key: kept if key == LABEL_NAMES else value for key, value in metadata.items() if kept or key != LABEL_NAMES}


def classes_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The class names of each field that has some."""
    classes = metadata.get(LABEL_NAMES)
    return classes if isinstance(classes, dict) else {}
