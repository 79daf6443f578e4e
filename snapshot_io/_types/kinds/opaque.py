"""A field that TensorFlow saved and that can't be decoded, such as a nested dataset. It has no columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from snapshot_io._errors import UnsupportedError
from snapshot_io._types.field_type import Collecting, FieldType, register
from snapshot_io._types.specs import TensorSpec


@dataclasses.dataclass(frozen=True)
class OpaqueSpec:
    kind: str
    components: int = dataclasses.field(default=1, repr=False)


@register
class OpaqueType(FieldType):
    kind = "opaque"
    spec_class = OpaqueSpec

    def column_specs(self) -> list[TensorSpec]:
        return []

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(f"A {self.spec.kind} can't be read or written outside TensorFlow")

    def collector(self, collecting: Collecting) -> NoReturn:
        self._refuse()

    def element(self, arrays: Sequence[Any]) -> NoReturn:
        self._refuse()

    def to_json(self) -> NoReturn:
        self._refuse()

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> NoReturn:
        raise ValueError("an opaque field is never stored")
