"""The importer of a dataset that TensorFlow Datasets has prepared, which doesn't need that library.

dataset_info.json lists the splits and their shards, and features.json describes an element as a tree of dicts,
sequences and tensors. In its new form a feature is `{"pythonClassName": ..., kind: content}`, which is protobuf's JSON.
In the old form it is `{"type": class name, "content": ...}`, with the new form's content only if it has a `proto_cls`.

In an Example, a tensor's feature is named by the keys that lead to it. It has the values of all the items of the
sequences around it, end to end. Inside two or more sequences that feature is `ragged_flat_values`, beside
`ragged_row_lengths_0` and so on.
"""

import hashlib
import json
import math
import re
import zlib
from collections import abc
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, UnsupportedError, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_DEPTH, MAX_METADATA_BYTES, MAX_PROTOBUF_BYTES, MIB
from snapshot_io._columns import dtypes
from snapshot_io._columns.batches import ListBatch
from snapshot_io._columns.columns import TensorSpec, densified, object_array
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import BYTES, INT64, STR, Array, DType
from snapshot_io._interchange.importer import Elements, Importer, ImportRequest, Pieces, Section, SourceBatch
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import SourceSplit, chosen_among
from snapshot_io._interchange.tfrecord_parsing import (
    KIND_NAMES,
    NO_FEATURE,
    NO_KIND,
    FeatureColumn,
    NotAnExample,
    Records,
    in_rows,
    kind_of,
    parse_examples,
    records_in,
    values_of,
)
from snapshot_io._schema.kinds.list import ListSpec
from snapshot_io._schema.kinds.nullable import NullableSpec

AS_TFRECORDS = 'To read the records as they are stored, convert the data files with the source format "tfrecord".'

Keys: TypeAlias = tuple[str, ...]

_Fixed = tuple[int | None, ...]  # For each sequence around a feature, its length if that is fixed.

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD_DIGITS = 5
_ABOUT = {"name": "name", "configName": "config", "version": "version", "citation": "citation"}
_INFLATED_BYTES = 8 * MIB


class Tensor(NamedTuple):
    """A leaf of the tree. Its repr is hashed into a run's marker, so its name and its fields' names must stay."""

    shape: tuple[int | None, ...]
    dtype: DType
    encoding: str = "none"
    is_optional: bool = False
    has_labels: bool = False

    @property
    def stores_shape(self) -> bool:
        return self.shape.count(None) > 1


class Sequence(NamedTuple):
    """A list of one kind of feature, of a fixed `length` or of any. Its repr is hashed as a Tensor's is."""

    item: "Node"
    length: int | None = None


Node: TypeAlias = "Tensor | Sequence | dict[str, Node]"

_TEXT, _ENCODED = Tensor((), STR), Tensor((), BYTES)

# By the name of a class or of a message, the key that its content has in the new form.
_KINDS = {
    name: kind
    for kind, names in {
        "featuresDict": ["FeaturesDict"],
        "sequence": ["Sequence", "Dataset"],
        "tensor": ["Tensor", "Scalar", "TensorFeature"],
        "classLabel": ["ClassLabel"],
        "image": ["Image", "LabeledImage", "ImageFeature"],
        "video": ["Video", "VideoFeature"],
        "audio": ["Audio", "AudioFeature"],
        "boundingBox": ["BBoxFeature", "BoundingBoxFeature"],
        "text": ["Text", "TextFeature"],
        "translation": ["Translation", "TranslationVariableLanguages", "TranslationFeature"],
    }.items()
    for name in names
}


class _Unreadable(Exception):
    """The error for a feature that can't be read without TFDS."""

    def __init__(self, keys: Keys, reason: str) -> None:
        super().__init__(f"the feature {'/'.join(keys)!r} {reason}")


def features_in(file: SourceFile) -> Node:
    try:
        root = _node(file.json(), (), 0)
        for keys, tensor, lengths in tensors_in(root):
            _check_divisible(keys, tensor, lengths)
    except (_Unreadable, UnsupportedError) as error:
        raise file.unsupported("", error, AS_TFRECORDS) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise file.damaged("", f"it doesn't describe features as TFDS does ({error!r})", AS_TFRECORDS) from None
    return root


