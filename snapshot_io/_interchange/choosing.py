"""Which of a source's files hold the data, and in which format. Nothing that could be data is left out in silence."""

import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from snapshot_io._errors import IncompleteSnapshotError, Problem, UnclearSourceError
from snapshot_io._interchange.detection import kind_of
from snapshot_io._interchange.listing import Listing
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._interchange.source_file import PipedFile, SourceFile
from snapshot_io._store.foreign import IMPORTED, csv_problem, kind_by_name, media_problem
from snapshot_io._store.metadata import METADATA_NAME

# What Spark, Hadoop, Hugging Face and people leave beside the data.
_COMPANION = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|.*_\$folder\$|dataset_infos?\.json|(MD5|SHA\d+)SUMS"
    r"|(README|LICEN[CS]E|NOTICE|CITATION|COPYING|CHANGELOG)(\.(txt|rst|cff|bib))?|.*\.(md|crc|md5|sha\d+|idx|index)",
    re.IGNORECASE,
)
_SHARD_NUMBER = re.compile(r"(.*?)([0-9]+)-of-([0-9]{1,9})(?![0-9])([^/]*)")
_HASH = re.compile(r"^-[0-9a-f]{16}(?=\.)")  # Hugging Face's hub puts one after the numbers.
_TFDS_INFO, _SAVED_STATE, _SAVED_SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"


class Choice(NamedTuple):
    format: str
    files: list[SourceFile]
    other_paths: Sequence[str] = ()  # For "files" with a split: those of the files outside its folder.


def choose(listings: Sequence[Listing], format: str | None, split: str | None) -> Choice:
    choices = [_choose_in(listing, format, split) for listing in listings]
    _refuse_mixture("The sources are", {choice.format: choice.files for choice in choices})
    if choices[0].format == "tfds" and len(choices) > 1:
        raise UnclearSourceError("A TFDS dataset has to be the only source. Convert the others as appends to it.")
    files = [file for choice in choices for file in choice.files]
    return Choice(choices[0].format, files, [path for choice in choices for path in choice.other_paths])


def _choose_in(listing: Listing, format: str | None, split: str | None) -> Choice:
    if format == "files":
        others = [file.path for file in listing.files if split is not None and not _lies_in(file.path, split)]
        return Choice(format, sorted(_in_split_folder(listing, split), key=lambda file: file.path), others)
    if listing.how == "file":
        return _choose_file(listing, format, split)
    for file in listing.files:
        _refuse_other_stores(listing, file)
    if listing.how == "folder" and (described := _described_dataset(listing, format, split)) is not None:
        return described
    if format == "tfds":
        raise UnclearSourceError(f"{listing.name} is no TFDS dataset: it has no {_TFDS_INFO} beside TFRecord files.")
    files = [file for file in listing.files if not _is_companion(file)]
    choice = _of_one_kind(listing, _of_split(listing, files, split), format)
    if listing.how == "folder":
        _refuse_missing_shards(choice.files)
    return choice


def _choose_file(listing: Listing, format: str | None, split: str | None) -> Choice:
    (file,) = listing.files
    if format == "tfds" or (format is None and file.base_name == _TFDS_INFO and file.beside("features.json")):
        if (info := file.beside(_TFDS_INFO)) is None:
            raise UnclearSourceError(f"{file.name} is no part of a TFDS dataset: there is no {_TFDS_INFO} beside it.")
        return Choice("tfds", [info])
    _of_split(listing, [file], split)
    kind = format or kind_of(file) or ("jsonl" if isinstance(file, PipedFile) else None)
    if kind not in FILE_FORMATS:
        raise _not_imported(listing, file, kind)
    return Choice(kind, [file])


def _is_companion(file: SourceFile) -> bool:
    return bool(_COMPANION.fullmatch(file.base_name)) or "_temporary" in file.path.split("/")[:-1]


