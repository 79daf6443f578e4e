"""What a notebook shows of a snapshot."""

import base64
import io
import sys
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import snapshot_io as sio
from tests.support.elements import flip, noise, shard_files
from tests.support.untidy import untidy

TAGS = {"div", "b", "span", "table", "thead", "tbody", "tr", "th", "td", "br", "details", "summary", "small"}
PICTURE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


class Page(HTMLParser):
    """`rows` has the text of the first table's cells, and `images` the decoded thumbnails."""

    def __init__(self, snap):
        super().__init__()
        self.html, self.text, self.rows, self.images = snap._repr_html_(), "", [], []
        self._in_table = self._is_past_table = False
        self.html.encode()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS | {"figure", "img"} and {name for name, _ in attributes} <= {"style", "class", "src", "alt"}
        self._is_past_table |= tag == "details"
        if tag == "img":
            kind, data = dict(attributes)["src"].split(",")
            assert kind in ("data:image/png;base64", "data:image/jpeg;base64")
            self.images.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))))
        elif tag == "tr" and not self._is_past_table:
            self.rows.append([])
        elif tag in ("td", "th") and not self._is_past_table:
            self._in_table = True
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_table &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_table:
            self.rows[-1][-1] += data


def file_of(pixels, format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def test_fields_and_first_elements(path, format):
    snap = sio.write(path, ({"text": f"t{i}", "meta": {"id": i}} for i in range(1200)), format=format)
    page = Page(snap)
    assert page.rows == [["", "textstr", "meta/idint64"], *([str(i), f"t{i}", str(i)] for i in range(5))]
    assert "1,200 elements" in page.text


def test_every_view_shows_its_own_elements(tmp_path):
    snap = sio.write(tmp_path / "a", ({"id": i, "ids": [i] * 3} for i in range(50)))
    more = sio.write(tmp_path / "b", ({"x": -i} for i in range(50)))
    views = [snap[48:], snap[:0], snap.shuffle(1), snap.split([0.5, 0.5], key="id")[1], snap.select("id")[[7, 7]]]
    for view in [*views, sio.zip(snap, more), sio.mix([snap, snap[::-1]], [1, 1]), sio.concat([snap[:2], snap])]:
        assert [row[1] for row in Page(view).rows[1:]] == [str(element["id"]) for element in view[:5]]
    assert Page(snap.pack("ids", 4)).rows[1][1] == "int64[4] [0, 0, 0, 1]"
    assert Page(sio.concat([snap[:1], more])).rows[2] == ["1", "", "", "0"]


def test_arrays_that_look_like_images(path):
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8) % 16
    element = {"hwc": PICTURE, "chw": (PICTURE.transpose(2, 0, 1) / 255).astype(np.float32), "grey": grey}
    others = {"boxes": np.ones((9, 4)), "ids": np.ones((9, 9), int), "weights": -np.ones((9, 9))}
    others |= {"nan": np.full((9, 9, 3), np.nan), "huge": np.full((200, 200, 3), 1e308)}
    large = {"large": np.full((600, 300, 3), 0.2, ml_dtypes.bfloat16)}
    hwc, chw, stretched, shrunk = Page(sio.write(path, [element | others | large])).images
    assert (hwc == PICTURE).all() and (chw == PICTURE).all() and (stretched == 17 * grey).all()
    assert shrunk.shape == (96, 48, 3) and (shrunk == 51).all()


def test_a_single_dark_grey_is_not_shown_as_white(path):
    images = Page(sio.write(path, [np.full((8, 8), grey, np.uint8) for grey in (0, 1, 200)])).images
    assert [np.unique(image).tolist() for image in images] == [[0], [1], [200]]