def _node(stored: Any, keys: Keys, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise _Unreadable(keys, f"is nested over {MAX_DEPTH} deep")
    class_name = stored["type"] if "type" in stored else stored["pythonClassName"]
    short_name = class_name.rpartition(".")[2]
    if "type" in stored:
        content, message = stored["content"], stored.get("proto_cls")
        content = json.loads(content) if isinstance(content, str) else content
        kind, is_old = _KINDS.get((message or short_name).rpartition(".")[2]), not message
    elif "jsonFeature" in stored:
        kind, content, is_old = _KINDS.get(short_name), json.loads(stored["jsonFeature"]["json"]), True
    else:
        kind = next((kind for kind in _KINDS.values() if kind in stored), None)
        content, is_old = stored.get(kind), False

    if kind == "featuresDict":
        members = content if is_old else content.get("features", {})
        return {key: _node(members[key], (*keys, key), depth + 1) for key in sorted(members)}
    if kind == "sequence":
        length = _size(content.get("length", None if is_old else 0))
        return Sequence(_node(content["feature"], keys, depth + 1), length)
    if kind == "translation":
        if short_name == "TranslationVariableLanguages" or content.get("variableLanguagesPerExample"):
            return Sequence({"language": _TEXT, "translation": _TEXT})
        return dict.fromkeys(sorted(content["languages"]), _TEXT)
    if kind is None:
        raise _Unreadable(keys, f"is a {class_name}, which only its own code can read")
    return _leaf(kind, content, has_labels=kind == "classLabel" or short_name == "LabeledImage")


def _leaf(kind: str, content: Any, has_labels: bool) -> Node:
    if kind == "classLabel":
        return Tensor((), INT64, has_labels=True)
    if kind == "image" or content.get("lazyDecode") or content.get("lazy_decode"):
        return _ENCODED._replace(has_labels=has_labels)
    if kind == "video":
        return Sequence(_ENCODED, (_shape(content) or (None,))[0])
    if kind == "boundingBox":
        return Tensor((4,), np.dtype(np.float32))
    if kind == "text":
        return Tensor((None,), INT64) if content.get("use_encoder") else _TEXT
    name = content["dtype"]
    dtype = BYTES if name in ("string", "object", "str", "bytes") else dtypes.normalize(name)
    encoding = (content.get("encoding") or "none").lower()
    if encoding not in (("none",) if dtype == BYTES else ("none", "bytes", "zlib")):
        raise ValueError(f"{name} can't have the encoding {encoding!r}")
    return Tensor(TensorSpec(_shape(content), dtype).shape or (), dtype, encoding, bool(content.get("optional")))


def _size(stored: Any) -> int | None:
    return None if stored is None or int(stored) < 0 else int(stored)


def _shape(content: Any) -> tuple[int | None, ...]:
    shape = content.get("shape") or ()
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _check_divisible(keys: Keys, tensor: Tensor, lengths: tuple[int | None, ...]) -> None:
    """Numbers that are stored end to end have to tell all the sizes that vary."""
    if tensor.encoding != "none":
        return
    unknown = tensor.shape.count(None) + (lengths == (None,))
    is_hollow = 0 in tensor.shape and (unknown or lengths)
    if unknown > 1 or is_hollow or (len(lengths) > 1 and None in tensor.shape):
        raise _Unreadable(keys, "has sizes that vary and are not stored")


def tensors_in(
    node: Node, keys: Keys = (), lengths: tuple[int | None, ...] = ()
) -> Iterator[tuple[Keys, Tensor, tuple[int | None, ...]]]:
    """Each tensor, with the keys that lead to it and the lengths of the sequences around it."""
    if isinstance(node, Tensor):
        yield keys, node, lengths
    elif isinstance(node, Sequence):
        if not any(tensors_in(node.item)):
            raise _Unreadable(keys, "is a sequence of nothing, whose length is not stored")
        yield from tensors_in(node.item, keys, (*lengths, node.length))
    else:
        for key, member in node.items():
            yield from tensors_in(member, (*keys, key), lengths)


def spec_of(node: Node, in_sequence: bool = False) -> Any:
    if isinstance(node, Tensor):
        spec = TensorSpec(node.shape, node.dtype)
        return NullableSpec(spec) if node.is_optional and not in_sequence else spec
    if isinstance(node, Sequence):
        return ListSpec(spec_of(node.item, in_sequence=True))
    return {key: spec_of(member, in_sequence) for key, member in node.items()}


def hints_of(node: Node, keys: Keys = ()) -> dict[Keys, Any]:
    """The specs of all but a dict's texts. features.json doesn't say which of those are optional."""
    if not isinstance(node, dict):
        return {} if node == _TEXT else {keys: spec_of(node)}
    return {path: spec for key, member in node.items() for path, spec in hints_of(member, (*keys, key)).items()}


class FeatureMismatch(Exception):
    """The error for a record, in `row`, that is not as features.json says."""

    def __init__(self, name: str, reason: str, row: int) -> None:
        super().__init__(f"the feature {name!r} {reason}, which doesn't agree with features.json")
        self.row = row


class _Items(NamedTuple):
    """A batch, and for each sequence around it, from the outside in, the lengths that group it into records."""

    batch: Any
    lengths: list[Array]


def _require(is_sound: Array, name: str, reason: str, lengths: list[Array] | None = None) -> None:
    """`is_sound` is about items, which `lengths` group into records."""
    if not is_sound.all():
        row = int(is_sound.argmin())
        for level in reversed(lengths or []):
            row = int(np.cumsum(level).searchsorted(row, "right"))
        raise FeatureMismatch(name, reason, row)


class FeatureDecoder:
    """The decoder of the features of `count` records. `inflated_bytes` counts what their zlib tensors came to."""

    def __init__(self, features: dict[str, FeatureColumn], count: int) -> None:
        self._features, self._count = features, count
        self.inflated_bytes = 0

    def batch(self, root: Node) -> Any:
        return self._items(root, "", ()).batch

    def _items(self, node: Node, name: str, fixed: _Fixed) -> _Items:
        if isinstance(node, Tensor):
            return self._tensors(node, name, fixed) if fixed else _Items(self._single(node, name), [])
        if isinstance(node, Sequence):
            batch, (*outer, own) = self._items(node.item, name, (*fixed, node.length))
            if node.length is not None:
                _require(own == node.length, name, f"has another length than {node.length}", outer)
            return _Items(ListBatch(batch, offsets_of(own)), outer)
        members = {key: self._items(member, f"{name}/{key}" if name else key, fixed) for key, member in node.items()}
        return _Items({key: items.batch for key, items in members.items()}, _shared_lengths(name, [*members.values()]))

    def _single(self, tensor: Tensor, name: str) -> Any:
        """The batch of a tensor that is in no sequence."""
        if not tensor.is_optional and tensor.dtype != STR:
            return self._tensors(tensor, name, ()).batch
        names = [f"{name}/shape", f"{name}/value"] if tensor.stores_shape else [name]
        stored = self._features.get(names[-1], NO_FEATURE)
        rows = stored.rows[stored.kinds != NO_KIND]
        if not len(rows):
            return None
        present = FeatureDecoder({own: _within(self._features.get(own, NO_FEATURE), rows) for own in names}, len(rows))
        try:
            batch = present._tensors(tensor, name, ()).batch
        except FeatureMismatch as error:
            error.row = int(rows[error.row])
            raise
        self.inflated_bytes += present.inflated_bytes
        return in_rows(batch, rows, self._count)

    def _tensors(self, tensor: Tensor, name: str, fixed: _Fixed) -> _Items:
        if tensor.encoding == "none":
            values, sizes, lengths = self._flat(name, tensor.dtype, tensor.shape, fixed)
            return _Items(_shaped(values, _shapes_from(sizes, tensor, name, lengths), tensor), lengths)
        strings, counts, lengths = self._flat(f"{name}/value" if tensor.stores_shape else name, BYTES, (), fixed)
        _require(counts == 1, name, "is missing or has several strings for one tensor", lengths)
        pieces = self._inflated(strings, name, lengths) if tensor.encoding == "zlib" else strings
        sizes, spare = np.divmod(np.fromiter(map(len, pieces), INT64, len(pieces)), tensor.dtype.itemsize)
        _require(spare == 0, name, f"has bytes that are no whole number of {tensor.dtype}", lengths)
        values = np.frombuffer(b"".join(pieces), tensor.dtype)
        if not tensor.stores_shape:
            return _Items(_shaped(values, _shapes_from(sizes, tensor, name, lengths), tensor), lengths)
        stored, ranks, own_lengths = self._flat(f"{name}/shape", INT64, (len(tensor.shape),), fixed)
        _require(ranks == len(tensor.shape), name, "has another rank", own_lengths)
        _shared_lengths(name, [_Items(None, lengths), _Items(None, own_lengths)])
        shapes = stored.reshape(-1, len(tensor.shape))
        known = np.array([-1 if size is None else size for size in tensor.shape])
        fits = np.where(known < 0, shapes >= 0, shapes == known).all(axis=1)
        _require(fits & (shapes.prod(axis=1, dtype=np.float64) == sizes), name, "has another shape", lengths)
        return _Items(_shaped(values, shapes, tensor), lengths)

    def _inflated(self, strings: Array, name: str, lengths: list[Array]) -> list[bytes]:
        pieces = []
        for number, string in enumerate(strings):
            inflater = zlib.decompressobj()
            with suppress(zlib.error):
                pieces.append(inflater.decompress(string, MAX_PROTOBUF_BYTES))
            if not inflater.eof:
                _require(np.arange(len(strings)) != number, name, "is no zlib stream of up to 2 GiB", lengths)
        self.inflated_bytes += sum(map(len, pieces))
        return pieces

    def _flat(self, name: str, dtype: DType, shape: _Fixed, fixed: _Fixed) -> tuple[Array, Array, list[Array]]:
        """The values of some items of that shape, how many each item has, and the lengths of the sequences."""
        if not fixed:
            return *self._stored(name, dtype), []
        size = math.prod(size for size in shape if size is not None)
        if len(fixed) == 1:
            values, counts = self._stored(name, dtype)
            outer = counts // size if fixed[0] is None else np.full(self._count, fixed[0])
            sizes = counts // np.maximum(outer, 1)
            _require(sizes * outer == counts, name, "has values that make no whole number of items")
            return values, np.repeat(sizes, outer), [outer]
        values, counts = self._stored(f"{name}/ragged_flat_values", dtype)
        levels = [self._stored(f"{name}/ragged_row_lengths_{level}", INT64) for level in range(len(fixed) - 1)]
        # In each record, a level's lengths add up to the number of what lies inside it.
        inside = [number for _, number in levels[1:]] + [counts]
        for level, ((lengths, number), wanted) in enumerate(zip(levels, inside, strict=True)):
            _require((lengths >= 0) & (lengths <= MAX_PROTOBUF_BYTES), name, "has an impossible length", [number])
            totals = np.diff(offsets_of(lengths)[offsets_of(number)]) * (size if level == len(levels) - 1 else 1)
            _require(totals == wanted, name, "has row lengths that don't add up")
        return values, np.full(levels[-1][0].sum(), size), [levels[0][1], *(lengths for lengths, _ in levels)]

    def _stored(self, name: str, dtype: DType) -> tuple[Array, Array]:
        """A feature's values in that dtype, and how many each record has."""
        feature, kind = self._features.get(name, NO_FEATURE), kind_of(dtype)
        for other in feature.values.keys() - {kind}:
            raise FeatureMismatch(name, f"holds {KIND_NAMES[other]}", int(feature.rows[feature.first_with(other)]))
        counts = np.zeros(self._count, INT64)
        counts[feature.rows] = feature.counts
        stored = values_of(feature, kind)
        if dtype == STR:
            return object_array([string.decode("utf-8", "surrogateescape") for string in stored]), counts
        if dtype in (BYTES, stored.dtype):
            return stored, counts
        with np.errstate(all="ignore"):
            values = stored.astype(dtype)
            is_same = (values.astype(stored.dtype) == stored) | (stored != stored)
        _require(is_same, name, f"has a value that is no {dtype}", [counts])
        return values, counts


def _within(feature: FeatureColumn, rows: Array) -> FeatureColumn:
    """The feature as if there were only the records in `rows`."""
    is_kept = np.isin(feature.rows, rows)
    values = {
        kind: own[np.repeat(is_kept, feature.counts * (feature.kinds == kind))] for kind, own in feature.values.items()
    }
    return FeatureColumn(
        rows.searchsorted(feature.rows[is_kept]), feature.kinds[is_kept], feature.counts[is_kept], values
    )


def _shared_lengths(name: str, members: list[_Items]) -> list[Array]:
    first, *others = [member.lengths for member in members if member.lengths] or [[]]
    for other in others:
        for level, (ours, theirs) in enumerate(zip(first, other, strict=True)):
            _require(ours == theirs, name, "has members of different lengths", first[:level])
    return first


def _shapes_from(sizes: Array, tensor: Tensor, name: str, lengths: list[Array]) -> Array:
    """The shapes of arrays with that many values, in which at most one dimension varies."""
    shapes = np.empty((len(sizes), len(tensor.shape)), INT64)
    shapes[:] = [1 if size is None else size for size in tensor.shape]
    if None in tensor.shape:
        shapes[:, tensor.shape.index(None)] = sizes // np.maximum(shapes.prod(axis=1), 1)
    reason = f"is missing or has values that don't make the shape {tensor.shape}"
    _require(shapes.prod(axis=1) == sizes, name, reason, lengths)
    return shapes


def _shaped(values: Array, shapes: Array, tensor: Tensor) -> Any:
    if None in tensor.shape:
        return densified(VarLen(values, shapes))
    return values.reshape(len(shapes), *tensor.shape)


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

    def __init__(self, files: abc.Sequence[SourceFile], request: ImportRequest) -> None:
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
        return self._pieces_of(range(len(self.files)), skip)

    def sections(self, size: int) -> list[Section]:
        return [Section(file.size, partial(self._pieces_of, [number], 0)) for number, file in enumerate(self.files)]

    def _pieces_of(self, numbers: abc.Sequence[int], skip: int) -> Pieces:
        with closing(self._records(numbers, skip)) as pieces:
            for records in pieces:
                yield from self._decoded(records)

    def _records(self, numbers: abc.Sequence[int], skip: int) -> Generator[Records, None, None]:
        for number in numbers:
            file, listed = self.files[number], self._shards.lengths[number]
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
