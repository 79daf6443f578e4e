"""What the names of other formats' files say about them, and what to do with such files in place of opening them."""

import re
import shlex
from collections.abc import Iterable

from snapshot_io._errors import Problem

COMPRESSION_ENDINGS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".zlib": "zlib", ".zz": "zlib"}
_ENDINGS = {
    "tfrecord": "tfrecord tfrecords tfrec tfr",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "jsonl": "jsonl ndjson jsonlines json",
    "webdataset": "tar tgz tbz2 txz",
    "csv": "csv tsv",
    "media": "jpg jpeg jfif jp2 jxl png gif bmp webp avif heic heif tif tiff ppm pgm svg dcm "
    "wav flac mp3 ogg opus m4a aac aif aiff au wma mp4 m4v mpg mpeg avi mov mkv webm wmv flv",
}
_KIND_BY_ENDING = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_AFTER_THE_ENDING = re.compile(r"(-\d+-of-\d+|\.(gz|gzip|zst|zstd|zlib|zz|bz2|xz))+$")
IMPORTED = "TFRecord, TFDS, Parquet, Arrow, JSON Lines and webdataset tars"


def ending_of(name: str) -> str:
    """In lower case, with no dot, and apart from those of a compression and a shard's number."""
    stem = _AFTER_THE_ENDING.sub("", name.lower())
    return stem.rpartition(".")[2] if "." in stem else ""


def kind_by_name(name: str) -> str | None:
    """A `source_format`, or "csv" or "media"."""
    return _KIND_BY_ENDING.get(ending_of(name)) or ("tfrecord" if "tfrecord" in name.lower() else None)


def csv_problem(what: str) -> Problem:
    return Problem(
        what,
        "CSV stores no types, so read it with pandas, polars or DuckDB and pass the table to `write`, "
        'as in sio.write("data.snap", pd.read_csv("data.csv")).',
    )


def media_problem(what: str, path: str) -> Problem:
    command = f"`snapshot-io convert {shlex.quote(path)} data.snap --source-format files`"
    call = f'sio.convert({path!r}, "data.snap", source_format="files")'
    advice = "To store each file as an element, run"
    return Problem(what, f"{advice} {command}, or call {call}.", f"{advice} {command}.")


def import_problem(what: str, path: str) -> Problem:
    command = f"Import it with `snapshot-io convert {shlex.quote(path)} data.snap`"
    return Problem(what, f'{command} or sio.convert({path!r}, "data.snap"), and open the result.', f"{command}.")


def foreign_problem(path: str, names: Iterable[str], is_file: bool) -> Problem | None:
    """For a file, or a folder with files of these names, if they are of a kind that is known."""
    kinds = set(map(kind_by_name, names)) - {None}
    what = f"There is no snapshot at {path}: it {'is a file' if is_file else 'holds files'} of another format."
    # Media often come with a table of their labels.
    if "media" in kinds and kinds <= {"media", "csv", "jsonl"}:
        return media_problem(what, path)
    if kinds == {"csv"}:
        return csv_problem(what)
    return import_problem(what, path) if kinds else None
