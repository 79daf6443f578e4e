"""A toy kind of field, for `fractions.Fraction`. This file and a call of `register` are all that a new kind needs."""

from dataclasses import dataclass
from fractions import Fraction

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.base import PartsCollector


@dataclass(frozen=True)
class FractionSpec:
    pass


class FractionType(FieldType):
    kind = "fraction"
    spec_class = FractionSpec

    def column_specs(self):
        return [TensorSpec((), "int64"), TensorSpec((), "int64")]

    @classmethod
    def infer(cls, value):
        return cls(FractionSpec()) if isinstance(value, Fraction) else None

    def collector(self, collecting):
        return PartsCollector(self, _checked_parts, collecting)

    def element(self, arrays):
        numerator, denominator = arrays
        return Fraction(int(numerator), int(denominator))


def _checked_parts(value):
    if not isinstance(value, Fraction):
        raise TypeMismatch(f"expected a Fraction, got {value!r}")
    return [value.numerator, value.denominator]
