"""A dict, tuple or namedtuple of fields. Its columns are theirs, in the order of tf.nest: a dict's by sorted key."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, repeat, starmap
from operator import itemgetter
from typing import Any

from snapshot_io import _kernels
from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Column, TensorSpec
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.nests import ABSENT, dict_maker
from snapshot_io._schema.field_type import (
    Adder,
    Collecting,
    Collector,
    FieldType,
    Typed,
    register,
    type_from_json,
    type_of,
    type_to_json,
)


@register
class RecordType(FieldType):
    """The type of a dict, tuple or namedtuple.

    `like` is a container of the record's class.
    """

    kind = "dict"
    spec_class = (Mapping, tuple)
    is_leaf = False
    members: dict[Any, FieldType]

    def __init__(self, like: Any, members: dict[Any, FieldType], is_declared: bool = False) -> None:
        super().__init__(nests.rebuild(like, {key: field.spec for key, field in members.items()}), is_declared)
        self.members = members
        self.is_dict = self.fits_json = isinstance(like, Mapping)
        self.keys = sorted(members) if self.is_dict else list(members)
        self.fields = [members[key] for key in self.keys]
        self.depth = 1 + max([field.depth for field in self.fields], default=0)
        if self.depth > MAX_DEPTH:
            raise nests.too_deep()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordType, (self.spec, self.members, self.is_declared)

    def __str__(self) -> str:
        return f"a dict with the keys {self.keys[:20]}" if self.is_dict else _describe_tuple(self.spec)

    @classmethod
    def from_spec(cls, spec: Any, is_declared: bool) -> FieldType:
        members = {}
        for key, member in nests.checked_children(spec).items():
            try:
                members[key] = type_of(member, is_declared)
            except TypeMismatch as error:
                raise error.inside(key) from None
        return cls(spec, members, is_declared)

    def with_fields(self, fields: Sequence[FieldType]) -> "RecordType":
        by_key = dict(zip(self.keys, fields, strict=True))
        if all(by_key[key] is field for key, field in self.members.items()):
            return self
        return RecordType(self.spec, {key: by_key[key] for key in self.members}, self.is_declared)

    def declared(self, is_declared: bool) -> "RecordType":
        return RecordType(self.spec, {key: f.declared(is_declared) for key, f in self.members.items()}, is_declared)

    def column_specs(self) -> list[TensorSpec]:
        return [column for field in self.fields for column in field.columns]

    @cached_property
    def signature(self) -> Hashable:
        return self.is_dict and tuple(self.keys), tuple(field.signature for field in self.fields)

    @cached_property
    def _spans(self) -> list[slice]:
        bounds = accumulate((len(field.columns) for field in self.fields), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def by_field(self, columns: Sequence[Any]) -> Iterator[tuple[FieldType, Sequence[Any]]]:
        return ((field, columns[span]) for field, span in zip(self.fields, self._spans, strict=True))

    def placeholder(self) -> list[Column]:
        return [column for field in self.fields for column in field.placeholder()]

    @cached_property
    def placeholder_bytes(self) -> int:
        return sum(field.placeholder_bytes for field in self.fields)

    @cached_property
    def pools(self) -> list[TensorSpec]:
        return [pool for field in self.fields for pool in field.pools]

    def pooled(self, columns: Sequence[Column], offsets: Array) -> list[Column]:
        return [pool for field, own in self.by_field(columns) for pool in field.pooled(own, offsets)]

    def unpooled(self, flat_pools: Iterator[Array], count: int) -> list[Column]:
        return [column for field in self.fields for column in field.unpooled(flat_pools, count)]

    def collector(self, collecting: Collecting) -> Collector:
        return RecordCollector(self, [field.collector(collecting) for field in self.fields])

    @cached_property
    def optional_keys(self) -> list[Any]:
        return [key for key, field in self.members.items() if field.may_be_absent]

    @cached_property
    def build(self) -> Callable[..., Any]:
        """A function with an argument for each field, in the order of the columns, that makes the record."""
        if not self.is_dict:
            return type(self.spec) if nests.is_namedtuple(self.spec) else lambda *values: values
        numbers = {key: number for number, key in enumerate(self.keys)}
        return dict_maker(list(self.members), [numbers[key] for key in self.members], bool(self.optional_keys))

    @cached_property
    def _readers(self) -> list[tuple[Callable[[Sequence[Any]], Any], slice]] | None:
        """For each field, what makes its value and from which columns. None if the values are just the arrays."""
        if all(field.is_its_column for field in self.fields):
            return None
        return [(field.element, span) for field, span in zip(self.fields, self._spans, strict=True)]

    def element(self, arrays: Sequence[Any]) -> Any:
        if (readers := self._readers) is None:
            return self.build(*arrays)
        return self.build(*[read(arrays[span]) for read, span in readers])

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        values = [field.elements(own, count) for field, own in self.by_field(columns)]
        rows = zip(*values, strict=True) if values else repeat((), count)
        return rows if type(self.spec) is tuple else starmap(self.build, rows)

    def batch(self, columns: Sequence[Column]) -> Any:
        return self.build(*[field.batch(own) for field, own in self.by_field(columns)])

    def to_json(self) -> dict[str, Any]:
        items = [type_to_json(field, self.is_declared) for field in self.members.values()]
        if self.is_dict:
            return {"keys": list(self.members), "items": items}
        if nests.is_namedtuple(self.spec):
            return {"kind": "namedtuple", "name": type(self.spec).__name__, "keys": self.keys, "items": items}
        return {"kind": "tuple", "items": items}

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> FieldType:
        fields = [type_from_json(item, is_declared) for item in stored["items"]]
        nest: Any = tuple(fields)
        if stored["kind"] == "dict":
            nest = dict(zip(stored["keys"], fields, strict=True))
        elif stored["kind"] == "namedtuple":
            nest = nests.namedtuple_of(stored["name"], tuple(stored["keys"]), fields)
        return cls(nest, nests.checked_children(nest), is_declared)

    @property
    def shown_kind(self) -> str:
        return "dict" if self.is_dict else "tuple"

    def _present(self, value: Any) -> dict[Any, tuple[FieldType, Any]]:
        return {key: (self.members[key], member) for key, member in nests.checked_children(value).items()}

    def plain(self, value: Any) -> Any:
        return nests.rebuild(value, {key: field.plain(member) for key, (field, member) in self._present(value).items()})

    def preview(self, value: Any) -> str:
        shown = {key: field.preview(member) for key, (field, member) in self._present(value).items()}
        if self.is_dict:
            return "{" + ", ".join(f"{key}: {text}" for key, text in shown.items()) + "}"
        return f"({', '.join(shown.values())})"


def _describe_tuple(value: tuple[Any, ...]) -> str:
    fields = getattr(value, "_fields", None)
    return f"a namedtuple of {fields}" if fields else f"a tuple of {len(value)}"


def tuples_match(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """A plain tuple stands for a namedtuple of its length, and the other way round."""
    names = {value._fields for value in (a, b) if nests.is_namedtuple(value)}  # type: ignore[attr-defined]
    return len(a) == len(b) and len(names) < 2


class _Adders(dict[Collector, Adder]):
    """The adder of each collector, made once. A kernel fills the original's containers, so a copy has none."""

    def __missing__(self, collector: Collector) -> Adder:
        return self.setdefault(collector, collector.adder())

    def __deepcopy__(self, memo: object) -> "_Adders":
        return _Adders()


