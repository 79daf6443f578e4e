"""The options of a write: their checks, what they inherit from stored data, and the report that `progress` asks for."""

import dataclasses
import inspect
import json
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypedDict, TypeVar, get_args

from snapshot_io._base.arguments import choice, flag, integer, listing_its_options
from snapshot_io._base.errors import Problem, SpecError, UnsupportedOptionError
from snapshot_io._base.limits import MAX_TARGET_BLOCK_BYTES, MIB
from snapshot_io._catalog.labels import LABEL_NAMES, classes_in, joined_metadata
from snapshot_io._columns.nests import Path
from snapshot_io._formats.format import Format, Layout, SinkOptions
from snapshot_io._formats.registry import FORMATS
from snapshot_io._formats.table import Salvageable, Table
from snapshot_io._ingest.hugging_face import classes_of_dataset
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.schema import Schema, checked_hints
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.snapshot import Snapshot, view_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_F = TypeVar("_F")
ProgressOption: TypeAlias = bool | Callable[[int], object] | None
MODES = ("create", "overwrite", "append", "resume")
_DEFAULT_SHARD_BYTES = 256 * MIB
_HELP_WIDTH = 116
_LARGEST_SHARD_BYTES = 2**62  # The manifest has 64 bits for it.


class _Default:
    """The value of an option that was left out, where None has a meaning of its own."""

    def __repr__(self) -> str:
        return "<the format's default>"


_DEFAULT: Any = _Default()


class _CommonOptions(TypedDict, total=False):
    """The options of every function that writes a snapshot, each with its type, its default and its help."""

    compression: Annotated[
        str | None,
        _DEFAULT,
        'For the columnar format "zstd", the default, or "none". For TensorFlow\'s "none", the default, "gzip", "zlib" '
        'or "snappy".',
    ]
    level: Annotated[int | None, None, "That of zstd, -7 to 22, or of gzip and zlib, 1 to 9. The default is 1."]
    spec: Annotated[
        Any, None, "An element's structure, with a spec such as a TensorSpec at each leaf. By default it is inferred."
    ]
    hints: Annotated[
        Mapping[Any, Any] | None,
        None,
        'The specs of some fields, by key or by a tuple of keys, such as `{"args": JsonSpec()}`. The rest is inferred.',
    ]
    widen: Annotated[
        bool, True, "Whether an inferred spec widens to take an element that doesn't fit it, such as a first None."
    ]
    round_floats: Annotated[bool, False, "Whether floats may round into a narrower type that `spec` or `hints` gives."]
    shard_bytes: Annotated[int | None, None, "The size at which a columnar shard file ends. The default is 256 MiB."]
    block_bytes: Annotated[int | None, None, "The size of the blocks that are encoded together. The default is 1 MiB."]
    metadata: Annotated[
        Mapping[str, Any] | None,
        None,
        "A dict of your own, which JSON must be able to hold. Its keys are added to any that are stored.",
    ]
    threads: Annotated[
        int | None, None, "How many threads compress. The default is the number of cores, at most 8, and 1 starts none."
    ]
    storage_options: Annotated[
        dict[str, Any] | None, None, 'Arguments for a URL\'s file system, such as `{"anon": True}`.'
    ]


class TransactionOptions(_CommonOptions, total=False):
    """The options of a write in parts."""

    mode: Annotated[
        str,
        "create",
        '"create" refuses an existing snapshot, "overwrite" replaces it, and "append" adds to it. "resume" continues '
        "an interrupted write. Those two keep the stored compression, level and sizes by default.",
    ]
    message: Annotated[str | None, None, "A text for the history of a columnar snapshot."]


class CacheOptions(_CommonOptions, total=False):
    """The options of a write from one process that always makes a new snapshot."""

    format: Annotated[str, "columnar", '"columnar", or "tensorflow" for files that `tf.data.Dataset.load` reads.']
    num_shards: Annotated[int, 1, "In the TensorFlow format, the number of shard files that elements are dealt to."]
    progress: Annotated[
        ProgressOption,
        False,
        "True for a progress bar, or a function that is called with the number of elements so far.",
    ]


class WriteOptions(TransactionOptions, CacheOptions, total=False):
    """All the options of a write."""


