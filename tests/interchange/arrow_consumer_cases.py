"""polars and DuckDB. DuckDB may try to fetch an extension, so test_arrow_out.py runs these without a network."""

import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pytest

import snapshot_io as sio
from tests.support.elements import flip, noise, shard_files
from tests.support.every_kind import EVERY_KIND, HINTS


def test_every_kind(path):
    snap = sio.write(path, EVERY_KIND, hints=HINTS)
    frame = pl.DataFrame(snap)
    assert frame.columns == list(EVERY_KIND[0])
    assert frame["image"].to_numpy().shape == (3, 2, 2)
    assert frame["chat"].to_list() == [element["chat"] for element in EVERY_KIND]
    rows = duckdb.sql("select count, price, chat, args->>'$.a[1]', image[1][2] from snap order by id").fetchall()
    assert rows == [(e["count"], e["price"], e["chat"], "b" if not e["id"] else None, e["id"]) for e in EVERY_KIND]


def test_views(tmp_path):
    whole = sio.write(tmp_path / "a", ({"id": i, "ids": np.arange(i % 4 + 1)} for i in range(50_000)))
    others = [sio.write(tmp_path / str(n), elements) for n, elements in enumerate([[], [1], [(1, 2j)], [None]])]
    for snap in (whole, whole[:0], whole.shuffle(0), sio.mix([whole, whole], [1, 2]), whole.pack("ids", 8), *others):
        assert duckdb.sql("select count(*) from snap").fetchall() == [(len(snap),)]
        assert len(pl.DataFrame(snap)) == len(snap)
    assert duckdb.sql("select sum(a.id) from whole a join whole b using (id)").fetchall() == [(sum(range(50_000)),)]
    assert duckdb.sql("select id from whole where id % 10000 = 7 limit 2").fetchall() == [(7,), (10_007,)]


def test_a_query_as_a_source(tmp_path):
    snap = sio.write(tmp_path / "a", ({"id": i} for i in range(40_000)))
    query = duckdb.sql("select id, id::varchar as text, if(id < 39999, 1.5, null) as x from snap")
    copy = sio.write(tmp_path / "b", query)
    assert len(copy) == len(snap) and copy[-1] == {"id": 39_999, "text": "39999", "x": None}


def test_damage(path):
    sio.write(path, noise(300), block_bytes=20_000)
    flip(shard_files(path)[0], 150_000)
    snap = sio.open(path)
    with pytest.raises(duckdb.Error, match="is damaged at offset"):
        duckdb.sql("select * from snap").fetchall()
    with pytest.raises(Exception, match="is damaged at offset"):
        pl.DataFrame(snap)


@pytest.mark.parametrize("query", ["sql('from snap limit 1').fetchall()", "execute('from snap').fetchone()"])
def test_stopping_early_and_exiting(path, query):
    sio.write(path, noise(30_000))
    program = f"import sys, duckdb, snapshot_io; snap = snapshot_io.open(sys.argv[1]); duckdb.{query}"
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