def test_image_files_also_inside_lists_and_nullables(path):
    png, jpeg = file_of(PICTURE, "PNG"), file_of(np.full((400, 800, 3), 200, np.uint8), "JPEG")
    first = {"one": png, "maybe": jpeg, "array": [png] * 6, "list": [{"a": png}, None], "stack": [PICTURE] * 2}
    page = Page(sio.write(path, [first, {"one": png[:60], "maybe": None}]))
    assert [image.shape[:2] for image in page.images] == [(20, 30), (48, 96), *[(20, 30)] * 7]
    assert (page.images[0][..., :3] == PICTURE).all()
    assert "and 2 more" in page.rows[1][3] and page.rows[2][1:3] == ["PNG, 60 B", "None"]


def test_without_pillow_small_files_are_shown_as_they_are(path, monkeypatch):
    small, large = file_of(PICTURE, "PNG"), file_of(PICTURE, "PNG") + bytes(300_000)
    snap = sio.write(path, [(small, large, PICTURE)])
    monkeypatch.setitem(sys.modules, "PIL", None)
    html = snap._repr_html_()
    assert html.count("<img") == 2 and base64.b64encode(small).decode() + '"' in html
    assert "Without Pillow" in html


def test_stored_text_is_only_text(tmp_path):
    evil = "\"'><script>alert(1)</script>\u202e\ud800"
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
    key = evil[:-1]
    element = {key: evil, "list": [{key: evil}, None], "array": [evil], "json": {key: key}, "svg": svg}
    folder = tmp_path / "&lt;b"
    page = Page(sio.write(folder, [element], hints={"json": sio.JsonSpec()}, metadata={key: key}))
    assert page.rows[1][1] == "\"'><script>alert(1)</script>\\u202e\\ud800"
    assert "&lt;b" in page.text and page.text.count("<script>") >= 9
    assert not page.images and page.text.replace("\xa0", "").isprintable()


def test_the_size_is_bounded(tmp_path):
    wide = {f"key{i}" + "k" * 500: "<" * 5000 for i in range(300)}
    page = Page(sio.write(tmp_path / "wide", [wide] * 6, metadata={"m": "m" * 100_000}))
    assert len(page.html) < 150_000 and "20 of 300 fields" in page.text
    deep = [[[{"a": "x" * 999, "b": None}] * 9] * 9] * 9
    assert len(Page(sio.write(tmp_path / "deep", [deep] * 6)).html) < 25_000
    pictures = np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3), np.uint8)
    page = Page(sio.write(tmp_path / "pictures", [dict.fromkeys("abcd", pictures)] * 5))
    assert page.images and len(page.html) < 900_000


def test_very_large_elements_are_not_read(path, monkeypatch):
    monkeypatch.setattr("snapshot_io._display.notebook._MAX_READ_BYTES", 2500)
    snap = sio.write(path, [{"id": 1, "x": np.zeros(500), "y": np.zeros(150)}] * 9)
    assert len(Page(snap).rows) == 1 and "none was read" in Page(snap).text
    assert len(Page(snap.select("y")).rows) == 3 and len(Page(snap.select("id")).rows) == 6


def test_damage_is_a_note(path, format):
    snap = sio.write(path, noise(20), format=format)
    flip(shard_files(path)[0], 2000)
    assert "can't be read" in Page(sio.open(path)).text
    shard_files(path)[0].unlink()
    assert "Element 0 can't be read" in Page(snap[::2]).text


@pytest.mark.parametrize(
    "elements",
    [[], [None], [{}], [1], [[]], [np.zeros((0, 9, 3))], [sio.Sparse([[0]], [1], [2])], [sio.Ragged([1], [0, 1])]],
)
def test_odd_snapshots(path, elements):
    page = Page(sio.write(path, elements))
    assert f"of {len(elements)} element" in page.text and "Error" not in page.text


def test_untidy_records_and_all_of_tensorflows_own(path, corpus):
    assert len(Page(sio.write(path, untidy(), hints={"args": sio.JsonSpec()})).rows) == 6
    shown = 0
    for case in corpus.glob("*/snapshot"):
        try:
            snap = sio.open(case)
        except sio.SnapshotError:
            continue
        page = Page(snap)
        assert "Error" not in page.text, case
        assert snap._view.known_order is None
        shown += len(page.rows) > 1
    assert shown > 60