_DECLARED = {name: get_args(declared) for name, declared in WriteOptions.__annotations__.items()}


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of a write."""

    format: Format
    mode: str
    message: str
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
        shard_bytes = shard_bytes or _DEFAULT_SHARD_BYTES
        return SinkOptions(compression, level, shard_bytes, self.num_shards, self.metadata_json, self.threads != 1)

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


def taking_options(declared: type) -> Callable[[_F], _F]:
    """The decorator of a function or class that takes `**options`, which puts them in its signature and its docstring.

    An option that the docstring already explains keeps that text.
    """
    own = {name: get_args(hint) for name, hint in declared.__annotations__.items()}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default, _) in own.items()
    ]

    def decorate(target: Any) -> Any:
        before, raises, after = inspect.cleandoc(target.__doc__ or "").partition("\n\nRaises:")
        lines = [
            textwrap.fill(f"    {name}: {text}", _HELP_WIDTH, subsequent_indent=8 * " ")
            for name, (_, _, text) in own.items()
            if f"\n    {name}: " not in before
        ]
        target.__doc__ = "\n".join([before, *lines]) + raises + after
        function: Any = target.__init__ if inspect.isclass(target) else target
        signature = inspect.signature(function)
        function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *parameters])
        function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if name != "options"}
        if function is target:
            return listing_its_options(function)
        target.__init__ = listing_its_options(function)
        return target

    return decorate


def check_options(**given: "Unpack[WriteOptions]") -> Options:
    defaults = {name: default for name, (_, default, _) in _DECLARED.items()}
    options = SimpleNamespace(**{**defaults, **given})
    progress, shard_bytes, block_bytes = options.progress, options.shard_bytes, options.block_bytes
    chosen = FORMATS[choice("format", options.format, list(FORMATS))]
    mode = choice("mode", options.mode, MODES)
    if mode in ("append", "resume"):
        chosen.growing(mode)
    num_shards = integer("num_shards", options.num_shards, 1, 100_000)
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
        message=_message(options.message, chosen),
        layout=Layout(*_compression(chosen, options.compression, options.level), shard_bytes, block_bytes),
        num_shards=num_shards,
        metadata_json=_metadata_json(options.metadata),
        schema=None if options.spec is None else Schema.declare(options.spec),
        hints=(hinted := _hints(options.hints, options.spec)),
        users_hints=frozenset(hinted),
        widen=flag("widen", options.widen),
        round_floats=flag("round_floats", options.round_floats),
        threads=None if options.threads is None else integer("threads", options.threads, 1),
        progress=progress or False,
        storage_options=options.storage_options,
    )


def _message(message: Any, format: Format) -> str:
    if message is not None and not isinstance(message, str):
        raise TypeError(f"message must be a str, not {type(message).__name__}")
    if message:
        format.growing("keep a message, since it has no revisions")
    # A lone surrogate, as from a file's name, is no UTF-8.
    return (message or "").encode(errors="backslashreplace").decode()


def _hints(hints: Any, spec: Any) -> dict[Path, FieldType]:
    checked = checked_hints(hints)
    if checked and spec is not None:
        raise ValueError("A spec gives every field, which leaves none for hints. Pass only one of the two.")
    return checked


def all_compressions() -> list[str]:
    return list(dict.fromkeys(name for format in FORMATS.values() for name in format.compressions))


def _compression(format: Format, name: Any, level: Any) -> tuple[str | None, int | None]:
    choices, is_given = list(format.compressions), name is not _DEFAULT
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
    """The metadata that gives elements their meaning, if they are a snapshot's or a Hugging Face dataset's."""
    return (
        _only_classes(view_of(elements).metadata()) if isinstance(elements, Snapshot) else classes_of_dataset(elements)
    )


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


class Progress:
    """A report of how many elements are done, to a bar or to the user's function."""

    def __init__(
        self, wanted: bool | Callable[[int], object], label: str, done: int = 0, unit: str = "elements"
    ) -> None:
        self._callback = None if isinstance(wanted, bool) else wanted
        self._bar: Any = None
        if wanted is True:
            from tqdm.auto import tqdm

            # By default a bar starts a thread that outlives it.
            bar_type = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar_type(desc=label, initial=done, unit=f" {unit}", unit_scale=True)

    def expect(self, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total

    def report(self, done: int) -> None:
        if self._callback is not None:
            self._callback(done)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
