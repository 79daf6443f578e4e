"""Write tests/data/released, with a checkout of commit b34acd6 first on the path.

    cd CHECKOUT_OF_B34ACD6 && PYTHONPATH=. python PATH/TO/tests/released/record.py

The files were written once, and a failing test is never a reason to write them again.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import observe
import tensorflow as tf
from snapshot_io._writer.options import check_options

import snapshot_io as sio
import snapshot_io.ray
import snapshot_io.torch


def padded(count, size):
    return ({"id": i, "padding": np.zeros(size(i), np.uint8)} for i in range(count))


def write_snapshots(folder):
    """The padding gives elements the size that decides a shuffle, and compresses to next to nothing."""
    sio.write(folder / "small-blocks", padded(3001, lambda i: 10), block_bytes=1000, shard_bytes=20_000)
    sio.write(folder / "two-blocks", padded(101, lambda i: 10), block_bytes=1000)
    sio.write(folder / "default-blocks", padded(2503, lambda i: 16_000 + i % 700))
    sio.write(folder / "large-blocks", padded(1201, lambda i: 40_000), block_bytes=7 * observe.MIB)
    sio.write(folder / "uneven-elements", padded(2000, lambda i: 3 * observe.MIB if i % 250 == 7 else i))
    for count in (700, 30, 900):
        start = len(sio.open(folder / "appended")) if count != 700 else 0
        elements = (element | {"id": start + element["id"]} for element in padded(count, lambda i: 5000))
        sio.write(folder / "appended", elements, mode="append", block_bytes=count * 1000)
    for shards in (1, 3):
        options = {"format": "tensorflow", "compression": "gzip", "level": 9, "num_shards": shards}
        sio.write(folder / f"our-tensorflow-{shards}", padded(1501, lambda i: 6000 + i), **options)
    dataset = tf.data.Dataset.range(1501).map(lambda i: {"id": i, "padding": tf.zeros([6000 + i], tf.uint8)})
    dataset.save(str(folder / "tensorflow-save"), compression="GZIP")
    dataset.save(
        str(folder / "tensorflow-save-three-shards"), compression="GZIP", shard_func=lambda e: e["id"] // 2 % 7 % 3
    )


def trainings(folder):
    found = {}
    for name, (snapshot, view, options, layouts) in observe.TRAININGS.items():
        snap, state, found[name] = observe.VIEWS[view](sio.open(folder / snapshot)), None, []
        for layout in layouts:
            results = [observe.train(snap, options, layout, rank, state, False) for rank in range(layout[0])]
            found[name].append({"state before": state, "batches": [batches for batches, _ in results]})
            state = results[-1][1]
    return found


def main():
    observe.RECORDS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch:
        folder, scratch = Path(stored), Path(scratch)
        write_snapshots(folder)
        with tarfile.open(observe.RECORDS / "snapshots.tar.gz", "w:gz") as archive:
            for path in sorted(folder.iterdir()):
                archive.add(path, path.name)
        orders = {
            path.name: {name: observe.order_of(view(sio.open(path))) for name, view in observe.VIEWS.items()}
            for path in sorted(folder.iterdir())
        }
        objects = observe.received_objects(scratch) | observe.torch_objects(scratch)
        signatures = {
            "modules": {m.__name__: observe.exports(m) for m in (sio, snapshot_io.torch, snapshot_io.ray)},
            "objects": {name: observe.members(value) for name, value in objects.items()},
            "writer options": observe.parameters(check_options)[:-1],
            "command line": observe.command_line(),
        }
        for name, value in {"orders": orders, "signatures": signatures, "trainings": trainings(folder)}.items():
            lines = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
            (observe.RECORDS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
