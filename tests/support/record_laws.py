"""What must hold for any records. Each law takes a folder, a source of chance and the elements."""

import pickle
import re
import shutil
import uuid

import numpy as np

import snapshot_io as sio
from snapshot_io._columns.batches import ListBatch, rows_of
from snapshot_io._views.snapshot import view_of
from tests.support.record_model import (
    can_join,
    has_array_without_rows,
    has_empty_array,
    has_mixed_list,
    has_tuple_in_list,
    plains,
)
from tests.support.record_strategies import random_cuts


def fresh(folder):
    return folder / uuid.uuid4().hex


def at_once(path, runs, **options):
    return sio.write(path, [element for run in runs for element in run], threads=1, **options)


def in_blocks(path, runs, **options):
    return at_once(path, runs, block_bytes=1, **options)


def in_shards(path, runs, **options):
    return at_once(path, runs, block_bytes=40, shard_bytes=1, **options)


def in_appends(path, runs, **options):
    for run in runs:
        snap = sio.write(path, run, mode="append", threads=1, **options)
    return snap


def in_resumes(path, runs, **options):
    for run in runs:
        with sio.Writer(path, mode="resume", widen=True, threads=1, **options) as writer:
            for element in run:
                writer.write(element)
            writer.checkpoint()
            writer.abort()
    return sio.Writer(path, mode="resume", **options).close()


def in_lists(path, runs, **options):
    with sio.Writer(path, widen=True, threads=1, **options) as writer:
        for run in runs:
            writer.write_batch(run)
    return writer.close()


def in_parts(path, runs, **options):
    with sio.begin(path, **options) as transaction:
        return transaction.commit([pickle.loads(pickle.dumps(transaction.write_part(run))) for run in runs])


def _apart(path, runs, **options):
    return [sio.write(fresh(path.parent), run, threads=1, **options) for run in runs]


def in_merged_files(path, runs, **options):
    return sio.merge(_apart(path, runs, **options), path, threads=1)


def in_merged_views(path, runs, **options):
    return sio.merge(_apart(path, runs, **options), path, threads=1, block_bytes=50)


ONE_AFTER_ANOTHER = [in_blocks, in_shards, in_appends, in_resumes, in_lists]
SIDE_BY_SIDE = [in_parts, in_merged_files, in_merged_views]


def written(way, folder, runs, **options):
    """The snapshot, or None if the elements are refused."""
    try:
        return way(fresh(folder), runs, **options)
    except sio.SpecError:
        return None


def accepted_part(folder, elements, **options):
    """The path of a snapshot in small blocks, and those of the elements that it has taken."""
    path, taken = fresh(folder), []
    with sio.Writer(path, **{"widen": True, "block_bytes": 30, "threads": 1} | options) as writer:
        for element in elements:
            try:
                writer.write(element)
                taken.append(element)
            except sio.SpecError:
                pass
    return path, taken


def _inside(spec):
    return spec.item if isinstance(spec, sio.ListSpec) else spec.inner


def outline(spec, leaf):
    """A spec with `leaf(spec)` for that of each array."""
    if isinstance(spec, dict):
        return {key: outline(item, leaf) for key, item in spec.items()}
    if isinstance(spec, tuple):
        return tuple(outline(item, leaf) for item in spec)
    if isinstance(spec, sio.ListSpec | sio.NullableSpec):
        return type(spec), outline(_inside(spec), leaf)
    return leaf(spec) if hasattr(spec, "dtype") else spec


def _assert_same_spec(snap, whole, elements, how):
    # The axes of an array with no rows count until its field becomes a list, but not after that.
    shapes_count = not ("ListSpec" in repr(whole.spec) and any(map(has_array_without_rows, elements)))
    # Nor does an empty array's dtype. And tuples in a list share one dtype for as long as they make an array.
    is_loose = any(has_empty_array(element) or has_tuple_in_list(element) for element in elements)
    dtypes_count = not ("ListSpec" in repr(whole.spec) and is_loose)

    def leaf(spec):
        return (
            type(spec),
            shapes_count and spec.shape,
            dtypes_count and (str(spec.dtype), getattr(spec, "row_splits_dtype", 0)),
        )

    assert outline(snap.spec, leaf) == outline(whole.spec, leaf), f"{how}: another spec"


def _assert_like(snap, whole, elements, how):
    assert (snap is None) == (whole is None), f"{how}: accepted only one way"
    if snap is not None:
        assert plains(snap) == plains(elements), f"{how}: other values"