def _refuse_other_stores(listing: Listing, file: SourceFile) -> None:
    if file.base_name == METADATA_NAME:
        raise UnclearSourceError(
            f"{listing.name} is not a snapshot, but it holds one: {file.name[: -len(METADATA_NAME) - 1]}. "
            "Pass that path, or a pattern for the other files."
        )
    if "_delta_log" in file.path.split("/") or file.base_name.endswith(".metadata.json"):
        raise UnclearSourceError(
            f"{listing.name} holds a Delta or Iceberg table, whose files may have rows that were deleted. "
            "Read it with that format's library, and pass the table to `write`."
        )


def _described_dataset(listing: Listing, format: str | None, split: str | None) -> Choice | None:
    """What TFDS or Hugging Face has saved, in the folder or below it, with files that say which others count."""
    by_path = {file.path: file for file in listing.files}
    kinds: dict[str, set[str | None]] = defaultdict(set)
    for file in listing.files:
        kinds[posixpath.dirname(file.path)].add(kind_by_name(file.base_name))
    found = {}
    for file in listing.files:
        folder = posixpath.dirname(file.path)
        is_tfds = "tfrecord" in kinds[folder] or posixpath.join(folder, "features.json") in by_path
        is_saved = posixpath.join(folder, _TFDS_INFO) in by_path
        if (file.base_name == _TFDS_INFO and is_tfds and format in (None, "tfds")) or (
            (file.base_name == _SAVED_SPLITS or (file.base_name == _SAVED_STATE and is_saved))
            and format in (None, "arrow")
        ):
            found[folder] = file
    outermost = [folder for folder in found if not any(_lies_in(folder, other) for other in found if other != folder)]
    if not outermost:
        return None
    others = [f for f in listing.files if not _lies_in(f.path, outermost[0]) and not _is_companion(f)]
    if others:
        what = "more than one dataset" if len(outermost) > 1 else f"a dataset, and other files such as {others[0].path}"
        listed = ", ".join(posixpath.dirname(found[folder].name) or folder for folder in outermost[:20])
        raise UnclearSourceError(f"{listing.name} holds {what}. Pass the folder of one dataset: {listed}")
    file = found[outermost[0]]
    if file.base_name == _TFDS_INFO:
        return Choice("tfds", [file])
    if file.base_name == _SAVED_SPLITS:
        name = _one_split(listing.name, _strings(file, "splits"), split)
        file, split = _listed(by_path, file, f"{name}/{_SAVED_STATE}"), None
    elif split is not None and split != file.json().get("_split"):
        raise UnclearSourceError(f"{listing.name} is a single dataset, with no split {split!r}. Leave the split out.")
    files = [_listed(by_path, file, name) for name in _strings(file, "_data_files", "filename")]
    if not files:
        raise UnclearSourceError(f"{file.name} lists no data files, so there is nothing to convert.")
    return Choice("arrow", files)


def _lies_in(path: str, folder: str) -> bool:
    return not folder or path.startswith(folder + "/")


def _strings(file: SourceFile, key: str, inner_key: str | None = None) -> list[str]:
    try:
        return [str(item if inner_key is None else item[inner_key]) for item in file.json()[key]]
    except (TypeError, LookupError):
        raise file.damaged("", f"it has no valid list {key!r}") from None


def _listed(by_path: dict[str, SourceFile], describing: SourceFile, name: str) -> SourceFile:
    if (file := by_path.get(posixpath.join(posixpath.dirname(describing.path), name))) is None:
        raise IncompleteSnapshotError(f"{describing.name} needs the file {name}, which is missing. Copy it again.")
    return file


