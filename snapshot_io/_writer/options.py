"""The options of a write, checked before anything is touched."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from snapshot_io._arguments import choice, integer
from snapshot_io._errors import UnsupportedError
from snapshot_io._formats.interface import SinkOptions
from snapshot_io._limits import MAX_TARGET_BLOCK_BYTES, MIB
from snapshot_io._values.schema import Schema

MODES = ("create", "overwrite", "append", "resume")
# For each format its compressions, the default first, with their default and allowed levels.
COMPRESSIONS: dict[str, dict[str, tuple[int, range]]] = {
    "columnar": {"zstd": (1, range(-7, 23)), "none": (0, range(0))},
    "tensorflow": {
        "none": (0, range(0)),
        "gzip": (1, range(1, 10)),
        "zlib": (1, range(1, 10)),
        "snappy": (0, range(0)),
    },
}
DEFAULT_SHARD_BYTES = 256 * MIB


class _Default:
    def __repr__(self) -> str:
        return "<the format's default>"


DEFAULT: Any = _Default()


class UnsupportedOptionError(UnsupportedError, ValueError):
    """An option that only the other format has."""


@dataclass(frozen=True)
class Options:
    format: str
    mode: str
    sink: SinkOptions
    schema: Schema | None
    block_bytes: int | None
    threads: int | None
    progress: bool | Callable[[int], object]
    storage_options: dict[str, Any] | None
    compression_given: bool
    metadata_given: bool


def check_options(
    *,
    format: str = "columnar",
    compression: str | None = DEFAULT,
    level: int | None = None,
    spec: Any = None,
    mode: str = "create",
    shard_bytes: int | None = None,
    block_bytes: int | None = None,
    num_shards: int = 1,
    metadata: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: bool | Callable[[int], object] | None = False,
    storage_options: dict[str, Any] | None = None,
    **unknown: Any,
) -> Options:
    if unknown:
        known = ", ".join(check_options.__kwdefaults__ or ())
        raise TypeError(f"There is no option {next(iter(unknown))!r}. The options are {known}.")
    format, mode = choice("format", format, list(COMPRESSIONS)), choice("mode", mode, MODES)
    if format == "tensorflow" and mode in ("append", "resume"):
        raise UnsupportedOptionError(
            f"The TensorFlow format can't {mode}. Write the columnar format, and `convert` it once it is complete."
        )
    num_shards = integer("num_shards", num_shards, 1, 100_000)
    if format == "columnar" and num_shards != 1:
        raise ValueError('num_shards is for format="tensorflow". Columnar shards end at shard_bytes.')
    if progress is not None and not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress must be True or a function of the number of elements so far, not {progress!r}")
    shard_bytes = DEFAULT_SHARD_BYTES if shard_bytes is None else integer("shard_bytes", shard_bytes, 1)
    if block_bytes is not None:
        block_bytes = integer("block_bytes", block_bytes, 1, MAX_TARGET_BLOCK_BYTES)
    elif format == "tensorflow" and num_shards > 1:
        block_bytes = min(num_shards, 8) * MIB
    elif shard_bytes < MIB:
        block_bytes = shard_bytes
    return Options(
        format=format,
        mode=mode,
        sink=SinkOptions(*_compression(format, compression, level), shard_bytes, num_shards, _metadata_json(metadata)),
        schema=None if spec is None else Schema.declare(spec),
        block_bytes=block_bytes,
        threads=None if threads is None else integer("threads", threads, 1),
        progress=progress or False,
        storage_options=storage_options,
        compression_given=compression is not DEFAULT,
        metadata_given=metadata is not None,
    )


def _compression(format: str, compression: Any, level: Any) -> tuple[str, int]:
    choices = COMPRESSIONS[format]
    name = next(iter(choices)) if compression is DEFAULT else "none" if compression is None else compression
    if isinstance(name, str) and name.lower() not in choices and any(name.lower() in c for c in COMPRESSIONS.values()):
        raise UnsupportedOptionError(f"The {format} format has no {name}. Use one of {', '.join(map(repr, choices))}.")
    name = choice("compression", name, list(choices))
    default, levels = choices[name]
    if level is not None and not levels:
        raise ValueError(f"The compression {name!r} has no levels. Leave level out.")
    return name, default if level is None else integer(f"level for {name}", level, levels[0], levels[-1])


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
