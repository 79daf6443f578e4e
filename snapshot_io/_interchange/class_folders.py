"""Which folders in a tree of files stand for classes.

They are always those of all the splits, also when one is imported. So a label means the same in every split.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from snapshot_io._interchange.listing import Listing, files_in, without_snapshots
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import Split, Splits
from snapshot_io._storage.base import Storage
from snapshot_io._store.foreign import kind_by_name
from snapshot_io._store.runs import is_litter

# Folders that sort files by what they are for, or only keep down their number.
_NO_CLASS = re.compile(
    r"(.*[-_ ])?(images|imgs|labels|masks|annotations?|captions|transcripts)|jpegimages|image|img|label|audios?|wavs?"
    r"|videos|texts|depth|rgb|gt|ground_?truth|inputs?|targets?|meta(data)?"
    r"|(part|shard|batch|chunk|fold|images)[-_ ]?[0-9]+",
    re.IGNORECASE,
)


class Classes(NamedTuple):
    """`labels` has an item for each file, unless there are no classes."""

    names: list[str]
    labels: list[int | None]


def classes_of(paths: Sequence[str], splits: Sequence[Split | None], count: int) -> Classes:
    """With the labels of the first `count` paths. The others are those of other splits."""
    groups: dict[str | None, dict[int, str]] = defaultdict(dict)
    for number, (path, split) in enumerate(zip(paths, splits, strict=True)):
        groups[split and split.name][number] = _without_split(path, split)
    classes: dict[int, str | None] = {}
    for files in groups.values():
        classes.update(zip(files, _class_of_each(list(files.values())), strict=True))
    # A split's only folder may be a class, or just hold the files, as in test/images. The other splits tell which.
    known = set(classes.values())
    for files in groups.values():
        if not any(classes[number] for number in files):
            for number, path in files.items():
                classes[number] = next((name for name in path.split("/")[:-1] if name in known), None)
    own = [classes[number] for number in range(count)]
    if not any(own):
        return Classes([], [])
    names = sorted(filter(None, known))
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    return Classes(names, list(map(numbers.get, own)))


def _without_split(path: str, split: Split | None) -> str:
    if split is None or not split.folder:
        return path
    return split.folder[: split.folder.rfind("/", 0, -1) + 1] + path[len(split.folder) :]


def _class_of_each(paths: Sequence[str]) -> list[str | None]:
    """By the first level with several folders that can be classes, if at least half the files lie in them."""
    is_media = [kind_by_name(path.rpartition("/")[2]) == "media" for path in paths]
    is_of_media = 10 * sum(is_media) >= len(paths)
    level = 0
    while True:
        folders = [_folder_at(path, level) for path in paths]
        if not paths or 2 * folders.count(None) > len(paths):
            return [None] * len(paths)
        # Beside folders of images, one without any has their notes or labels.
        names = {folder for folder, has in zip(folders, is_media, strict=True) if folder and (has or not is_of_media)}
        if _are_classes(names):
            return [folder if folder in names else None for folder in folders]
        level += 1


def _are_classes(names: Collection[str]) -> bool:
    """One name among many is not enough, since a class may be called "masks" too."""
    others = [name for name in names if _NO_CLASS.fullmatch(name) or "=" in name[1:]]
    are_splits = Splits([f"{name}/" for name in names], has_classes=True).are_several
    return len(names) > 1 and 2 * len(others) < len(names) and not are_splits


def _folder_at(path: str, level: int) -> str | None:
    parts = path.split("/", level + 1)
    return parts[level] if len(parts) > level + 1 else None


def files_of_sibling_splits(listing: Listing) -> list[SourceFile]:
    """For a source such as data/train or data/train/images, those in the same place of the splits beside it."""
    files: list[SourceFile] = []
    own = {file.path.partition("/")[0] for file in listing.files if "/" in file.path}
    inner: list[str] = []
    for parent, name in listing.above if own else ():
        places = {
            other: parent.child("/".join([other, *(other if part == name else part for part in inner)]))
            for other in (_folders_in(parent) if any(Splits([f"{name}/"]).mentions) else ())
        }
        if siblings := _siblings(name, places, own):
            # A pattern may have left out some of its own split's classes.
            for other in siblings + [name] * (listing.how == "pattern"):
                split = Split(f"../{other}")
                for file in without_snapshots(files_in(places[other])):
                    file.split = split
                    files.append(file)
            break
        inner.insert(0, name)
    return files


def _siblings(name: str, places: dict[str, Storage], own_folders: set[str]) -> list[str]:
    """Those that are named like it for another split, and beside such splits any folder that shares a class."""
    mentions = {other: Splits([f"{other}/"]).mentions[0] for other in places}
    named = {other: mention for other, mention in mentions.items() if mention is not None}
    if name not in named or all(mention.role == named[name].role for mention in named.values()):
        return []
    form = named[name].before, named[name].after
    alike = [other for other, mention in named.items() if (mention.before, mention.after) == form]
    folders = {other: _folders_in(place) for other, place in places.items()}
    known = {
        folder for folder in own_folders.union(*map(folders.__getitem__, alike)) if not _NO_CLASS.fullmatch(folder)
    }
    return [other for other in places if other != name and (other in alike or known & folders[other])]


def _folders_in(storage: Storage) -> set[str]:
    try:
        entries = storage.list()
    except PermissionError:  # A user may be let into one folder alone.
        return set()
    return {name for name, entry in entries.items() if entry.is_folder and not is_litter(name)}