def cuts_change_nothing(folder, random, elements, **options):
    whole, runs = written(at_once, folder, [elements], **options), random_cuts(random, elements)
    _assert_like(whole, whole, elements, "at once")
    for way in random.sample(ONE_AFTER_ANOTHER, 2):
        snap = written(way, folder, runs, **options)
        _assert_like(snap, whole, elements, way.__name__)
        assert whole is None or snap.spec == whole.spec, f"{way.__name__}: another spec"
    for way in random.sample(SIDE_BY_SIDE, 2):
        snap = written(way, folder, runs, **options)
        _assert_like(snap, whole, elements, way.__name__)
        if whole is not None:
            _assert_same_spec(snap, whole, elements, way.__name__)


def order_changes_nothing(folder, random, elements, **options):
    whole = written(at_once, folder, [elements], **options)
    for others in (elements[::-1], random.sample(elements, len(elements))):
        snap = written(in_blocks, folder, [others], **options)
        _assert_like(snap, whole, others, "reordered")
        if whole is not None:
            _assert_same_spec(snap, whole, elements, "reordered")


def only_what_cannot_join_is_skipped(folder, random, elements):
    path, taken = accepted_part(folder, elements)
    assert plains(sio.open(path)) == plains(taken)
    assert sio.open(path).spec == at_once(fresh(folder), [taken]).spec, "a refused element has left a trace"
    if not any(map(has_tuple_in_list, elements)):
        expected = []
        for element in elements:
            expected += [element] if can_join([*expected, element]) else []
        assert list(map(id, taken)) == list(map(id, expected)), "the model takes other elements"


def _has_columns(snap):
    return bool(view_of(snap).projection.schema.columns)


def _containers(batch):
    if isinstance(batch, dict | tuple):
        members = batch.values() if isinstance(batch, dict) else batch
        return [found for member in members for found in _containers(member)]
    if isinstance(batch, sio.Nullable | ListBatch):
        return [batch, *_containers(batch.values)]
    return []


def _leaves(nest):
    if isinstance(nest, dict | tuple):
        return [leaf for member in (nest.values() if isinstance(nest, dict) else nest) for leaf in _leaves(member)]
    return [] if nest is None else [nest]


def _assert_containers_agree(batch):
    for container in _containers(batch):
        rows = plains(container)
        assert plains(container[i] for i in range(len(container))) == rows
        assert plains(container[::-1]) == plains(container[np.arange(len(container))[::-1]]) == rows[::-1]
        assert all(listed is None for listed, row in zip(container.to_list(), rows, strict=True) if row is None)
        try:
            padded = container.to_padded()
        except ValueError as error:
            assert "different ranks" in str(error)
        else:
            assert all(isinstance(leaf, np.ndarray) and len(leaf) == len(rows) for leaf in _leaves(padded))


def every_read_agrees(folder, random, elements, **options):
    path, taken = accepted_part(folder, elements, **options)
    snap, expected, count = sio.open(path, threads=1), plains(taken), len(taken)
    assert plains(snap) == plains(snap[i] for i in range(count)) == expected
    assert plains(pickle.loads(pickle.dumps(snap[::-2]))) == expected[::-2]
    positions = at_once(fresh(folder), [range(count)]).shuffle(3, uniform=True)
    assert plains(snap.shuffle(3, uniform=True)) == [expected[i] for i in positions]
    indices = random.choices(range(count), k=4) if count else []
    assert plains(rows_of(snap.take(indices), len(indices))) == [expected[i] for i in indices]
    size = random.randint(1, 4)
    for start, batch in zip(range(0, count, size), snap.batches(size), strict=True):
        assert plains(rows_of(batch, min(size, count - start))) == expected[start : start + size]
        _assert_containers_agree(batch)
    _assert_containers_agree(snap.take([]))
    assert not sio.verify(path, threads=1).problems


def _paths_in(spec, path=()):
    while isinstance(spec, sio.ListSpec | sio.NullableSpec):
        spec = _inside(spec)
    members = spec.items() if isinstance(spec, dict) else enumerate(spec) if isinstance(spec, tuple) else ()
    return [found for key, member in members for found in [(*path, key), *_paths_in(member, (*path, key))]]


