"""The options of a write: their checks before anything is touched, and what they inherit from stored data."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from snapshot_io._base.arguments import choice, flag, integer
from snapshot_io._base.errors import Problem, SpecError, UnsupportedOptionError
from snapshot_io._base.limits import MAX_TARGET_BLOCK_BYTES, MIB
from snapshot_io._catalog.labels import LABEL_NAMES, classes_in, joined_metadata
from snapshot_io._columns.nests import Path
from snapshot_io._formats.format import Format, Layout, SinkOptions
from snapshot_io._formats.registry import FORMATS
from snapshot_io._formats.table import Salvageable, Table
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.schema import Schema, checked_hints
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.snapshot import Snapshot, view_of

ProgressOption: TypeAlias = bool | Callable[[int], object] | None
MODES = ("create", "overwrite", "append", "resume")
_DEFAULT_SHARD_BYTES = 256 * MIB
_LARGEST_SHARD_BYTES = 2**62  # The manifest has 64 bits for it.


class _Default:
    """The value of an option that was left out, where None has a meaning of its own."""

    def __repr__(self) -> str:
        return "<the format's default>"


DEFAULT: Any = _Default()


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of a write."""

    format: Format
    mode: str
    layout: Layout  # As far as it was given or inherited.
    num_shards: int
    metadata_json: str  # What the user has given.
    schema: Schema | None
    hints: dict[Path, FieldType]
    users_hints: frozenset[Path]  # An importer or a copy may add others to `hints`, which can't be mistyped.
    widen: bool
    round_floats: bool
    threads: int | None
    progress: bool | Callable[[int], object]
    storage_options: dict[str, Any] | None

    @property
    def sink(self) -> SinkOptions:
        _, level, shard_bytes, _ = self.layout
        compression = self.layout.compression or next(iter(self.format.compressions))
        level = self.format.compressions[compression].default if level is None else level
        return SinkOptions(compression, level, shard_bytes or _DEFAULT_SHARD_BYTES, self.num_shards, self.metadata_json)

    @property
    def block_bytes(self) -> int | None:
        _, _, shard_bytes, block_bytes = self.layout
        if block_bytes is not None:
            return block_bytes
        if self.num_shards > 1:
            return min(self.num_shards, 8) * MIB
        return shard_bytes if shard_bytes is not None and shard_bytes < MIB else None

    def inheriting(self, stored: Layout) -> "Options":
        """These options, with a stored layout for what they leave open, as far as it goes with the rest."""
        compression, level, shard_bytes, block_bytes = self.layout
        if (levels := self.format.compressions.get(stored.compression or "")) is not None:
            if compression is None and (level is None or level in levels.allowed):
                compression = stored.compression
            if level is None and compression == stored.compression and stored.level in levels.allowed:
                level = stored.level
        if block_bytes is None and stored.block_bytes:
            block_bytes = min(stored.block_bytes, shard_bytes or stored.block_bytes, MAX_TARGET_BLOCK_BYTES)
        layout = Layout(compression, level, shard_bytes or stored.shard_bytes, block_bytes)
        return dataclasses.replace(self, layout=layout)


def options_among(arguments: Mapping[str, Any]) -> Options:
    """The checked options of a public function, from its `locals()`. Each such function lists them as parameters."""
    return check_options(**{name: arguments[name] for name in check_options.__kwdefaults__ or () if name in arguments})


def check_options(
    *,
    format: str = "columnar",
    compression: str | None = DEFAULT,
    level: int | None = None,
    spec: Any = None,
    hints: Mapping[Any, Any] | None = None,
    widen: bool = True,
    round_floats: bool = False,
    mode: str = "create",
    shard_bytes: int | None = None,
    block_bytes: int | None = None,
    num_shards: int = 1,
    metadata: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
) -> Options:
    chosen = FORMATS[choice("format", format, list(FORMATS))]
    mode = choice("mode", mode, MODES)
    if mode in ("append", "resume"):
        chosen.growing(mode)
    num_shards = integer("num_shards", num_shards, 1, 100_000)
    if num_shards != 1 and not chosen.deals_to_shards:
        what = f"In the {chosen.title} format shards end at a size, so their number can't be chosen."
        advice = 'Give shard_bytes, or use format="tensorflow".'
        raise ValueError(Problem(f"num_shards: {what}", advice, "Give --shard-bytes, or use --format tensorflow."))
    if progress is not None and not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress must be True or a function of the number of elements so far, not {progress!r}")
    if shard_bytes is not None:
        shard_bytes = min(integer("shard_bytes", shard_bytes, 1), _LARGEST_SHARD_BYTES)
    if block_bytes is not None:
        block_bytes = integer("block_bytes", block_bytes, 1, MAX_TARGET_BLOCK_BYTES)
    return Options(
        format=chosen,
        mode=mode,
        layout=Layout(*_compression(chosen, compression, level), shard_bytes, block_bytes),
        num_shards=num_shards,
        metadata_json=_metadata_json(metadata),
        schema=None if spec is None else Schema.declare(spec),
        hints=(hinted := _hints(hints, spec)),
        users_hints=frozenset(hinted),
        widen=flag("widen", widen),
        round_floats=flag("round_floats", round_floats),
        threads=None if threads is None else integer("threads", threads, 1),
        progress=progress or False,
        storage_options=storage_options,
    )