class RecordCollector(Collector):
    """A collector of records. `collectors` are those of the fields, in the order of the columns."""

    def __init__(self, record: RecordType, collectors: list[Collector]) -> None:
        self._record = record
        self.collectors = collectors
        self.adders = _Adders()
        self._adds = [collector.add for collector in collectors]
        self._optional = set(record.optional_keys)
        # A plain dict of this size most likely has just the record's keys. One key would make itemgetter give no tuple.
        self._usual_size = len(record.keys) if record.is_dict and len(record.keys) > 1 else -1
        self._get = itemgetter(*record.keys) if self._usual_size > 0 else None

    def continued(self, record: RecordType, collectors: list[Collector]) -> "RecordCollector":
        """The collector of a wider record, in which most fields have kept theirs."""
        wider = RecordCollector(record, collectors)
        wider.adders.update(self.adders)
        for replaced in wider.adders.keys() - collectors:
            del wider.adders[replaced]
        return wider

    def add(self, value: Any) -> int:
        if type(value) is dict and len(value) == self._usual_size:
            try:
                members = self._get(value)  # type: ignore[misc]
            except KeyError:
                members = self._members_of(value)
        else:
            members = self._members_of(value)
        size = 0
        try:
            for add, member in zip(self._adds, members):  # noqa: B905 - strict=True costs 0.1 microseconds
                size += add(member)
        except (TypeMismatch, UnsupportedError) as error:
            self._locate(error, self._adds.index(add))
            raise
        return size

    def adder(self) -> Adder:
        if _kernels.compiled is None:
            return self.add
        adders = tuple(map(self.adders.__getitem__, self.collectors))
        keys = tuple(self._record.keys) if self._record.is_dict else None
        optional = tuple(map(self._optional.__contains__, self._record.keys))
        kernel: Adder = _kernels.compiled.Adder(
            "record", self._members_of, adders, keys, optional, ABSENT, self._locate
        )
        return kernel

    def _locate(self, error: BaseException, field: int) -> None:
        if isinstance(error, TypeMismatch | UnsupportedError):
            vars(error)["path"] = (self._record.keys[field], *getattr(error, "path", ()))

    def _members_of(self, value: Any) -> tuple[Any, ...]:
        record = self._record
        if not record.is_dict:
            if not isinstance(value, tuple):
                raise TypeMismatch(f"expected {record}, got {type(value).__name__}")
            if len(value) != len(record.keys) or (record.keys and not tuples_match(record.spec, value)):
                raise TypeMismatch(f"expected {record}, got {_describe_tuple(value)}")
            return tuple(value)
        mapping = value if type(value) is dict else nests.as_mapping(value)
        if mapping is None:
            raise TypeMismatch(f"expected {record}, got {type(value).__name__}")
        members = [mapping[key] if key in mapping else ABSENT for key in record.keys]  # noqa: SIM401
        absent = [key for key, member in zip(record.keys, members, strict=True) if member is ABSENT]
        if not self._optional.issuperset(absent):
            key = next(key for key in absent if key not in self._optional)
            raise TypeMismatch(f"expected this key, got a dict with only {list(mapping)[:20]}", (key,))
        if len(mapping) + len(absent) != len(members):
            extra = next(key for key in mapping if key not in record.members)
            raise TypeMismatch(f"expected only the keys {record.keys[:20]}, got this one too", (extra,))
        return tuple(members)

    def truncate(self, count: int) -> None:
        for collector in self.collectors:
            collector.truncate(count)

    def drain(self) -> Typed:
        drained = [collector.drain() for collector in self.collectors]
        columns = [column for typed in drained for column in typed.columns]
        return Typed(self._record.with_fields([typed.field for typed in drained]), columns)