def _one_split(name: str, splits: Collection[str], split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or next(iter(splits))
    what = f"{name} has the splits {', '.join(map(repr, splits))}{'' if split is None else f', and not {split!r}'}."
    raise UnclearSourceError(Problem(what, "Choose one with split=.", "Choose one with --split."))


def _in_split_folder(listing: Listing, split: str | None) -> list[SourceFile]:
    files = listing.files
    if split is not None:
        files = [file for file in files if file.path.startswith(split + "/")]
        for file in files:
            file.path = file.path.removeprefix(split + "/")
    if not files:
        raise UnclearSourceError(f"{listing.name} has no files{'' if split is None else f' in a folder {split!r}'}.")
    return files


def _of_split(listing: Listing, files: list[SourceFile], split: str | None) -> list[SourceFile]:
    """Those that are named for it, as train-00000.parquet, c4-train.0.json.gz and train/0.tar are."""
    if split is None:
        return files
    word = re.compile(rf"(^|[/.=-]){re.escape(split)}($|[/.-]|_?[0-9])")
    chosen = [file for file in files if word.search(file.path)]
    if files and not chosen:
        raise UnclearSourceError(
            f"{listing.name} has no split {split!r}: no file or folder there is named for it. "
            "Leave the split out, or pass the files by a pattern."
        )
    return chosen


def _of_one_kind(listing: Listing, files: list[SourceFile], format: str | None) -> Choice:
    by_kind: dict[str | None, list[SourceFile]] = defaultdict(list)
    for file in files:
        # A look at each remote file would cost a request, and at each image a seek.
        trusts_name = file.local_path is None or kind_by_name(file.base_name) == "media"
        kind = kind_of(file, trusts_name)
        if kind is not None or file.size:
            by_kind[kind or format].append(file)
    if format is not None and format in by_kind:
        if left_out := [file.path for kind, others in by_kind.items() if kind != format for file in others]:
            count, some = len(left_out), ", ".join(left_out[:3])
            warnings.warn(
                f"{listing.name}: left out what isn't {format}, such as {some} ({count:,} in all).", stacklevel=1
            )
        return Choice(format, by_kind[format])
    if not by_kind:
        raise UnclearSourceError(f"There is nothing to convert at {listing.name}: it has no data files.")
    if format is not None:
        return Choice(format, files)
    if "media" in by_kind and set(by_kind) <= {"media", "csv", "jsonl", None}:
        raise _not_imported(listing, by_kind["media"][0], "media")
    if not set(by_kind) & set(FILE_FORMATS):
        kind = next((kind for kind in by_kind if kind is not None), None)
        raise _not_imported(listing, by_kind[kind][0], kind)
    _refuse_mixture(f"The files of {listing.name} are", by_kind)
    return Choice(str(next(iter(by_kind))), next(iter(by_kind.values())))


def _refuse_mixture(subject: str, by_kind: "dict[str, list[SourceFile]] | dict[str | None, list[SourceFile]]") -> None:
    if len(by_kind) > 1:
        kinds = ", ".join(f"{kind or 'unknown'} ({files[0].path})" for kind, files in by_kind.items())
        advice = "Pass those of one kind, by a pattern such as 'data/*.parquet' or as a list."
        raise UnclearSourceError(Problem(f"{subject} of several kinds: {kinds}.", advice))


def _not_imported(listing: Listing, file: SourceFile, kind: str | None) -> UnclearSourceError:
    if kind == "csv":
        return UnclearSourceError(csv_problem(f"{file.name} is a CSV file, which isn't imported."))
    if kind == "media":
        return UnclearSourceError(media_problem(f"{file.name} is an image, a sound or a video.", listing.name))
    if kind == "zip":
        advice = f"Name what to read inside it, as in 'zip://*.jsonl::{file.name}', or unpack it."
        return UnclearSourceError(Problem(f"{file.name} is a zip archive.", advice))
    what = f"{file.name} is no snapshot, and doesn't look like any of {IMPORTED}."
    advice = 'If it is one of them, say which with {}. With "files", each file is stored as an element.'
    return UnclearSourceError(Problem(what, advice.format("source_format="), advice.format("--source-format")))


def _refuse_missing_shards(files: Sequence[SourceFile]) -> None:
    sets: dict[tuple[str, int, str], dict[int, SourceFile]] = defaultdict(dict)
    for file in files:
        if match := _SHARD_NUMBER.fullmatch(file.path):
            sets[match[1], int(match[3]), _HASH.sub("", match[4])][int(match[2])] = file
    for (_, total, _), shards in sets.items():
        if len(shards) < total:
            first = 1 if total in shards else 0
            number = next(number for number in range(first, first + total) if number not in shards)
            raise IncompleteSnapshotError(
                f"{next(iter(shards.values())).name} is one of {total} shards, of which {total - len(shards)} "
                f"can't be found, beginning with number {number:05d}. Fetch them, or to convert only those that "
                "are there, pass a pattern such as 'folder/*'."
            )