def _selected(value, paths):
    if () in paths or value is None:
        return value
    if isinstance(value, list):
        return [_selected(item, paths) for item in value]
    rests = {key: [path[1:] for path in paths if path[0] == key] for key, *_ in paths}
    if isinstance(value, dict):
        return {key: _selected(value[key], rest) for key, rest in rests.items() if key in value}
    return tuple(_selected(value[key], rest) for key, rest in rests.items())


def select_gives_the_parts(folder, random, elements):
    snap = sio.open(accepted_part(folder, elements, block_bytes=1)[0], threads=1)
    known = _paths_in(snap.spec)
    for _ in range(3 if known else 0):
        paths = random.choices(known, k=random.randint(1, 2))
        view, expected = snap.select(*paths), plains(_selected(element, paths) for element in snap)
        assert plains(view) == plains(view[i] for i in range(len(view))) == expected
        assert plains(rows_of(pickle.loads(pickle.dumps(view)).to_numpy(), len(view))) == expected
    if known:
        assert plains(sio.convert(view, fresh(folder), threads=1)) == expected


def copies_are_equal(folder, random, elements, **options):
    path, taken = accepted_part(folder, elements, shard_bytes=random.choice([1, 10**6]), **options)
    snap, expected = sio.open(path, threads=1), plains(taken)
    copy = sio.convert(snap, fresh(folder), threads=1)
    assert plains(copy) == expected
    assert copy.spec == snap.spec, "convert: another spec"
    bare = shutil.copytree(path, fresh(folder))
    for file in bare.rglob("*.metadata"):
        file.unlink()
    for source in (path, bare) if taken else ():
        assert sio.recover(source, target := fresh(folder), threads=1).num_elements == len(taken)
        assert plains(sio.open(target)) == expected
        assert sio.open(target).spec == snap.spec, "recover: another spec"
    if not any(has_tuple_in_list(element) or has_mixed_list(element) for element in taken):
        assert plains(at_once(fresh(folder), [taken], spec=snap.spec)) == expected
    assert plains(at_once(fresh(folder), [snap], spec=snap.spec)) == expected


def batches_can_be_written(folder, random, elements, **options):
    path, taken = accepted_part(folder, elements, **options)
    snap = sio.open(path, threads=1)
    if not _has_columns(snap):
        return  # Such a batch has no length.
    ways = [{"widen": True} | options, {"spec": snap.spec}]
    shapes = []
    outline(snap.spec, lambda leaf: shapes.append(leaf.shape))
    if None not in shapes:
        ways.append({"widen": False} | options)
    for way in ways:
        with sio.Writer(fresh(folder), threads=1, **way) as writer:
            for batch in snap.batches(random.randint(1, 3)):
                writer.write_batch(batch)
        assert plains(writer.close()) == plains(taken), f"{list(way)}: other values"
    with sio.Writer(path, mode="append", threads=1, **options) as writer:
        for batch in snap.batches(random.randint(1, 3)):
            writer.write_batch(batch)
    longer = sio.write(path, taken, mode="append", threads=1, **options)
    assert plains(longer) == plains(taken * 3)
    assert longer.spec == snap.spec, "append: another spec"


def _spec_at(spec, path):
    for key in path:
        while isinstance(spec, sio.ListSpec | sio.NullableSpec):
            spec = _inside(spec)
        spec = spec[key]
    return spec


def hints_bind(folder, random, elements):
    """The hint is what some of the elements have at a path, so that others may not fit it."""
    some = sio.open(accepted_part(folder, elements[: random.randint(1, 7)])[0]).spec
    if not (paths := _paths_in(some)):
        return
    path = random.choice(paths)
    hints = {path: sio.JsonSpec() if random.random() < 0.2 else _spec_at(some, path)}
    if "-0.0" in repr(plains(elements)) and re.search("int|bool", repr(hints)):
        return  # Integers that were asked for take it as 0.
    snap = sio.open(accepted_part(folder, elements, hints=hints)[0])
    if path in _paths_in(snap.spec):
        assert _spec_at(snap.spec, path) in (hints[path], sio.NullableSpec(sio.JsonSpec()))
    laws = [cuts_change_nothing, order_changes_nothing, every_read_agrees, copies_are_equal, batches_can_be_written]
    random.choice(laws)(folder, random, elements, hints=hints)


LAWS = [
    cuts_change_nothing,
    order_changes_nothing,
    only_what_cannot_join_is_skipped,
    every_read_agrees,
    select_gives_the_parts,
    copies_are_equal,
    batches_can_be_written,
    hints_bind,
]
