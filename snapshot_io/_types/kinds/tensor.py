"""A field that is one array, one number or one string."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.array_collectors import array_collector
from snapshot_io._types.coercion import to_array
from snapshot_io._types.columns import Column, as_varlen, common_shape_of, densified
from snapshot_io._types.containers import VarLen
from snapshot_io._types.field_type import Collector, register
from snapshot_io._types.shaped_type import ShapedType, wrong_shape
from snapshot_io._types.specs import Shape, TensorSpec, is_fixed, shape_fits

PREVIEW_VALUES = 12
_PREVIEW_CHARACTERS = 100


@register
class TensorType(ShapedType):
    kind = "tensor"
    spec_class = TensorSpec
    is_its_column = True
    spec: TensorSpec

    def column_specs(self) -> list[TensorSpec]:
        return [self.spec]

    @classmethod
    def infer(cls, value: Any) -> TensorSpec:
        array, dtype = to_array(value, on_palette=lambda: None)  # The field's collector will warn.
        return TensorSpec(array.shape, dtype)

    @classmethod
    def says_no_dtype(cls, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return not value.size and value.dtype == object
        return isinstance(value, list) and all(isinstance(item, list) and cls.says_no_dtype(item) for item in value)

    def collector(self, max_bytes: int) -> Collector:
        return array_collector(self.spec, max_bytes)

    def batch_columns(self, rows: Any, max_bytes: int) -> list[Column]:
        if isinstance(rows, np.ndarray | VarLen):
            try:
                return [self._whole_column(rows)]
            except Misfit:
                pass  # Row by row finds the element to name.
        return super().batch_columns(rows, max_bytes)

    def _whole_column(self, rows: Column) -> Column:
        spec, shape = self.spec, common_shape_of(rows)
        if spec.shape is not None and (shape is None or not shape_fits(shape, spec.shape)):
            raise wrong_shape(spec.shape, shape)
        if not isinstance(rows, VarLen):
            return np.array(to_array(rows, spec.dtype)[0], order="C")
        column = VarLen(np.array(to_array(rows.values, spec.dtype)[0]), np.array(rows.shapes, np.int64))
        if column.values.shape != (column.offsets[-1],):
            raise Misfit("the VarLen's values don't match its shapes")
        return column

    def observed_shape(self, columns: Sequence[Column]) -> Shape:
        return common_shape_of(columns[0])

    def element(self, arrays: Sequence[Any]) -> Any:
        return arrays[0]

    def elements(self, columns: Sequence[Column]) -> Iterable[Any]:
        return columns[0]

    def batch(self, columns: Sequence[Column]) -> Any:
        return densified(columns[0]) if is_fixed(self.spec.shape) else as_varlen(columns[0])

    def plain(self, value: Any) -> Any:
        return value

    def preview(self, value: Any) -> str:
        return preview_array(value)


def preview_array(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value[:_PREVIEW_CHARACTERS]) if isinstance(value, str | bytes) else str(value)
    items = ", ".join(map(preview_array, value.reshape(-1)[:PREVIEW_VALUES]))
    more = ", ..." if value.size > PREVIEW_VALUES else ""
    dtype = "strings" if value.dtype == object else value.dtype
    return f"{dtype}{list(value.shape)} [{items}{more}]"
