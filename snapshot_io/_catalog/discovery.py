"""Discovery of what is at a path, and the advice to give when that is no snapshot."""

import contextlib
import re
import shlex
from collections.abc import Iterable
from typing import NoReturn

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, SnapshotError, SnapshotNotFoundError
from snapshot_io._catalog.metadata import (
    METADATA_NAME,
    OUR_RUN,
    created_at,
    decode_metadata,
    is_distributed,
    read_metadata,
)
from snapshot_io._catalog.runs import RunListing, is_litter
from snapshot_io._storage.base import Entry, Storage

COMPRESSION_ENDINGS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".zlib": "zlib", ".zz": "zlib"}
_ENDINGS = {
    "tfrecord": "tfrecord tfrecords tfrec tfr",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "jsonl": "jsonl ndjson jsonlines json",
    "webdataset": "tar tgz tbz2 txz",
    "csv": "csv tsv",
    "text": "txt",
    "numpy": "npy npz",
    "safetensors": "safetensors",
    "hdf5": "h5 hdf5 he5",
    "netcdf": "nc nc4",
    "zarr": "zarr",
    "spreadsheet": "xlsx xls ods",
    "media": "jpg jpeg jfif jp2 jxl png gif bmp webp avif heic heif tif tiff ppm pgm svg dcm "
    "wav flac mp3 ogg opus m4a aac aif aiff au wma mp4 m4v mpg mpeg avi mov mkv webm wmv flv",
}
_KIND_BY_ENDING = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_AFTER_THE_ENDING = re.compile(r"(-\d+-of-\d+|\.(gz|gzip|zst|zstd|zlib|zz|bz2|xz))+$")
IMPORTED = "CSV, text, JSON Lines, Parquet, Arrow, numpy, safetensors, TFRecord, TFDS and webdataset tars"
# What another library opens, in a form that `write` takes: its name, and the call.
OPENED_BY_OTHERS = {
    "hdf5": ("HDF5", "h5py.File"),
    "netcdf": ("NetCDF", "xarray.open_dataset"),
    "zarr": ("zarr", "zarr.open"),
    "spreadsheet": ("a spreadsheet", "pandas.read_excel"),
}
BESIDE_MEDIA = {"media", "csv", "jsonl", "text", "numpy"}  # Media often come with their labels.
# TensorFlow names its runs and its pipelines by 64-bit numbers, in decimal or in hex.
_TENSORFLOW_RUN = re.compile(r"[0-9a-f]{12,20}|custom")
_PIPELINE_FOLDER = re.compile(r"[0-9a-f]{12,20}|custom-.+")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".7z")
_MAX_FOLDERS_SEARCHED = 200
_MAX_DEPTH_SEARCHED = 4


def ending_of(name: str) -> str:
    """In lower case, with no dot, and apart from those of a compression and a shard's number."""
    stem = _AFTER_THE_ENDING.sub("", name.lower())
    return stem.rpartition(".")[2] if "." in stem else ""


def kind_by_name(name: str) -> str | None:
    """A `source_format`, or "media", or one of OPENED_BY_OTHERS."""
    return _KIND_BY_ENDING.get(ending_of(name)) or ("tfrecord" if "tfrecord" in name.lower() else None)


def opening_problem(what: str, path: str, kind: str) -> Problem:
    call = f"{OPENED_BY_OTHERS[kind][1]}({path!r}{', mode=' + repr('r') if kind == 'zarr' else ''})"
    return Problem(what, f'In Python, run `data = {call}` and then `sio.write("data.snap", data)`.')


def media_problem(what: str, path: str) -> Problem:
    command = f"`snapshot-io convert {shlex.quote(path)} data.snap --source-format files`"
    call = f'sio.convert({path!r}, "data.snap", source_format="files")'
    advice = "To store each file as an element, run"
    return Problem(what, f"{advice} {command}, or call {call}.", f"{advice} {command}.")


def _import_problem(what: str, path: str) -> Problem:
    command = f"Import it with `snapshot-io convert {shlex.quote(path)} data.snap`"
    return Problem(what, f'{command} or sio.convert({path!r}, "data.snap"), and open the result.', f"{command}.")


def _foreign_problem(path: str, names: Iterable[str], is_file: bool) -> Problem | None:
    """For a file, or a folder with files of these names, if they are of a kind that is known."""
    kinds = set(map(kind_by_name, names)) - {None}
    what = f"There is no snapshot at {path}: it {'is a file' if is_file else 'holds files'} of another format."
    if "media" in kinds and kinds <= BESIDE_MEDIA:
        return media_problem(what, path)
    if (own := kind_by_name(path)) in OPENED_BY_OTHERS:
        return opening_problem(what, path, own)
    return _import_problem(what, path) if kinds else None


class WrongLevelError(SnapshotNotFoundError):
    """The error for a path that is inside a snapshot, or is the root of several of TensorFlow's."""


