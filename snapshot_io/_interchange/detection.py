"""Detection of which of a source's files hold the data, and in which format, from their content and their names."""

import json
import posixpath
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from snapshot_io._base.errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    Problem,
    SnapshotNotFoundError,
    refuse_lfs_pointer,
)
from snapshot_io._catalog.discovery import (
    BESIDE_MEDIA,
    IMPORTED,
    OPENED_BY_OTHERS,
    ending_of,
    kind_by_name,
    media_problem,
    opening_problem,
)
from snapshot_io._catalog.metadata import METADATA_NAME
from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._formats.tensorflow.records import mask
from snapshot_io._interchange.files_importer import files_of_sibling_splits, is_metadata
from snapshot_io._interchange.listing import Listing, table_with_history, without_snapshots
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._interchange.source_file import PipedFile, SourceFile, compression_of, from_common_folder
from snapshot_io._interchange.splits import ALL, SourceSplit, Splits, chosen_among

# What Spark, Hadoop, Hugging Face and people leave beside the data.
_COMPANION = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|.*_\$folder\$|dataset_infos?\.json|(MD5|SHA\d+)SUMS"
    r"|(README|LICEN[CS]E|NOTICE|CITATION|COPYING|CHANGELOG)(\.(txt|rst|cff|bib))?|.*\.(md|crc|md5|sha\d+|idx|index)",
    re.IGNORECASE,
)
_SHARD_NUMBER = re.compile(r"(.*?)([0-9]+)-of-([0-9]{1,9})(?![0-9])([^/]*)")
_HASH = re.compile(r"^-[0-9a-f]{16}(?=\.)")  # Hugging Face's hub puts one after the numbers.
_ZARR_FILE = re.compile(r"zarr\.json|[0-9.]+")
_TFDS_INFO, _SAVED_STATE, _SAVED_SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"


def kind_of(file: SourceFile, trusts_name: bool = False) -> str | None:
    """A `source_format`, "media", "zip" or one of OPENED_BY_OTHERS. A signature counts for more than the name."""
    named = kind_by_name(file.base_name)
    if named not in (None, "text") and trusts_name:
        return named
    start = file.start()
    refuse_lfs_pointer(file.name, start)
    kind = _kind_by_signature(start)
    if kind is None and (compression := compression_of(start)) is not None:
        try:
            start = file.start(compression)
        except CorruptSnapshotError:
            # Few bytes mark zlib, so that may be chance.
            if named is None and compression != "zlib":
                raise
        kind = _kind_by_signature(start)
        if kind in ("parquet", "arrow"):
            raise file.unsupported("", f"it is a {kind} file inside {compression}", "Decompress it first.")
    if (kind, named) in (("zip", "numpy"), ("zip", "spreadsheet"), ("hdf5", "netcdf")):
        return named
    if kind is None and named == "text" and _starts_with_json_value(start):
        return "jsonl"
    return kind or named or ("jsonl" if _starts_like_json(start) else None)


