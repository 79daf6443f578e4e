"""The file features.json, in either of its forms, as a tree of dicts, sequences and tensors.

In the new form a feature is `{"pythonClassName": ..., kind: content}`, which is protobuf's JSON. In the old form it is
`{"type": class name, "content": ...}`, whose content is that of the new form only if it also has a `proto_cls`.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.errors import UnsupportedError
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._columns.dtypes import BYTES, INT64, STR, DType
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._schema.kinds.list import ListSpec
from snapshot_io._schema.kinds.nullable import NullableSpec

AS_TFRECORDS = 'To read the records as they are stored, convert the data files with the source format "tfrecord".'

Keys: TypeAlias = tuple[str, ...]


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