def find_metadata(storage: Storage) -> tuple[Storage, bytes]:
    """The folder that holds the snapshot meant by a path, and its metadata."""
    if (metadata := read_metadata(storage)) is not None:
        return storage, metadata
    pipelines = pipeline_folders(storage)
    if len(pipelines) == 1:
        return pipelines[0]
    if pipelines:
        listed = "; ".join(_summary(*pipeline) for pipeline in pipelines)
        raise WrongLevelError(f"{storage.root} holds {len(pipelines)} snapshots. Pass the path of one: {listed}")
    _explain_absence(storage)


def pipeline_folders(storage: Storage) -> list[tuple[Storage, bytes]]:
    """The snapshots that Dataset.snapshot has made under a root, one for each pipeline."""
    found = []
    for name, entry in sorted(storage.list().items()):
        if entry.is_folder and _PIPELINE_FOLDER.fullmatch(name):
            folder = storage.child(name)
            metadata = read_metadata(folder)
            if metadata is not None and _is_of_a_pipeline(metadata):
                found.append((folder, metadata))
    return found


def _is_of_a_pipeline(metadata: bytes) -> bool:
    """A user's own folder can have such a name too, say a date, and what is saved there has no graph hash."""
    try:
        record = decode_metadata(metadata, METADATA_NAME)
    except SnapshotError:
        return not is_distributed(metadata)
    return bool(record.graph_hash) and not record.HasField("manifest")


def runs_with_shards(storage: Storage) -> dict[str, RunListing]:
    """The run folders, ours and TensorFlow's, that hold something a writer has put there."""
    names = [name for name, entry in sorted(storage.list().items()) if entry.is_folder]
    runs = {n: RunListing(storage, n) for n in names if OUR_RUN.fullmatch(n) or _TENSORFLOW_RUN.fullmatch(n)}
    return {name: run for name, run in runs.items() if run.folders or OUR_RUN.fullmatch(name)}


def _summary(storage: Storage, metadata: bytes) -> str:
    try:
        record = decode_metadata(metadata, storage.describe(METADATA_NAME))
    except SnapshotError:
        return f"{storage.root}  (damaged)"
    created, size = created_at(record), sum(RunListing(storage, record.run_id).sizes.values())
    date = f"{created:%Y-%m-%d %H:%M:%S} UTC" if created else "no date"
    return f"{storage.root}  {date}  {size:,} bytes{'' if record.finalized else '  (not finalized)'}"


def never_finalized(storage: Storage) -> IncompleteSnapshotError:
    return IncompleteSnapshotError(
        f"{storage.root} was never finalized, or has lost its {METADATA_NAME}. If its writer is still at work, wait. "
        'Otherwise carry on with mode="resume", write it again, or save what is there with `snapshot-io recover`.'
    )


def _explain_absence(storage: Storage) -> NoReturn:
    path, entries = storage.root, storage.list()
    if runs_with_shards(storage):
        raise never_finalized(storage)
    is_file = storage.is_file()
    if is_file and path.lower().endswith(_ARCHIVES):
        what = f"{path} is an archive. Unpack it, and pass the folder that holds {METADATA_NAME}."
        is_tar = kind_by_name(path) == "webdataset"
        raise SnapshotNotFoundError(_import_problem(f"{what} Or is it a webdataset?", path) if is_tar else what)
    above = storage
    with contextlib.suppress(PermissionError):
        for _ in range(3 if is_file or entries else 0):
            if (step := above.parent()) is None:
                break
            above = step[0]
            if above.is_file(METADATA_NAME):
                raise WrongLevelError(f"{path} is inside a snapshot. Pass the snapshot's folder: {above.root}")
    inside = []
    folders = sorted(name for name, entry in entries.items() if entry.is_folder and not is_litter(name))
    for name in folders[:_MAX_FOLDERS_SEARCHED]:
        with contextlib.suppress(PermissionError):
            if storage.is_file(f"{name}/{METADATA_NAME}") or pipeline_folders(storage.child(name)):
                inside.append(storage.describe(name))
    if inside:
        listed = ", ".join(inside[:20])
        raise SnapshotNotFoundError(f"{path} is not a snapshot, but it holds some. Pass one of these paths: {listed}")
    names = (
        [path.partition("::")[0].replace("\\", "/").rpartition("/")[2]] if is_file else _some_names(storage, entries)
    )
    if (problem := _foreign_problem(path, names, is_file)) is not None:
        raise SnapshotNotFoundError(problem)
    if is_file:
        what = "it is a file"
    else:
        what = f"it has no {METADATA_NAME}" if entries else "it is empty or doesn't exist"
    what = f"There is no snapshot at {path}: {what}. Pass the folder that holds {METADATA_NAME}."
    if is_file or entries or "*" in path:
        what += f" For {IMPORTED}, run `snapshot-io convert {shlex.quote(path)} data.snap` first."
    raise SnapshotNotFoundError(what)


def _some_names(storage: Storage, entries: dict[str, Entry]) -> list[str]:
    """Of a folder's files, and of those on one way down from it."""
    names: list[str] = []
    for _ in range(_MAX_DEPTH_SEARCHED):
        visible = sorted(name for name in entries if not is_litter(name))
        names += [name for name in visible if not entries[name].is_folder]
        if (folder := next((name for name in visible if entries[name].is_folder), None)) is None:
            break
        storage = storage.child(folder)
        try:
            entries = storage.list()
        except PermissionError:
            break
    return names