def _kind_by_signature(start: bytes) -> str | None:
    if len(start) >= 12 and struct.unpack_from("<I", start, 8)[0] == mask(checksum_of(start[:8])):
        return "tfrecord"
    if start[257:265] in (b"ustar\x0000", b"ustar  \0"):
        return "webdataset"
    if start.startswith((b"PAR1", b"PARE")):
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if start.startswith(b"\x93NUMPY"):
        return "numpy"
    if start[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if start.startswith(b"\x89HDF\r\n"):
        return "hdf5"
    return "zip" if start.startswith(b"PK\x03\x04") else None


def _starts_like_json(start: bytes) -> bool:
    return start.decode(json.detect_encoding(start), "replace").lstrip().startswith(("{", "["))


def _starts_with_json_value(start: bytes) -> bool:
    """A text may start with a bracket too, as in "[1] Smith" or "[Chorus]"."""
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    return bool(re.match(r'(\[\s*)*(\{\s*("[^"]*"\s*:|\})|\[\s*("[^"]*"|[-\d.]+)\s*(,|\]\s*(\n[\[{]|$)))', text))


class ChosenFiles(NamedTuple):
    """The files to import, and their format."""

    format: str
    files: list[SourceFile]
    others: Sequence[SourceFile] = ()  # For "files": those of the other splits, which have classes too.


def choose(listings: Sequence[Listing], format: str | None, split: str | None) -> ChosenFiles:
    if split is not None and len(listings) > 1 and all(listing.how == "file" for listing in listings):
        files = [listing.files[0] for listing in listings]
        for file, path in zip(files, from_common_folder(files), strict=True):
            file.path = path
        listings = [Listing("The list of files", "pattern", files)]
    choices = [_choose_in(listing, format, split) for listing in listings]
    _refuse_mixture("The sources are", {choice.format: choice.files for choice in choices})
    if choices[0].format == "tfds" and len(choices) > 1:
        raise ValueError("A TFDS dataset has to be the only source. Convert the others as appends to it.")
    files = [file for choice in choices for file in choice.files]
    if split is None and len(choices) > 1:
        # A shell or glob() makes a list of a pattern, so a list doesn't show that splits are joined on purpose.
        splits = Splits(from_common_folder(files), has_classes=format == "files")
        if splits.are_several and len({mention.role for mention in splits.mentions if mention}) > 1:
            raise splits.not_chosen("The list of sources")
    return ChosenFiles(choices[0].format, files, [file for choice in choices for file in choice.others])


def _choose_in(listing: Listing, format: str | None, split: str | None) -> ChosenFiles:
    if format == "files":
        return _choose_plain_files(listing, split)
    if listing.how == "file":
        return _choose_file(listing, format, split)
    for file in listing.files:
        _refuse_other_stores(listing, file)
    if listing.how == "folder" and _is_zarr(listing):
        raise ValueError(opening_problem(f"{listing.name} is zarr, which its own library opens.", listing.name, "zarr"))
    if listing.how == "folder" and (described := _described_dataset(listing, format, split)) is not None:
        return described
    if format == "tfds":
        raise ValueError(Problem(f"{listing.name} is no TFDS dataset: it has no {_TFDS_INFO} beside TFRecord files."))
    files = [file for file in listing.files if not _is_companion(file)]
    has_media = any(kind_by_name(file.base_name) == "media" for file in files)
    choice = _of_one_kind(listing, _of_split(listing, files, split, has_classes=has_media and not format), format)
    if listing.how == "folder":
        _refuse_missing_shards(choice.files)
    return choice


def _choose_plain_files(listing: Listing, split: str | None) -> ChosenFiles:
    files = sorted(without_snapshots(listing.files), key=lambda file: file.path)
    tables, files = [file for file in files if is_metadata(file)], [file for file in files if not is_metadata(file)]
    if not files:
        raise SnapshotNotFoundError(f"There is nothing to convert at {listing.name}: it has no data files.")
    chosen = _of_split(listing, files, split, has_classes=True)
    taken = set(chosen)
    others = [file for file in files if file not in taken and file.split is not None]
    folders = {posixpath.dirname(file.path) for file in chosen if tables}
    tables = [t for t in tables if any(_lies_in(f"{folder}/", posixpath.dirname(t.path)) for folder in folders)]
    if not any(file.split and file.split.folder for file in chosen):
        others += files_of_sibling_splits(listing)
    # Folders of code or labels may lie beside those of images.
    if others and 2 * sum(_sort_of(file) == "media" for file in chosen) >= len(chosen):
        others = [file for file in others if _sort_of(file) == "media"]
    return ChosenFiles("files", chosen + tables, others)


def _choose_file(listing: Listing, format: str | None, split: str | None) -> ChosenFiles:
    (file,) = listing.files
    if format == "tfds" or (format is None and file.base_name == _TFDS_INFO and file.beside("features.json")):
        if (info := file.beside(_TFDS_INFO)) is None:
            raise ValueError(Problem(f"{file.name} is no part of a TFDS dataset: it has no {_TFDS_INFO} beside it."))
        return ChosenFiles("tfds", [info])
    _of_split(listing, [file], split)
    kind = format or kind_of(file) or ("jsonl" if isinstance(file, PipedFile) else None)
    if kind not in FILE_FORMATS:
        raise _not_imported(listing, file, kind)
    return ChosenFiles(kind, [file])


def _is_companion(file: SourceFile) -> bool:
    return bool(_COMPANION.fullmatch(file.base_name)) or "_temporary" in file.path.split("/")[:-1]


def _refuse_other_stores(listing: Listing, file: SourceFile) -> None:
    if file.base_name == METADATA_NAME:
        what = f"{listing.name} is not a snapshot, but it holds one: {file.name[: -len(METADATA_NAME) - 1]}."
        raise SnapshotNotFoundError(Problem(what, "Pass that path, or a pattern for the other files."))
    if file.base_name.endswith(".metadata.json"):
        raise table_with_history(listing.name, "Iceberg")


def _is_zarr(listing: Listing) -> bool:
    """In zarr's second version the files that mark it are hidden, and only chunks such as 0.1 are listed."""
    first = next((file for file in listing.files if _ZARR_FILE.fullmatch(file.base_name)), None)
    return first is not None and any(map(first.storage.is_file, ("zarr.json", ".zgroup", ".zarray")))


def _described_dataset(listing: Listing, format: str | None, split: str | None) -> ChosenFiles | None:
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
        raise ValueError(Problem(f"{listing.name} holds {what}.", f"Pass the folder of one dataset: {listed}"))
    file = found[outermost[0]]
    if file.base_name == _TFDS_INFO:
        return ChosenFiles("tfds", [file])
    if file.base_name == _SAVED_SPLITS:
        names = chosen_among(listing.name, _strings(file, "splits"), split)
        states = {name: _listed(by_path, file, f"{name}/{_SAVED_STATE}") for name in names}
    else:
        states = {_split_of_saved(listing, file, split): file}
    files = []
    for name, state in states.items():
        for data_name in _strings(state, "_data_files", "filename"):
            files.append(_listed(by_path, state, data_name))
            files[-1].split = SourceSplit(name)
    if not files:
        raise SnapshotNotFoundError(f"{file.name} lists no data files, so there is nothing to convert.")
    return ChosenFiles("arrow", files)


def _split_of_saved(listing: Listing, state: SourceFile, split: str | None) -> str:
    """Its folder's name wins, since both parts of a `train_test_split` say that they are "train"."""
    if split is None:
        return ""
    (named,) = Splits([state.path], split, inside=_folder_name(listing)).of_each()
    name = state.json().get("_split") if named is None else named.name
    if not isinstance(name, str) or split not in (name, ALL):
        raise ValueError(
            Problem(f"{listing.name} is a single dataset, with no split {split!r}.", "Leave the split out.")
        )
    return name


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


def _of_split(
    listing: Listing, files: list[SourceFile], split: str | None, has_classes: bool = False
) -> list[SourceFile]:
    """Those that belong to it. Each of the files learns its own split."""
    if not files or (split is None and len(files) == 1):
        return files
    splits = Splits([file.path for file in files], split, has_classes, _folder_name(listing))
    chosen = list(compress(files, splits.chosen(listing.name)))
    if split is not None or splits.of_source is not None:
        for file, own in zip(files, splits.of_each(), strict=True):
            file.split = own
    if split == ALL:
        sorts = {_sort_of(file) for file in chosen}
        for file in files:
            if file.split is None and _sort_of(file) in sorts and not _is_companion(file):
                what = f"In {listing.name}, {file.path} looks like data, but is named for no split."
                raise ValueError(Problem(what, "Rename it, or pass the other files by a pattern or as a list."))
    return chosen


def _folder_name(listing: Listing) -> str:
    """Of the folder where the paths start."""
    if listing.above:
        return listing.above[0][1]
    return listing.files[0].plain_name.removesuffix(listing.files[0].path).rstrip("/").rpartition("/")[2]


def _sort_of(file: SourceFile) -> str:
    return kind_by_name(file.base_name) or ending_of(file.base_name)


def _of_one_kind(listing: Listing, files: list[SourceFile], format: str | None) -> ChosenFiles:
    by_kind: dict[str | None, list[SourceFile]] = defaultdict(list)
    for file in files:
        # A look at each file may cost a round trip, and at each image a seek.
        trusts_name = file.storage.parallel_reads > 1 or kind_by_name(file.base_name) == "media"
        kind = kind_of(file, trusts_name)
        if format == "text" and kind_by_name(file.base_name) == format:
            kind = format
        if kind is not None or file.size:
            by_kind[kind or format].append(file)
    if format is not None and format in by_kind:
        if left_out := [file for kind, others in by_kind.items() if kind != format for file in others]:
            _leave_out(listing, left_out, by_kind[format], format)
        return ChosenFiles(format, by_kind[format])
    if not by_kind:
        raise SnapshotNotFoundError(f"There is nothing to convert at {listing.name}: it has no data files.")
    if format is not None:
        return ChosenFiles(format, files)
    if "media" in by_kind and set(by_kind) <= {*BESIDE_MEDIA, None}:
        raise _not_imported(listing, by_kind["media"][0], "media")
    if not set(by_kind) & set(FILE_FORMATS):
        kind = next((kind for kind in by_kind if kind is not None), None)
        raise _not_imported(listing, by_kind[kind][0], kind)
    _refuse_mixture(f"The files of {listing.name} are", by_kind)
    return ChosenFiles(str(next(iter(by_kind))), next(iter(by_kind.values())))


def _leave_out(listing: Listing, left_out: Sequence[SourceFile], kept: Sequence[SourceFile], format: str) -> None:
    """The user has chosen the format. But part-2.jsonl beside part-1.parquet holds rows that no kept file has."""
    stems = {_stem_of(file) for file in kept}
    series = {re.sub("[0-9]+", "0", stem) for stem in stems}
    for file in left_out:
        if (stem := _stem_of(file)) not in stems and re.sub("[0-9]+", "0", stem) in series:
            what = f"In {listing.name}, {file.path} is named like a part of the data, but it isn't {format}."
            raise ValueError(Problem(what, "Pass the files of one kind by a pattern, and append the others."))
    some = ", ".join(file.path for file in left_out[:3])
    message = Problem(f"{listing.name}: left out what isn't {format}, such as {some} ({len(left_out):,} in all).")
    warnings.warn(message, stacklevel=1)


def _stem_of(file: SourceFile) -> str:
    return file.base_name.partition(".")[0]


def _refuse_mixture(subject: str, by_kind: "dict[str, list[SourceFile]] | dict[str | None, list[SourceFile]]") -> None:
    if len(by_kind) > 1:
        kinds = ", ".join(f"{kind or 'unknown'} ({files[0].path})" for kind, files in by_kind.items())
        advice = "Pass those of one kind, by a pattern such as 'data/*.parquet' or as a list."
        raise ValueError(Problem(f"{subject} of several kinds: {kinds}.", advice))


def _not_imported(listing: Listing, file: SourceFile, kind: str | None) -> ValueError:
    if kind in OPENED_BY_OTHERS:
        what = f"{file.name} is {OPENED_BY_OTHERS[kind][0]}, which another library opens."
        return ValueError(opening_problem(what, file.name, kind))
    if kind == "media":
        return ValueError(media_problem(f"{file.name} is an image, a sound or a video.", listing.name))
    if kind == "zip":
        advice = f"Name what to read inside it, as in 'zip://*.jsonl::{file.name}', or unpack it."
        return ValueError(Problem(f"{file.name} is a zip archive.", advice))
    what = f"{file.name} is no snapshot, and doesn't look like any of {IMPORTED}."
    advice = 'If it is one of them, say which with {}. With "files", each file is stored as an element.'
    return ValueError(Problem(what, advice.format("source_format="), advice.format("--source-format")))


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
