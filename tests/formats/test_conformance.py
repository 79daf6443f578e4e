"""What every Table does. A new one adds a line or more to the cases."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.table import StoredTable
from snapshot_io._views.snapshot import view_of
from snapshot_io._views.view import View
from tests.support import corpus as tensorflows
from tests.support.elements import assert_same, exact, records, row_of
from tests.support.revised import REVISED_SAMPLE, expected_revisions
from tests.support.subclasses import concrete_subclasses
from tests.support.version_1001 import put_1001

ELEMENTS = [element | {"rows": sio.Ragged([element["id"]] * 3, [0, 1, 3])} for element in records(23)]
OURS = {
    "columnar": (ELEMENTS, {}),
    "columnar in shards": (ELEMENTS, {"block_bytes": 300, "shard_bytes": 700}),
    "columnar uncompressed": (ELEMENTS, {"block_bytes": 300, "compression": "none"}),
    "columnar empty": ([], {"spec": sio.TensorSpec((2,), "int8")}),
    **{
        f"tensorflow {compression} in {shards}": (
            ELEMENTS,
            {"format": "tensorflow", "compression": compression, "num_shards": shards, "block_bytes": 600},
        )
        for compression in ("none", "gzip", "zlib", "snappy")
        for shards in (1, 3)
    },
    "tensorflow empty": ([], {"format": "tensorflow", "spec": sio.TensorSpec((2,), "int8")}),
}
# Each version of TensorFlow, and each of its layouts.
THEIRS = [
    "tf1.15.5-legacy-gzip",
    "tf2.1.4-legacy-snappy-shards-threads2",
    "tf2.2.3-legacy-snappy-nonempty",
    "tf2.3.4-save-snappy-mod3",
    "tf2.8.4-snapshot-none-mod3",
    "tf2.21.0-save-five-shards",
    "tf2.21.0-save-checkpointed",
    "tf2.21.0-save-sparse",
    "tf2.21.0-save-empty",
    "tf2.21.0-distributed-snappy",
]


class Case(NamedTuple):
    path: Path
    elements: list

    def table(self):
        """One that has read nothing yet."""
        return view_of(sio.open(self.path)).table


@pytest.fixture(scope="module")
def case_named(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def make(name):
        if name == "columnar 1001":
            return Case(put_1001(folder / name, "thirty"), records(30))
        if name == "columnar revised":
            return Case(REVISED_SAMPLE, expected_revisions()[-1])
        if name not in OURS:
            return Case(corpus / name / "snapshot", tensorflows.checked_elements(corpus, name))
        elements, options = OURS[name]
        if not (folder / name).exists():
            sio.write(folder / name, elements, **options)
        return Case(folder / name, elements)

    return make


@pytest.fixture(scope="module", params=[*OURS, "columnar 1001", "columnar revised", *THEIRS])
def case(request, case_named):
    return case_named(request.param)


def all_columns(table):
    return list(range(len(table.outline.columns)))


def rows_of(chunk):
    assert [len(column) for column in chunk.columns] == [chunk.size] * len(chunk.columns)
    return [[exact(column[row]) for column in chunk.columns] for row in range(chunk.size)]


def one_by_one(table, columns):
    return [list(map(exact, table.read_one(position, columns))) for position in range(table.length())]


def test_every_stored_table_has_a_case(case_named):
    assert {type(case_named(name).table()) for name in [*OURS, "columnar revised", *THEIRS]} == concrete_subclasses(
        StoredTable
    )


def test_every_version_of_tensorflow_has_a_quick_case():
    assert {name.split("-")[0] for name in THEIRS} == {name.split("-")[0] for name in tensorflows.CASES}


def test_different_tables_have_different_fingerprints(case_named):
    assert len({case_named(name).table().fingerprint for name in [*OURS, *THEIRS]}) == len(OURS) + len(THEIRS)


def test_the_length_and_the_schema(case):
    table = case.table()
    assert table.stated_length in (None, len(case.elements))
    assert table.length() == table.info().num_elements == len(case.elements)
    assert table.outline.paths == table.schema().paths
    assert [column.dtype for column in table.outline.columns] == [column.dtype for column in table.schema().columns]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_view_gives_the_elements(case, threads):
    view = View.whole(case.table(), threads)
    assert_same(view.elements(), case.elements)
    assert_same(View.whole(case.table(), threads).in_order(view.order).elements(), case.elements)
    count = len(case.elements)
    batches = list(view.batches(4))
    assert len(batches) == len(range(0, count, 4))
    rows = [row_of(batches[i // 4], i % 4) for i in range(count)]
    # A batch has None for a key that is absent.
    assert_same(
        rows,
        [dict.fromkeys(row) | own if type(own) is dict else own for row, own in zip(rows, case.elements, strict=True)],
    )


def test_read_one_gives_the_element_at_each_position(case):
    view = View.whole(case.table(), 1)
    positions = [view.order.locate_one(index) for index in range(len(case.elements))]
    assert sorted(positions) == list(range(len(case.elements)))
    rows = [view.table.read_one(position, all_columns(view.table)) for position in positions]
    assert_same(map(view.projection.element, rows), case.elements)


def test_any_ranges_of_any_columns_agree_with_read_one(case):
    table, count = case.table(), len(case.elements)
    columns = all_columns(table)
    ranges = [(0, count), (count - 1, count), (1, count - 1), *pairwise(range(0, count, 5)), (0, 1)]
    ranges = [(start, stop) for start, stop in ranges if 0 <= start < stop <= count]
    whole = one_by_one(case.table(), columns)
    for wanted in (columns, columns[:1], columns[-1:]):
        expected = [[row[column] for column in wanted] for row in whole]
        for own in [ranges, sorted(set(ranges[3:])), *([one] for one in ranges)]:
            if own:
                assert rows_of(table.read(*np.array(own).T, wanted)) == [row for a, b in own for row in expected[a:b]]
        assert one_by_one(table, wanted) == expected


def test_a_pickled_table_is_the_same_before_and_after_a_read(case):
    table = case.table()
    for _ in range(2):
        copy = pickle.loads(pickle.dumps(table))
        assert copy.fingerprint == table.fingerprint == case.table().fingerprint
        assert_same(View.whole(copy, 1).elements(), case.elements)
        assert one_by_one(copy, all_columns(copy)) == one_by_one(table, all_columns(table))


def test_threads_share_a_table(case):
    table = case.table()
    columns = all_columns(table)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(one_by_one, [table] * 3, [columns] * 3))
    assert results == [one_by_one(case.table(), columns)] * 3


def test_changing_what_was_read_changes_no_later_read(case):
    table = case.table()
    columns = all_columns(table)
    before = one_by_one(table, columns)
    for position in range(table.length()):
        chunk = table.read(np.array([position]), np.array([position + 1]), columns)
        for array in [*table.read_one(position, columns), *chunk.columns]:
            if isinstance(array, np.ndarray):
                array[...] = np.ones((), array.dtype)
    assert one_by_one(table, columns) == before


def test_the_files_cover_the_table_and_the_blocks_each_file(case):
    table = case.table()
    placement = table.placement()
    files = placement.file_starts.tolist()
    assert (files[0], files[-1], files) == (0, len(case.elements), sorted(files))
    if placement.block_starts is not None:
        starts = placement.block_starts.tolist()
        assert (starts[0], starts[-1], starts) == (0, len(case.elements), sorted(starts))
        assert set(files) <= set(starts)
    for file, (start, stop) in enumerate(pairwise(files)):
        (blocks,) = table.blocks_in([file])
        starts = blocks.starts.tolist()
        assert (starts[0], starts[-1], starts) == (0, stop - start, sorted(starts))
        assert len(blocks.raw_bytes(np.arange(len(starts) - 1))) == len(starts) - 1
