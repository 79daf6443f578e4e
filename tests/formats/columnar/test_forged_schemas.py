"""A schema with right checksums may still say anything, in the manifest or in a block."""

import json

import pytest

import snapshot_io as sio
from tests.support.elements import contents
from tests.support.forging import forge_block, write_record
from tests.support.native import read_record
from tests.support.untidy import HINTS, untidy

pytestmark = pytest.mark.slow

SCALAR = {"kind": "tensor", "dtype": "int64", "shape": []}
NODES = [
    None,
    SCALAR,
    SCALAR | {"dtype": "str"},
    SCALAR | {"dtype": "uuid"},
    SCALAR | {"dtype": "datetime64[s]"},
    SCALAR | {"dtype": "float16", "shape": None},
    SCALAR | {"shape": [3, 2**40]},
    SCALAR | {"kind": "sparse", "shape": None},
    {"kind": "unknown"},
    {"kind": "json"},
    {"kind": "list", "item": SCALAR},
    {"kind": "list", "item": None},
    {"kind": "nullable", "inner": SCALAR, "absent": True},
    {"kind": "tuple", "items": [SCALAR, SCALAR]},
    {"kind": "dict", "keys": [], "items": []},
]


def variants(node):
    """The node with one part of it replaced, in every way."""
    if isinstance(node, list):
        for number, item in enumerate(node):
            yield from ([*node[:number], other, *node[number + 1 :]] for other in variants(item))
    elif isinstance(node, dict):
        if "kind" in node:
            yield from NODES
            yield {"kind": "nullable", "inner": node, "absent": True}
            yield {"kind": "list", "item": node}
        for key, item in node.items():
            yield from (node | {key: other} for other in (*variants(item), None, True, [-1]))


def in_manifest(path, schema):
    record = read_record(path)
    record.manifest.schema = schema
    write_record(path, record)


def in_block(path, schema):
    def change(header, body):
        header.schema = schema
        return body

    forge_block(path, change)


@pytest.mark.parametrize("forge", [in_manifest, in_block])
@pytest.mark.parametrize("key", ["price", "boxes", "messages", "tiles", "graphs", "source", "amount", "args"])
def test_a_read_raises_only_snapshot_errors(path, key, forge):
    sio.write(path, [{key: element[key]} for element in untidy()[24:30]], hints=HINTS if key == "args" else None)
    files, refused = contents(path), 0
    for schema in variants(json.loads(read_record(path).manifest.schema)):
        forge(path, json.dumps(schema))
        for read in (list, lambda snap: snap[3], lambda snap: snap.to_numpy()):
            try:
                read(sio.open(path, threads=1))
            except sio.SnapshotError:
                refused += 1
        for name, data in files.items():
            (path / name).write_bytes(data)
    assert refused
