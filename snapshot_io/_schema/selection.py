"""Parts of a type, with the numbers of their columns. A path is the keys to a field, through lists and nullables."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from snapshot_io._columns import nests
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import NONE, UNKNOWN, RecordType, WrapperType

Selected = tuple[FieldType, list[int]]
Edits = Mapping[Path, str | None]  # New names for the keys of dicts at some paths. None leaves one out.


def _width(field: FieldType, is_pooled: bool) -> int:
    return len(field.pools if is_pooled else field.columns)


def _rewrapped(wrapper: WrapperType, inner: Selected) -> Selected:
    return wrapper.around(inner[0]), [0, *(1 + number for number in inner[1])]


def _record_of(record: FieldType, parts: dict[Any, Selected], is_pooled: bool, old_keys: Any = None) -> Selected:
    """The record of some of its members' parts, in their order. `old_keys` has the member's key for each new one."""
    widths = [_width(field, is_pooled) for field in record.fields]
    first = dict(zip(record.keys, accumulate(widths, initial=0), strict=False))
    if old_keys is not None:
        first = {key: first[old] for key, old in old_keys.items()}
    fields = nests.rebuild(record.spec, {key: field for key, (field, _) in parts.items()})
    in_column_order = sorted(parts) if record.is_dict else parts
    columns = [first[key] + number for key in in_column_order for number in parts[key][1]]
    return RecordType(fields, nests.checked_children(fields), record.is_declared), columns


def selected(field: FieldType, paths: Sequence[Path], inside: Path = (), is_pooled: bool = False) -> Selected:
    """Only the fields at `paths`, in the order given. Raises ValueError if one isn't there."""
    if () in paths:
        return field, list(range(_width(field, is_pooled)))
    if isinstance(field, WrapperType):
        return _rewrapped(field, selected(field.inner, paths, inside, is_pooled=True))
    members = field.members
    wanted: dict[Any, list[Path]] = {}
    for key, *rest in paths:
        if isinstance(field.spec, tuple) and isinstance(key, int) and -len(members) <= key < len(members):
            key = list(members)[key]
        if key not in members:
            there = f"The fields there are {list(members)[:50]}" if members else "There is a single value there"
            raise ValueError(f"There is no {nests.field_name((*inside, key))}. {there}.")
        wanted.setdefault(key, []).append(tuple(rest))
    parts = {key: selected(members[key], rest, (*inside, key), is_pooled) for key, rest in wanted.items()}
    return _record_of(field, parts, is_pooled)


def edited(field: FieldType, edits: Edits, is_pooled: bool = False) -> Selected:
    """The type with some keys renamed or left out. Paths that it lacks are passed over."""
    if isinstance(field, WrapperType) and edits:
        return _rewrapped(field, edited(field.inner, edits, is_pooled=True))
    if not edits or not field.members:
        return field, list(range(_width(field, is_pooled)))
    inside: dict[Any, dict[Path, str | None]] = {}
    for (key, *rest), name in edits.items():
        if rest:
            inside.setdefault(key, {})[tuple(rest)] = name
    old_keys = {name: key for key in field.members if (name := edits.get((key,), key)) is not None}
    parts = {name: edited(field.members[key], inside.get(key, {}), is_pooled) for name, key in old_keys.items()}
    return _record_of(field, parts, is_pooled, old_keys)


def path_before(edits: Edits, path: Path) -> Path | None:
    """The path that some edits have turned into this one, or None if they can't have left such a field."""
    before: Path = ()
    for key in path:
        renamed = next((old for old, name in edits.items() if name == key and old[:-1] == before), None)
        if renamed is None and (*before, key) in edits:
            return None
        before = renamed or (*before, key)
    return before


def arranged(template: Any, parts: Sequence[Selected], is_declared: bool) -> Selected:
    """A nest that has the number of one of `parts` at each leaf, as a type."""
    items = nests.children(template)
    if items is None:
        return (NONE.declared(is_declared), []) if template is None else parts[template]
    members = {key: arranged(item, parts, is_declared) for key, item in items.items()}
    record = RecordType(template, {key: field for key, (field, _) in members.items()}, is_declared)
    return record, [number for key in record.keys for number in members[key][1]]


def changed_at(field: FieldType, path: Path, change: Callable[[FieldType], FieldType]) -> FieldType:
    """The type with `change` applied to the field at `path`, if it has one."""
    if not path:
        return change(field)
    if isinstance(field, WrapperType):
        return field.around(changed_at(field.inner, path, change))
    members = zip(field.keys, field.places, field.fields, strict=True)
    return field.with_fields([changed_at(f, path[1:], change) if path[0] in names else f for *names, f in members])


def branches(field: FieldType, path: Path = ()) -> Iterator[tuple[Path, FieldType]]:
    """Every field inside a type, each before those inside it, and otherwise in the order of the columns."""
    record = field.innermost()
    for key, member in zip(record.keys, record.fields, strict=True):
        yield (*path, key), member
        yield from branches(member, (*path, key))


def column_paths(field: FieldType, path: Path = (), is_pooled: bool = False) -> list[Path]:
    """For each column, the field that it belongs to."""
    if isinstance(field, WrapperType):
        return [path, *column_paths(field.inner, path, is_pooled=True)]
    if field.members:
        pairs = zip(field.places, field.fields, strict=True)
        return [found for place, member in pairs for found in column_paths(member, (*path, place), is_pooled)]
    return [path] * _width(field, is_pooled)


def hollowed(field: FieldType, kept: Collection[Path], path: Path = (), is_pooled: bool = False) -> Selected:
    """The same structure, in which every field whose path is not `kept` has no columns."""
    if path not in kept:
        return UNKNOWN, []
    if isinstance(field, WrapperType):
        return _rewrapped(field, hollowed(field.inner, kept, path, is_pooled=True))
    if field.members:
        triples = zip(field.keys, field.places, field.fields, strict=True)
        parts = {key: hollowed(member, kept, (*path, place), is_pooled) for key, place, member in triples}
        return _record_of(field, parts, is_pooled)
    return field, list(range(_width(field, is_pooled)))
