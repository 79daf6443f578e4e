"""Passing a column's choice of encoding on from one block to the next few, since choosing costs as much as encoding.

What each choice goes by is settled as the blocks go by in order, so the stored bytes don't depend on the threads.
"""

import threading
from typing import Any, NamedTuple

from snapshot_io._formats.columnar.choosing import Plan, choose, usual_page_bytes
from snapshot_io._formats.columnar.column_tensors import Tensor, tensors_of
from snapshot_io._formats.columnar.lessons import Lesson, lesson_from
from snapshot_io._formats.columnar.tensor_encoding import encode_tensor
from snapshot_io._proto.snapshot_pb2 import Stream, TensorMetadata
from snapshot_io._types.columns import Chunk, Column, estimated_bytes
from snapshot_io._types.dtypes import DType
from snapshot_io._types.schema import Schema

# Data drifts, so choices are made anew, and dictionaries trained anew, after this many blocks.
_BLOCKS_PER_CHOICE = 16
_BLOCKS_PER_LESSON = 256
# How much more than its sample a tensor may take. zstd's sample is one frame, and not small pages.
_TOLERATED_GROWTH = 1.2
_TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY = 1.6
_TOLERATED_SHARE = 0.03


class _Advice(NamedTuple):
    plan: Plan
    tensor_bytes: int
    element_shape: Any


class Adviser:
    """Chooses for the values of one block's column, when the first encoder asks. Any other waits for that."""

    def __init__(self, column: Column, dtype: DType, block_bytes: int, level: int, lesson: Lesson | None) -> None:
        self.dtype = dtype
        self.lesson = lesson
        self.level = level
        self._page_bytes = usual_page_bytes(block_bytes)
        self._source: Column | _Advice = column
        self._lock = threading.Lock()

    def _advice(self) -> _Advice:
        with self._lock:
            if not isinstance(self._source, _Advice):
                *_, (_, tensor) = tensors_of(self._source, self.dtype)
                plan = choose(tensor, self.level, self._page_bytes, self.lesson)
                self._source = _Advice(plan, tensor.array.nbytes, tensor.element_shape)
            return self._source

    def encode(self, tensor: Tensor, page_bytes: int) -> tuple[Plan, TensorMetadata, list[Any]]:
        """A tensor that is unlike the one that was chosen for, or that shrinks much less, gets a choice of its own."""
        plan, advised_bytes, shape = self._advice()
        size = tensor.array.nbytes
        if shape == tensor.element_shape and size <= 2 * advised_bytes and advised_bytes <= 2 * size:
            metadata, content = encode_tensor(tensor.array, plan)
            has_zstd_dictionary = plan.dictionary is not None and plan.encoding.codec == Stream.ZSTD
            growth = _TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY if has_zstd_dictionary else _TOLERATED_GROWTH
            if sum(map(len, content)) <= (plan.share * growth + _TOLERATED_SHARE) * size:
                return plan, metadata, content
        plan = choose(tensor, self.level, page_bytes, self.lesson)
        return plan, *encode_tensor(tensor.array, plan)


class Advisers:
    def __init__(self, level: int) -> None:
        self._level = level
        self._num_blocks = 0
        self._advisers: list[Adviser] = []

    def for_block(self, chunk: Chunk, schema: Schema) -> list[Adviser]:
        dtypes = [column.dtype for column in schema.columns]
        is_alike = dtypes == [adviser.dtype for adviser in self._advisers]
        if not is_alike or self._num_blocks % _BLOCKS_PER_CHOICE == 0:
            keeps_lessons = is_alike and self._num_blocks % _BLOCKS_PER_LESSON
            lessons = [adviser.lesson for adviser in self._advisers] if keeps_lessons else [None] * len(dtypes)
            size = sum(map(estimated_bytes, chunk.columns))
            self._advisers = [
                Adviser(column, dtype, size, self._level, lesson or lesson_from(column, dtype, self._level))
                for column, dtype, lesson in zip(chunk.columns, dtypes, lessons, strict=True)
            ]
        self._num_blocks += 1
        return self._advisers
