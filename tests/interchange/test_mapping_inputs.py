"""CSV, text and arrays as the source of a map."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.interchange.lines import as_text
from tests.support.optional import need


def fill(folder, kind):
    for part in range(3):
        numbers = np.arange(500) + 500 * part
        if kind == "npy":
            np.save(folder / f"x-{part}.npy", numbers), np.save(folder / f"y-{part}.npy", np.ones((500, 2)))
        elif kind == "safetensors":
            need("safetensors.numpy").save_file({"x": numbers}, folder / f"{part}.safetensors")
        elif kind == "txt":
            (folder / f"{part}.txt").write_text("\n".join(map(str, numbers)))
        else:
            need("pyarrow")
            # Only the last row shows that the ids are text, the numbers floats, and this file's quotes bare.
            last = '007\t0.5\t"bare\n' * (part == 2)
            (folder / f"{part}.tsv").write_text("id\tx\tt\n" + "".join(f'{n}\t{n}\t"a"\n' for n in numbers) + last)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tsv", "txt", "npy", "safetensors"])
def test_any_number_of_processes_gives_what_convert_does(tmp_path, kind):
    (data := tmp_path / "data").mkdir()
    fill(data, kind)
    expected = sio.convert(data, tmp_path / "converted")
    for processes, batch_size in ((1, None), (2, 64)):
        snap = sio.map(data, tmp_path / str(processes), lambda x: x, processes=processes, batch_size=batch_size)
        assert snap.spec == expected.spec and as_text(snap) == as_text(expected)
