"""Which folders in a tree of files stand for classes.

They are always those of the whole tree, also when one split is imported. So a label means the same in every split.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

_SPLIT_WORDS = {"train", "training", "trainval", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class Classes(NamedTuple):
    """`labels` has an item for each file, unless there are no classes."""

    names: list[str]
    labels: list[int | None]


def classes_in_tree(paths: Sequence[str]) -> Classes:
    return _numbered(_class_of_each(paths), len(paths))


def classes_in_split(split: str, paths: Sequence[str], other_paths: Sequence[str]) -> Classes:
    """`paths` start inside the split's folder, and `other_paths` where the name of the split does."""
    tree = [*(f"{split}/{path}" for path in paths), *other_paths]
    return _numbered(_class_of_each_in_splits(tree, level=split.count("/")), len(paths))


def _numbered(classes: list[str | None], count: int) -> Classes:
    """With the labels of the first `count` files."""
    if not any(classes[:count]):
        return Classes([], [])
    names = sorted(set(filter(None, classes)))
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    return Classes(names, list(map(numbers.get, classes[:count])))


def _class_of_each(paths: Sequence[str]) -> list[str | None]:
    """By the first level that has several folders, provided that at least half the files lie in them."""
    level = 0
    while True:
        folders = [_folder_at(path, level) for path in paths]
        names = set(filter(None, folders))
        if not names or 2 * folders.count(None) > len(paths):
            return [None] * len(paths)
        if len(names) > 1:
            return _class_of_each_in_splits(paths, level) if _are_splits(names) else folders
        level += 1


def _class_of_each_in_splits(paths: Sequence[str], level: int) -> list[str | None]:
    splits: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for number, path in enumerate(paths):
        *folders, inner_path = path.split("/", level + 1)
        if len(folders) > level:
            splits[tuple(folders)][number] = inner_path
    classes: dict[int, str | None] = {}
    for files in splits.values():
        classes.update(zip(files, _class_of_each(list(files.values())), strict=True))
    # A split's only folder may be a class, or just hold the files, as in test/images. The other splits tell which.
    known = set(classes.values())
    for files in splits.values():
        if not any(classes[number] for number in files):
            for number, path in files.items():
                classes[number] = next((name for name in path.split("/")[:-1] if name in known), None)
    return [classes.get(number) for number in range(len(paths))]


def _are_splits(names: Collection[str]) -> bool:
    """One such name is not enough, since a class may be called "train" too."""
    named = [name for name in names if _SPLIT_WORDS.intersection(re.findall("[a-z]+", name.lower()))]
    return 2 * len(named) > len(names)


def _folder_at(path: str, level: int) -> str | None:
    parts = path.split("/", level + 1)
    return parts[level] if len(parts) > level + 1 else None
