"""The importer of a TFDS dataset: the splits that dataset_info.json lists, each with its shards one after another."""

import hashlib
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_METADATA_BYTES, MIB
from snapshot_io._interchange.importer import Elements, Importer, ImportRequest, Pieces, SourceBatch
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import SourceSplit, chosen_among
from snapshot_io._interchange.tfds.decoding import FeatureDecoder, FeatureMismatch
from snapshot_io._interchange.tfds.features import AS_TFRECORDS, Node, features_in, hints_of, spec_of, tensors_in
from snapshot_io._interchange.tfrecord.examples import NotAnExample, parse_examples
from snapshot_io._interchange.tfrecord.records import Records, records_in

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD_DIGITS = 5
_ABOUT = {"name": "name", "configName": "config", "version": "version", "citation": "citation"}
_INFLATED_BYTES = 8 * MIB


class _DataFiles(NamedTuple):
    """The data files of the chosen splits, and the dataset's description for the metadata."""

    files: list[SourceFile]
    lengths: list[int | None]  # Of the files, in records. The oldest datasets don't say.
    about: dict[str, Any]


def _shards_of(info_file: SourceFile, split: str | None) -> _DataFiles:
    info = info_file.json()
    with _reporting_damage(info_file):
        file_format = info.get("fileFormat") or "tfrecord"
        splits = {str(each["name"]): each for each in info.get("splits", [])}
        if "tfrecord" not in [file_format, *info.get("alternativeFileFormats", [])]:
            reason = f"the dataset is stored in {file_format} files, and only TFRecord files can be read"
            advice = 'Prepare it with file_format="tfrecord", or pass what tfds.data_source gives to write().'
            raise info_file.unsupported("", reason, advice)
    if not splits:
        raise IncompleteSnapshotError(f"{info_file.name} lists no splits. Prepare the dataset with TFDS first.")
    names = chosen_among(info_file.name, splits, split)
    with _reporting_damage(info_file):
        shards = [shard for name in names for shard in _shards(info_file, info, splits[name])]
    about = {key: info[stored] for stored, key in _ABOUT.items() if stored in info} | {"split": split or names[0]}
    return _DataFiles([file for file, _ in shards], [length for _, length in shards], about)


@contextmanager
def _reporting_damage(info_file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise info_file.damaged("", f"it doesn't describe a dataset as TFDS does ({error!r})") from None


def _shards(info_file: SourceFile, info: Any, split: Any) -> Iterator[tuple[SourceFile, int | None]]:
    lengths = [int(length) for length in split["shardLengths"]] if "shardLengths" in split else None
    count = int(split.get("numShards", 0)) if lengths is None else len(lengths)
    listed = info_file.neighbours()
    for index in range(count):
        name = _file_name(split.get("filepathTemplate") or _DEFAULT_TEMPLATE, info["name"], split["name"], index, count)
        if (file := listed.get(name) or info_file.beside(name)) is None:
            what = f"{info_file.name} lists the shard {name!r}, which is not beside it."
            raise IncompleteSnapshotError(Problem(what, "Copy or prepare the dataset again."))
        file.split = SourceSplit(split["name"])
        yield file, None if lengths is None else lengths[index]


def _file_name(template: str, dataset: str, split: str, index: int, count: int) -> str:
    digits = max(len(str(count)), _SHARD_DIGITS)
    parts = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{count:0{digits}}",
    }
    return re.sub(r"\{(\w+)\}", lambda match: parts[match[1]], template)


class TfdsImporter(Importer):
    """The importer of a prepared TFDS dataset. The one file that it is given is dataset_info.json."""

    def __init__(self, files: Sequence[SourceFile], request: ImportRequest) -> None:
        (self._info_file,) = files
        self._shards = _shards_of(self._info_file, request.split)
        super().__init__(self._shards.files, request)

    def prepare(self) -> None:
        features_file = self._info_file.beside("features.json")
        if features_file is None:
            raise IncompleteSnapshotError(
                Problem(f"{self._info_file.name} has no features.json beside it.", AS_TFRECORDS)
            )
        self._root = features_in(features_file)
        self.form = hashlib.sha256(ascii(self._root).encode()).hexdigest()
        self._inflates = any(tensor.encoding == "zlib" for _, tensor, _ in tensors_in(self._root))
        self.count = None if None in self._shards.lengths else sum(filter(None, self._shards.lengths))
        if isinstance(self._root, dict) and self.files and self.count != 0:
            self.hints = hints_of(self._root)
        else:
            self.spec = spec_of(self._root)
        self.metadata = {"tfds": self._shards.about}
        if label_names := _label_names(self._root, features_file):
            self.metadata["label_names"] = label_names

    def pieces(self, skip: int) -> Pieces:
        with closing(self._records(skip)) as pieces:
            for records in pieces:
                yield from self._decoded(records)

    def _records(self, skip: int) -> Generator[Records, None, None]:
        for file, listed in zip(self.files, self._shards.lengths, strict=True):
            # The file that a resume stopped at the end of is read again, since its length may not have been checked.
            if listed is not None and skip > listed:
                skip -= listed
                continue
            count = yield from records_in(file, skip)
            if listed is not None and count != listed:
                reason = f"it ends after {count:,} records, but dataset_info.json lists {listed:,}"
                raise file.damaged(f"offset {file.size}", reason)
            skip = max(skip - count, 0)

    def _decoded(self, records: Records) -> Iterator[SourceBatch | Elements]:
        """Tensors can inflate a thousandfold, so the records before tell how many to decode at once."""
        start, step = 0, 1 if self._inflates else records.size
        while start < records.size:
            some = records.cut(start, start + step)
            try:
                decoder = FeatureDecoder(parse_examples(some).context, some.size)
                batch = decoder.batch(self._root)
            except NotAnExample as error:
                raise some.file.damaged(some.place(error.row), "the record is not an Example", AS_TFRECORDS) from None
            except FeatureMismatch as error:
                raise some.file.damaged(some.place(error.row), error, AS_TFRECORDS) from None
            yield some.as_piece(batch)
            start += step
            step = max(1, min(4 * step, step * _INFLATED_BYTES // (decoder.inflated_bytes + 1)))


def _label_names(root: Node, features_file: SourceFile) -> dict[str, list[str]]:
    found = {}
    for keys, tensor, _ in tensors_in(root):
        stem = "-".join(key.replace("/", ".") for key in keys)
        if tensor.has_labels and (file := features_file.beside(f"{stem}.labels.txt")) is not None:
            data = file.read(0, min(file.size, MAX_METADATA_BYTES))
            refuse_lfs_pointer(file.name, data)
            lines = data.decode("utf-8", "surrogateescape").split("\n")
            found["/".join(keys)] = [line.strip() for line in lines if line.strip()]
    return found
