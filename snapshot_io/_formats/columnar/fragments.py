"""Fragments: the way that a manifest deletes elements, and adds, drops and renames fields, with no change to a shard.

A fragment is a run of shards that holds some fields of some consecutive elements. Its `Deletions` say which of its rows
to skip, and its `Fields` what its blocks' keys are called now. No two fragments hold the same field of one element, and
a field that none holds is absent. The shards after the last fragment hold whole elements, which were appended.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snapshot_io._base.errors import Malformed
from snapshot_io._catalog.deletions import NONE_DELETED, Deletions
from snapshot_io._catalog.metadata import FRAGMENTS, elements_in, length_of
from snapshot_io._columns.nests import Path
from snapshot_io._proto.snapshot_pb2 import Manifest, Shard, SnapshotMetadataRecord
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.selection import Edits, Selected, edited, path_before


class Fields:
    """The fields that a fragment holds.

    `edits` has the present name for some paths in its blocks, or None for a field that is dropped. So is any key at the
    top that has no entry.
    """

    def __init__(self, edits: Edits) -> None:
        kept = {path[0] for path, name in edits.items() if len(path) == 1 and name is not None}
        self.edits = {path: name for path, name in sorted(edits.items()) if path[0] in kept}
        self.names = [name for path, name in self.edits.items() if len(path) == 1 and name is not None]
        self.json = json.dumps([[*path, name] for path, name in self.edits.items()], separators=(",", ":"))

    @classmethod
    def named(cls, names: Iterable[str]) -> "Fields":
        return cls({(name,): name for name in names})

    @classmethod
    def from_json(cls, text: str) -> "Fields":
        try:
            edits = {tuple(path): name for *path, name in json.loads(text)}
            if not all(path and all(type(key) is str for key in (*path, name or "")) for path, name in edits.items()):
                raise ValueError
        except (ValueError, TypeError, RecursionError):
            raise Malformed("the fields of a fragment can't be read") from None
        return cls(edits)

    def shown(self, stored: FieldType) -> Selected:
        """What is left of the type of a block, under the present names."""
        if not stored.is_dict:
            raise Malformed("a block with some fields of its elements holds no dicts")
        return edited(stored, dict.fromkeys((key,) for key in stored.keys) | self.edits)

    def stored_path(self, path: Path) -> Path | None:
        return path_before(self.edits, path) if path[0] in self.names else None

    def then(self, later: Edits) -> "Fields":
        """These fields after further edits, whose paths have the present names."""
        stored = {own: name for path, name in later.items() if (own := self.stored_path(path)) is not None}
        return Fields({**self.edits, **stored})


class Fragment(NamedTuple):
    """Some shards, which hold some fields of the elements from `first` on. With no `fields`, they hold all."""

    shards: Sequence[Shard]
    first: int
    deleted: Deletions = NONE_DELETED
    fields: Fields | None = None

    @property
    def length(self) -> int:
        return elements_in(self.shards) - self.deleted.count

    @property
    def is_used(self) -> bool:
        """Those that aren't stay listed until a compaction, which has to know what their dictionaries were made of."""
        return self.length > 0 and (self.fields is None or bool(self.fields.names))


def fragments_in(record: SnapshotMetadataRecord) -> list[Fragment]:
    """With one for the appended shards, if there are any."""
    manifest, fragments, done = record.manifest, [], 0
    for stored in manifest.fragments:
        shards = manifest.shards[done : (done := done + stored.num_shards)]
        fields = Fields.from_json(stored.fields) if stored.fields else None
        fragment = Fragment(shards, stored.first_element, Deletions.stored_in(manifest, stored.deleted), fields)
        is_whole = len(shards) == stored.num_shards and fragment.deleted.end <= elements_in(shards)
        if not is_whole or fragment.length != stored.num_elements or fragment.first > record.num_elements:
            raise Malformed("a fragment doesn't fit its shards")
        fragments.append(fragment)
    if appended := manifest.shards[done:]:
        fragments.append(Fragment(appended, length_of(record) - elements_in(appended)))
    return fragments


def store_fragments(manifest: Manifest, fragments: Sequence[Fragment], gaps: Deletions) -> None:
    """Put them into a manifest that lists nothing yet. `gaps` are the numbers that no element has any more."""
    numbers: dict[bytes, int] = {b"": 0}

    def number_of(deleted: Deletions) -> int:
        if (key := deleted.runs.tobytes()) not in numbers:
            numbers[key] = len(numbers)
            manifest.deletions.add(runs=deleted.runs.tolist())
        return numbers[key]

    manifest.revision.gaps = number_of(gaps)
    joined: list[Fragment] = []
    for fragment in fragments:
        manifest.shards.extend(fragment.shards)
        if joined and _goes_on(joined[-1], fragment):
            joined[-1] = joined[-1]._replace(shards=[*joined[-1].shards, *fragment.shards])
        else:
            joined.append(fragment)
    *others, last = joined
    if last.fields is None and not last.deleted.count and last.first == max([0, *(f.first + f.length for f in others)]):
        joined = others
    for fragment in joined:
        manifest.fragments.add(
            num_shards=len(fragment.shards),
            first_element=fragment.first,
            num_elements=fragment.length,
            deleted=number_of(fragment.deleted),
            fields=fragment.fields.json if fragment.fields else "",
        )
    if manifest.fragments or manifest.deletions:
        manifest.features.to_read.append(FRAGMENTS)


def _goes_on(before: Fragment, after: Fragment) -> bool:
    has_same_fields = (before.fields and before.fields.json) == (after.fields and after.fields.json)
    return has_same_fields and not after.deleted.count and before.first + before.length == after.first
