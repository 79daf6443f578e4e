"""The survey that finds the fields of JSON values which no typed column holds as they are, and so need a JsonSpec."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from types import GenericAlias, NoneType
from typing import Annotated, Any

import msgspec

from snapshot_io._base.limits import MAX_DEPTH, MAX_FIELDS, MAX_OPTIONAL_KEYS, MAX_RANK
from snapshot_io._columns.dtypes import EXACT_IN_FLOAT64
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import JsonType, ListType, TensorType

# A dict's keys are open-ended if there are over so many in all, and the average dict has under such a share of them.
_FEW_KEYS = 100
_SPARSE_SHARE = 0.1
_MOST_KEYS = 10_000  # A field with more is a lookup table, such as a vocabulary.
_TYPE_BY_DTYPE_KIND = {"b": bool, "i": int, "u": int, "f": float, "U": str}


class JsonSurvey:
    """The types seen at one path in the values. It takes them a column at a time, which keeps the loops in C."""

    def __init__(self, depth: int = 0, rank: int = 0) -> None:
        self.is_json = False
        self.present = 0  # For the value of a key, how many dicts have had it.
        self._depth = depth
        self._rank = rank  # How many lists lie directly around it.
        self._types: set[type] = set()
        self._lowest = self._highest = 0
        self._items: JsonSurvey | None = None
        self._members: dict[str, JsonSurvey] = {}
        self._dicts = 0

    def _member(self, key: str) -> "JsonSurvey":
        if key not in self._members:
            self._members[key] = JsonSurvey(self._depth + 1)
        return self._members[key]

    def _of_items(self) -> "JsonSurvey":
        self._items = self._items or JsonSurvey(self._depth + 1, self._rank + 1)
        return self._items

    def recall(self, field: FieldType) -> None:
        """Take in the type of values that are stored already."""
        field = field.without_gaps()
        if isinstance(field, JsonType):
            self.is_json = True
        elif field.is_dict:
            self._types.add(dict)
            for key, member in field.members.items():
                self._member(key).recall(member)
        elif isinstance(field, ListType):
            self._types.add(list)
            self._of_items().recall(field.inner)
        elif isinstance(field, TensorType) and field.spec.shape is not None:
            self._recall_array(field, field.num_axes)

    def _recall_array(self, field: TensorType, rank: int) -> None:
        if rank:
            self._types.add(list)
            self._of_items()._recall_array(field, rank - 1)  # noqa: SLF001
        elif not field.is_blank and field.spec.dtype.kind in _TYPE_BY_DTYPE_KIND:
            self._types.add(_TYPE_BY_DTYPE_KIND[field.spec.dtype.kind])

    @property
    def is_in_doubt(self) -> bool:
        """Whether the values of the types that were recalled may make a field JSON."""
        if self.is_json:
            return False
        inner = [self._items, *self._members.values()]
        has_many_keys = bool(self._depth) and len(self._members) > _FEW_KEYS
        return not self._has_one_type() or has_many_keys or any(one and one.is_in_doubt for one in inner)

    def add(self, values: Sequence[Any], given: Collection[Path], path: Path = ()) -> bool:
        """Say whether these values have made a field JSON. The fields in `given` have a spec, and are left alone."""
        # What is nested deeper, the writer refuses.
        if self.is_json or path in given or self._depth > MAX_DEPTH:
            return False
        types = set(map(type, values))
        self._types |= types - {NoneType}
        if int in types:
            integers = values if len(types) == 1 else [value for value in values if type(value) is int]
            self._lowest, self._highest = min(self._lowest, min(integers)), max(self._highest, max(integers))
        if not self._has_one_type() or self._rank > MAX_RANK:
            return self._become_json()
        if list not in types and dict not in types:
            return False
        if NoneType in types:
            values = [value for value in values if value is not None]
        if dict in types:
            return self._add_dicts(values, given, path)
        items = self._of_items()
        has_changed = items.add(list(chain.from_iterable(values)), given, path)
        # A hint can't name a list's items apart from the list.
        return self._become_json() if items.is_json else has_changed

    def _has_one_type(self) -> bool:
        if self._types == {int, float}:
            return max(-self._lowest, self._highest) <= EXACT_IN_FLOAT64
        fits_64_bits = self._lowest >= -(2**63) and self._highest < (2**63 if self._lowest < 0 else 2**64)
        return len(self._types) <= 1 and fits_64_bits

    def _become_json(self) -> bool:
        self.is_json, self._items, self._members = True, None, {}
        return True

    def _add_dicts(self, dicts: Sequence[dict[str, Any]], given: Collection[Path], path: Path) -> bool:
        self._dicts += len(dicts)
        has_changed = False
        columns = _columns_of(dicts)
        if len(columns) > (_MOST_KEYS if self._depth else MAX_FIELDS):
            return self._become_json()
        for key, column in columns.items():
            member = self._member(key)
            member.present += len(column)
            has_changed |= member.add(column, given, (*path, key))
        if len(self._members) > _FEW_KEYS and self._has_open_ended_keys(is_element=not self._depth):
            return self._become_json()
        # Dicts inside dicts can have few keys each, and very many together.
        while sum(member.optional_keys for member in self._members.values()) > MAX_OPTIONAL_KEYS:
            has_changed = max(self._members.values(), key=lambda member: member.optional_keys)._become_json()  # noqa: SLF001
        return has_changed

    def _own_optional_keys(self) -> int:
        return sum(member.present < self._dicts for member in self._members.values())

    @property
    def optional_keys(self) -> int:
        """How many keys are sometimes absent, here and further in."""
        inner = [self._items] if self._items else self._members.values()
        return self._own_optional_keys() + sum(survey.optional_keys for survey in inner)

    def _has_open_ended_keys(self, is_element: bool) -> bool:
        share = sum(member.present for member in self._members.values()) / len(self._members) / self._dicts
        # Fields are worth more to a wide table with few values in each row than the space that they take.
        return self._own_optional_keys() > MAX_OPTIONAL_KEYS or (share < _SPARSE_SHARE and not is_element)

    def usual_type(self, given: Collection[Path], path: Path = ()) -> Any:
        """For msgspec: values that `add` would learn nothing from, apart from how often each key occurs."""
        if self.is_json or path in given or self._depth > MAX_DEPTH:
            return Any
        if dict in self._types:
            return self._usual_dict(given, path) | None
        if list in self._types:
            return GenericAlias(list, self._of_items().usual_type(given, path)) | None
        if not self._types & {int, float}:
            return next(iter(self._types)) | None if self._types else None
        # The range reaches up to the next number that would change what `_has_one_type` can say.
        is_long = max(-self._lowest, self._highest) > EXACT_IN_FLOAT64
        highest = 2**63 - 1 if is_long else EXACT_IN_FLOAT64
        integer: Any = Annotated[int, msgspec.Meta(ge=-highest if self._lowest < 0 else 0, le=highest)]
        # Integers count as usual beside floats, which hold these exactly.
        return integer | float | None if float in self._types else integer | None

    def _usual_dict(self, given: Collection[Path], path: Path) -> Any:
        keys = {f"field_{number}": key for number, key in enumerate(self._members)}
        fields: list[Any] = []
        for name, key in keys.items():
            member = self._members[key]
            field = name, member.usual_type(given, (*path, key))
            fields.append((*field, None) if member.present < self._dicts else field)
        return msgspec.defstruct("Usual", fields, rename=keys, kw_only=True, forbid_unknown_fields=True, gc=False)

    def json_paths(self, path: Path = ()) -> Iterator[Path]:
        if self.is_json:
            yield path
        if self._items is not None:
            yield from self._items.json_paths(path)
        for key, member in self._members.items():
            yield from member.json_paths((*path, key))


class QuickJsonSurvey:
    """A survey that is spared the values with nothing new, which msgspec can tell in a third of the time."""

    def __init__(self, given: Collection[Path]) -> None:
        self.whole = JsonSurvey()
        self._given = given
        self._usual: Any = None
        self._surveyed = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_usual": None, "_surveyed": 0}

    def add(self, values: Sequence[Any]) -> bool:
        if self._usual is not None:
            with contextlib.suppress(ValueError, msgspec.MsgspecError):
                msgspec.convert(values, self._usual)
                return False
        has_changed = self.whole.add(values, self._given)
        self._surveyed += 1
        # Making the type is slow, so it is done ever more rarely. What fits an older one has been seen too.
        if self._surveyed.bit_count() == 1:
            with contextlib.suppress(ValueError):  # msgspec takes no key with a quote or a control character.
                self._usual = GenericAlias(list, self.whole.usual_type(self._given))
        return has_changed


def _columns_of(dicts: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values, from the dicts that have it."""
    if sum(map(len, dicts)) == len(dicts) * len(dicts[0]):
        try:
            return {key: list(map(itemgetter(key), dicts)) for key in dicts[0]}
        except KeyError:
            pass
    columns = defaultdict(list)
    for members in dicts:
        for key, value in members.items():
            columns[key].append(value)
    return columns
