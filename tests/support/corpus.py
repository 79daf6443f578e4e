"""The snapshots that TensorFlow wrote. Each one's expected.json comes from the pipeline that was saved."""

import hashlib
import json
import tarfile
from pathlib import Path

import numpy as np

import snapshot_io as sio

CORPUS = Path(__file__).parents[1] / "data" / "tensorflow-corpus.tar.gz"

with tarfile.open(CORPUS) as _archive:
    CASES = sorted({name.removeprefix("./").split("/")[0] for name in _archive.getnames()} - {"."})


def as_expected(value):
    if isinstance(value, sio.Sparse):
        return {"sparse": list(map(as_expected, (value.indices, value.values, value.dense_shape)))}
    if isinstance(value, sio.Ragged):
        return {"ragged": list(map(as_expected, (value.values, value.row_splits)))}
    if isinstance(value, dict):
        return {"dict": {key: as_expected(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        items = list(map(as_expected, value))
        return (
            {"namedtuple": list(map(list, zip(value._fields, items, strict=True)))}
            if hasattr(value, "_fields")
            else {"tuple": items}
        )
    if value is None:
        return None
    array = np.array(value, object) if isinstance(value, bytes) else np.asarray(value)
    name, data = array.dtype.name, array.tobytes()
    if name == "object":
        name, data = "bytes", b"".join(len(item).to_bytes(4, "little") + item for item in array.flat)
    digest = ("hex", data.hex()) if len(data) <= 64 else ("sha256", hashlib.sha256(data).hexdigest())
    return dict([("dtype", name), ("shape", list(array.shape)), digest])


def checked_elements(corpus, case):
    """The elements of an undamaged case, once they are seen to be those that TensorFlow was given."""
    expected = json.loads((corpus / case / "expected.json").read_text())
    elements = list(iter(sio.open(corpus / case / "snapshot")))
    got = [json.dumps(as_expected(element), sort_keys=True) for element in elements]
    want = [json.dumps(element, sort_keys=True) for element in expected["elements"]]
    assert got == want if expected["ordered"] else sorted(got) == sorted(want)
    return elements
