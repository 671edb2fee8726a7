"""An image's pixels are what a viewer shows, whatever its container, depth and bands."""

import io
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from ssd_lightning import UserError
from ssd_lightning.data.images import as_pixels, read_grey, read_header, read_image

OBJECT = np.s_[8:28, 10:30]


def scene(background, foreground, dtype, bands=()):
    samples = np.full((48, 64, *bands), background, dtype)
    samples[OBJECT] = foreground
    return samples


WHITE_ON_BLACK = scene(0, 255, np.uint8, [3])


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_every_container_is_turned_upright_and_has_the_size_of_its_pixels(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    path = tmp_path / f"a.{suffix}"
    for orientation in (2, 3, 4, 5, 6, 7, 8) if suffix in ("jpg", "tif") else (3, 6):
        stored = Image.fromarray(WHITE_ON_BLACK)
        stored.getexif()[274] = orientation
        expected = np.array(ImageOps.exif_transpose(stored), int)
        stored.save(path, exif=stored.getexif().tobytes())
        assert read_header(path).size == expected.shape[1::-1]
        for pixels in (read_image(path), as_pixels(Image.open(path)), read_grey(path, 32)[1][..., None]):
            assert np.abs(pixels - expected).mean() < 2


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.tif", "P", {"tiffinfo": {274: orientation}}) for orientation in (5, 6, 7, 8)),
        *(("a.tif", "RGB", {"compression": name}) for name in ("tiff_lzw", "jpeg", "tiff_adobe_deflate")),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.tif", "1", {"compression": "group4"}),
        *((f"a.{suffix}", "RGB", {}) for suffix in ("jpg", "png", "bmp", "webp")),
        ("a.png", "LA", {}),
    ],
)
def test_every_decoder_gives_pillows_pixels(tmp_path, name, mode, options):
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(path := tmp_path / name, **options)
    with path.open("rb") as file:
        assert (read_image(path) == np.array(Image.open(file).convert("RGB"))).all()


def test_a_pngs_orientation_may_follow_its_pixels(tmp_path):
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = 6
    Image.fromarray(WHITE_ON_BLACK).save(file, "PNG")
    chunk = b"eXIf" + exif.tobytes()[6:]
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    (path := tmp_path / "a.png").write_bytes(file.getvalue()[:-12] + chunk + file.getvalue()[-12:])
    assert read_header(path).size == (48, 64)
    assert (read_image(path) == np.rot90(WHITE_ON_BLACK, -1)).all()


@pytest.mark.parametrize(
    ("name", "samples", "options"),
    [
        ("a.png", scene(7200, 7400, np.uint16), {}),
        ("a.png", scene(300, 4000, np.uint16, [3]), {}),
        ("a.pgm", scene(300, 4000, np.uint16), {}),
        ("a.jp2", scene(7200, 7400, np.uint16), {}),
        ("a.tif", scene(7200, 7400, ">u2"), {"compression": "lzw"}),
        ("a.tif", scene(-900, 40, np.int16), {}),
        ("a.tif", scene(21.5, 36.6, np.float64), {}),
        ("a.tif", scene(0.01, 0.05, np.float32, [3]), {"photometric": "rgb"}),
        ("a.tif", scene(500, 900, np.uint16, [5]), {"planarconfig": "contig"}),
        ("a.tif", scene(500, 900, np.uint16, [2]).transpose(2, 0, 1), {"planarconfig": "separate"}),
        ("a.tif", scene(0, [255, 255, 255, 9], np.uint8, [4]), {"photometric": "rgb"}),
        ("a.tif", scene(900, 500, np.uint16), {"photometric": "miniswhite"}),
        ("a.tif", scene(False, True, bool), {"photometric": "minisblack"}),
        ("a.tif", scene(255, 0, np.uint8, [4]), {"photometric": "separated"}),
    ],
)
def test_any_depth_and_any_bands_show_the_object(tmp_path, name, samples, options):
    path = tmp_path / name
    if path.suffix == ".tif":
        tifffile.imwrite(path, samples, **options)
    else:
        cv2.imwrite(str(path), samples)
    assert (read_image(path) == WHITE_ON_BLACK).all()


def test_a_deep_image_is_mapped_the_same_from_a_file_an_array_and_pillow(tmp_path):
    samples = scene(7200, 7400, np.uint16)
    samples[30:40, 40:50] = 7240
    samples[0, 5], samples[40, 5] = 0, 65535  # a dead pixel and a hot one
    cv2.imwrite(str(path := tmp_path / "a.png"), samples)
    for source in (path, samples, Image.open(path)):
        assert as_pixels(source)[[2, 35, 20], [2, 45, 20], 0].tolist() == [0, 51, 255]


def test_deep_colour_that_fills_its_range_keeps_its_colours(tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.png"), scene(0, [10 * 257, 100 * 257, 200 * 257], np.uint16, [3]))
    assert read_image(path)[20, 20].tolist() == [200, 100, 10]


@pytest.mark.parametrize(("gap", "tags"), [(np.nan, []), (-9999, [(42113, "s", 0, "-9999")])])
def test_gaps_in_a_raster_do_not_decide_its_range(tmp_path, gap, tags):
    samples = scene(20, 30, np.float32)
    samples[40:] = gap
    tifffile.imwrite(path := tmp_path / "a.tif", samples, extratags=tags)
    assert (read_image(path) == WHITE_ON_BLACK).all()


def test_a_black_drawing_on_a_transparent_ground_is_visible(tmp_path):
    Image.fromarray(scene(0, [0, 0, 0, 255], np.uint8, [4])).save(path := tmp_path / "a.png")
    assert (read_image(path) == scene(128, 0, np.uint8, [3])).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_visible_part(tmp_path, progressive):
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", progressive=progressive)
    content, expected = path.read_bytes(), np.array(Image.open(path))
    path.write_bytes(content[:-2])
    assert (read_image(path) == expected).all()
    for share in (0.5, 0.7, 0.9):
        path.write_bytes(content[: int(share * len(content))])
        with pytest.raises(UserError, match="cut off"):
            read_image(path)
