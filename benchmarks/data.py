"""The workloads, and the check that a contender gives back what it was given."""

import importlib.util
import io
import itertools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from snapshot_io._ops import bench

Element = dict[str, Any]
Batch = dict[str, Any]

FLAT = ["rows", "tokens", "images", "embeddings", "jpegs"]
NAMES = [*FLAT, "chat"]
T5 = "t5"  # The tokens of a smaller vocabulary, which are measured only beside the peers.
ALL = [*NAMES, T5]
_COUNTS = {name: count for name, (_, count) in bench.WORKLOADS.items()} | {"rows": 500_000, "jpegs": 4_000, T5: 30_000}


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else np.asarray(value).nbytes


@dataclass
class Workload:
    name: str
    elements: list[Element]

    @cached_property
    def per_mebibyte(self) -> int:
        sample = self.elements[:3000]
        return max(1, round(2**20 * len(sample) / _size(sample)))

    @cached_property
    def fields(self) -> dict[str, tuple[Any, tuple[int, ...] | None]]:
        """Each field's dtype, or `bytes`, and its shape, or None for a vector of varying length."""
        fields: dict[str, Any] = {}
        for key, value in self.elements[0].items():
            varies = len({np.shape(element[key]) for element in self.elements[:100]}) > 1
            fields[key] = (
                (bytes, ())
                if isinstance(value, bytes)
                else (np.asarray(value).dtype, None if varies else np.shape(value))
            )
        return fields

    def collate(self, elements: Sequence[Element]) -> Batch:
        """Bytes become a list, and vectors of varying length their values and offsets."""
        batch: Batch = {}
        for key, (dtype, shape) in self.fields.items():
            values = [element[key] for element in elements]
            if dtype is bytes:
                batch[key] = values
            elif shape is None:
                batch[key] = np.concatenate(values), np.cumsum([0, *map(len, values)], dtype=np.int32)
            elif shape:
                batch[key] = np.concatenate(values).reshape(-1, *shape)
            else:
                batch[key] = np.array(values, dtype)
        return batch

    @cached_property
    def _columns(self) -> dict[str, Any]:
        columns = {}
        for key, (dtype, shape) in self.fields.items():
            values = [element[key] for element in self.elements]
            columns[key] = values if dtype is bytes or shape is None else np.array(values, dtype)
        return columns

    def check_batches(self, who: str, batches: Iterable[Batch], indices: Sequence[int] | None = None) -> None:
        wanted, done = np.arange(len(self.elements)) if indices is None else np.asarray(indices), 0
        for batch in batches:
            for key, expected in self._columns.items():
                got = batch[key]
                got = np.split(got[0], got[1][1:-1]) if isinstance(got, tuple) else got
                here = wanted[done : done + len(got)]
                if isinstance(expected, np.ndarray):
                    same = (got.dtype, got.shape[1:]) == (expected.dtype, expected.shape[1:])
                    same = same and got.tobytes() == expected[here].tobytes()
                else:
                    pairs = zip(got, (expected[i] for i in here), strict=True)
                    same = all(a == b if isinstance(b, bytes) else np.array_equal(a, b) for a, b in pairs)
                if not same:
                    raise AssertionError(f"{who} read {self.name} wrongly: field {key}, after {done} elements")
            done += len(here)
        if done != len(wanted):
            raise AssertionError(f"{who} read {done} elements of {self.name}, not {len(wanted)}")

    def check(self, who: str, got: Iterable[Element], indices: Sequence[int] | None = None) -> None:
        if self.name != "chat":
            self.check_batches(who, map(self.collate, groups(got, self.per_mebibyte)), indices)
        elif list(got) != (self.elements if indices is None else [self.elements[i] for i in indices]):
            raise AssertionError(f"{who} read {self.name} wrongly")


def groups(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def photos() -> list[np.ndarray]:
    from PIL import Image

    # These are load_sample_images(), without the second that importing scikit-learn takes.
    folder = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets/images"
    return [np.asarray(Image.open(file)) for file in sorted(folder.glob("*.jpg"))]


def _crops(count: int) -> list[Element]:
    return bench.images(count, photos())


def _jpegs(count: int, cache: Path) -> list[Element]:
    from PIL import Image

    file = cache / f"jpegs-{count}.npz"
    if not file.exists():
        crops, stream, ends = _crops(count), io.BytesIO(), []
        for crop, size in zip(crops, np.random.default_rng(0).integers(160, 401, (count, 2)).tolist(), strict=True):
            Image.fromarray(crop["image"]).resize(size).save(stream, "JPEG", quality=90)
            ends.append(stream.tell())
        labels = [crop["label"] for crop in crops]
        np.savez(file, data=np.frombuffer(stream.getbuffer(), np.uint8), ends=ends, labels=labels)
    with np.load(file) as saved:
        parts = np.split(saved["data"], saved["ends"][:-1])
        return [{"jpeg": part.tobytes(), "label": n} for part, n in zip(parts, saved["labels"].tolist(), strict=True)]


def _gpt2_tokens(cache: Path, text: bytes) -> bench.Tokens:
    """A real tokenizer's ids are spread over its vocabulary, so they are harder to store than numbered words."""
    file = cache / f"gpt2-{zlib.crc32(text):08x}.npy"
    if not file.exists():
        from tokenizers import Tokenizer

        encoding = Tokenizer.from_pretrained("openai-community/gpt2").encode(text.decode())
        # A token is spelt with one character for each of its bytes.
        np.save(file, np.array([encoding.ids, list(map(len, encoding.tokens))], np.int32))
    ids, lengths = np.load(file)
    ends = [0, *np.cumsum(lengths).tolist()]
    assert ends[-1] == len(text)
    return ids, list(itertools.pairwise(ends))


def _t5_tokens(cache: Path, text: bytes) -> bench.Tokens:
    file = cache / f"t5-{zlib.crc32(text):08x}.npy"
    if not file.exists():
        from tokenizers import Tokenizer

        # With one character for each byte, the offsets count bytes.
        encoding = Tokenizer.from_pretrained("google-t5/t5-small").encode(
            text.decode("latin-1"), add_special_tokens=False
        )
        np.save(file, np.column_stack([encoding.ids, encoding.offsets]).astype(np.int32))
    saved = np.load(file)
    return saved[:, 0].copy(), saved[:, 1:].tolist()


def load(name: str, scale: float, cache: Path, full_count: int | None = None) -> Workload:
    count = max(256, round((full_count or _COUNTS[name]) * scale))
    if name == "tokens":
        return Workload(name, bench.tokens(count, partial(_gpt2_tokens, cache)))
    if name == T5:
        return Workload(name, bench.tokens(count, partial(_t5_tokens, cache)))
    if name == "jpegs":
        return Workload(name, _jpegs(count, cache))
    return Workload(name, _crops(count) if name == "images" else bench.WORKLOADS[name][0](count))
