"""Built-in data to measure with, the same on every run."""

import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snapshot_io._types.dtypes import Array

Elements = list[dict[str, Any]]
Tokens = tuple[Array, Sequence[tuple[int, int]]]  # The ids, and where each token starts and ends.

_CROP = 128
_TURN = 600


def rows(count: int) -> Elements:
    random = np.random.default_rng(0)
    labels, values = (
        random.integers(0, 10, count, np.int32),
        random.normal(size=(count, 16)).round(2).astype(np.float32),
    )
    return [{"id": i, "label": labels[i], "x": values[i]} for i in range(count)]


def _source_text() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def _words(text: bytes) -> Tokens:
    spans = [word.span() for word in re.finditer(rb"\S+", text)]
    vocabulary: dict[bytes, int] = {}
    return np.array([vocabulary.setdefault(text[a:b], len(vocabulary)) for a, b in spans], np.int32), spans


def tokens(count: int, tokenize: Callable[[bytes], Tokens] = _words) -> Elements:
    """Windows of the standard library's source, and the ids of their tokens, which by default are words."""
    text = _source_text()
    ids, spans = tokenize(text)
    random = np.random.default_rng(0)
    windows = zip(
        random.integers(0, len(ids) - 512, count).tolist(), random.integers(16, 513, count).tolist(), strict=True
    )
    return [{"ids": ids[at : at + n], "text": text[spans[at][0] : spans[at + n - 1][1]]} for at, n in windows]


def images(count: int, photos: Sequence[Array] = ()) -> Elements:
    """Crops of photos, or with none given of a generated picture with smooth areas and grain."""
    random = np.random.default_rng(0)
    if not photos:
        field = random.normal(size=(1024, 1024, 3)).cumsum(axis=0).cumsum(axis=1)
        photos = [(np.sin(field / 400) * 100 + 128 + random.normal(size=field.shape) * 2).astype(np.uint8)]
    elements = []
    for _ in range(count):
        label = int(random.integers(len(photos)))
        top, left = (random.integers(size - _CROP) for size in photos[label].shape[:2])
        elements.append({"image": photos[label][top : top + _CROP, left : left + _CROP].copy(), "label": label})
    return elements


def embeddings(count: int) -> Elements:
    vectors = np.random.default_rng(0).standard_normal((count, 768), np.float32)
    return [{"id": i, "vector": vectors[i]} for i in range(count)]


def chat(count: int) -> Elements:
    """Conversations of one to six turns of that source, of which one in ten has a score."""
    text, random = _source_text().decode(errors="replace"), np.random.default_rng(0)
    elements = []
    for number, turns in enumerate(random.integers(1, 7, count).tolist()):
        starts, lengths = random.integers(len(text) - _TURN, size=turns), random.integers(1, _TURN + 1, turns)
        messages = [
            {"role": "assistant" if turn % 2 else "user", "content": text[starts[turn] : starts[turn] + lengths[turn]]}
            for turn in range(turns)
        ]
        elements.append({"id": number, "messages": messages, "score": random.random() if number % 10 == 9 else None})
    return elements


WORKLOADS: dict[str, tuple[Callable[[int], Elements], int]] = {
    "rows": (rows, 100_000),
    "tokens": (tokens, 30_000),
    "images": (images, 3_000),
    "embeddings": (embeddings, 30_000),
    "chat": (chat, 20_000),
}