def _hints(hints: Any, spec: Any) -> dict[Path, FieldType]:
    checked = checked_hints(hints)
    if checked and spec is not None:
        raise ValueError("A spec gives every field, which leaves none for hints. Pass only one of the two.")
    return checked


def all_compressions() -> list[str]:
    return list(dict.fromkeys(name for format in FORMATS.values() for name in format.compressions))


def _compression(format: Format, name: Any, level: Any) -> tuple[str | None, int | None]:
    choices, is_given = list(format.compressions), name is not DEFAULT
    if not is_given:
        name = choices[0]
    elif name is None:
        name = "none"
    if isinstance(name, str) and name.lower() in set(all_compressions()) - set(choices):
        listed = ", ".join(map(repr, choices))
        raise UnsupportedOptionError(f"The {format.name} format has no {name}. Use one of {listed}.")
    name = choice("compression", name, choices)
    if level is not None:
        if not (allowed := format.compressions[name].allowed):
            raise ValueError(f"The compression {name!r} has no levels. Leave level out.")
        level = integer(f"level for {name}", level, allowed[0], allowed[-1])
    return name if is_given else None, level


def _metadata_json(metadata: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise TypeError(f"its keys must be str, as JSON would change others: {list(value)[:10]}")
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    try:
        return json.dumps(plain(metadata or {}))
    except (TypeError, RecursionError) as error:
        raise TypeError(f"metadata must be JSON-able: {error}") from None


class MetadataSources(NamedTuple):
    """The origins of a write's metadata. No key is ever erased, and one that the user gives wins."""

    given: dict[str, Any]
    source: Mapping[str, Any]  # Of the elements that are written.
    stored: dict[str, Any]  # Of the snapshot that is added to, or of the interrupted run.

    def joined(self, target: str, follows_others: bool) -> dict[str, Any]:
        """`follows_others` is for an append, which takes only class names from its source. A clash raises SpecError."""
        new = {**self.source, **self.given}
        for field, names in classes_in(self.source).items():
            with suppress(SpecError):  # Other names that the user gives rename the source's classes.
                new = joined_metadata({"given": new, "source": {LABEL_NAMES: {field: names}}})
        if follows_others:
            # The given names may be the stored ones passed again, and must not hide a clash with the source.
            joined_metadata({target: self.stored, "the source": self.source})
        classes = _only_classes(joined_metadata({target: self.stored, "this write": new}))
        return ({} if follows_others else new) | self.stored | self.given | classes


def classes_of(elements: object) -> dict[str, Any]:
    """The metadata that gives elements their meaning, if they are a snapshot's."""
    return _only_classes(view_of(elements).metadata()) if isinstance(elements, Snapshot) else {}


def _only_classes(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {LABEL_NAMES: classes} if (classes := classes_in(metadata)) else {}


def with_layout_of(sources: Iterable[Table | Salvageable], options: Options) -> Options:
    """The options of a rewrite. The sources have to agree on a compression, and for the rest the first decides."""
    nested = [source.stored_tables() if isinstance(source, ComposedTable) else [source] for source in sources]
    stored = [source for own in nested for source in own]
    layouts = list(map(options.format.layout_of, [source for source in stored if source.stated_length != 0] or stored))
    if len({layout.compression for layout in layouts} - {None}) > 1:
        options = options.inheriting(Layout(next(iter(options.format.compressions))))
    for layout in layouts:
        options = options.inheriting(layout)
    return options
