"""A PIL image is stored as the picture that a viewer shows, or refused."""

import io

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need

PIXELS = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
ORIENTATION = 0x0112


@pytest.fixture
def image():
    return need("PIL.Image").fromarray(PIXELS)


def reopened(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return need("PIL.Image").open(file)


def tagged(image, format, orientation):
    exif = need("PIL.Image").Exif()
    exif[ORIENTATION] = orientation
    return reopened(image, format, exif=exif)


def assert_refused(path, image, words):
    with sio.Writer(path) as writer:
        for _ in range(2):
            for write, value in [(writer.write, image), (writer.write, [image]), (writer.write_batch, [image])]:
                with pytest.raises(sio.SpecError, match=words):
                    write(value)
            writer.write(PIXELS)
    assert len(writer.close()) == 2


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGB", "RGBA", "I", "F", "I;16"])
def test_a_plain_mode_is_stored_as_it_is(path, image, mode):
    image = image.convert(mode)
    assert sio.write(path, [image])[0].tolist() == np.asarray(image).tolist()


@pytest.mark.parametrize("mode", ["P", "PA", "CMYK", "YCbCr", "HSV"])
def test_a_palette_or_another_colour_space_is_refused(path, image, mode):
    assert_refused(path, image.convert("RGB").convert(mode), f'mode {mode}.*convert\\("RGB"\\)')


@pytest.mark.parametrize("format", ["TIFF", "PNG", "MPO"])
def test_further_pages_are_not_dropped(tmp_path, image, format):
    pages = reopened(image, format, save_all=True, append_images=[image.rotate(180)])
    assert_refused(tmp_path / "a", pages, "2 pages or frames.*all_frames")
    assert sio.write(tmp_path / "b", [need("PIL.ImageSequence").all_frames(pages)])[0].shape == (2, 2, 3)


def test_a_cameras_preview_is_no_page(path, image):
    photo = reopened(image, "MPO", save_all=True, append_images=[image])
    photo.mpinfo[0xB002][1]["Attribute"]["MPType"] = "Large Thumbnail (VGA Equivalent)"
    assert sio.write(path, [photo])[0].shape == (2, 3)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "upright"), [(1, PIXELS), (2, PIXELS[:, ::-1]), (6, np.rot90(PIXELS, -1)), (8, np.rot90(PIXELS))]
)
def test_an_image_is_turned_once(path, image, format, orientation, upright):
    photo = tagged(image, format, orientation)
    snap = sio.write(path, [photo, photo, need("PIL.ImageOps").exif_transpose(photo)])
    assert snap.to_numpy().tolist() == [upright.tolist()] * 3


def test_an_edited_image_that_may_have_been_turned_is_refused(path, image):
    assert_refused(path, tagged(image, "JPEG", 6).rotate(-90, expand=True), "exif_transpose")
