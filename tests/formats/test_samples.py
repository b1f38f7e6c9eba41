"""Every format sample, against decoders and twins that the package does not share a path with."""

import io

import cv2
import numpy as np
import pillow_heif
import pypdfium2
import pytest
from helpers import load
from PIL import Image, ImageOps

import keras_buckets as kb
from keras_buckets.formats import jpeg, png

REFUSED = "rgb32bf.bmp"


def reference(name, page):
    """RGBA, from Pillow; from OpenCV where Pillow clips 16 bits."""
    with open(name, "rb") as file:
        data = file.read()
    if name.endswith(".pdf"):
        return None
    image = pillow_heif.HeifImageFile(io.BytesIO(data)) if "/heic/" in name else Image.open(io.BytesIO(data))
    if page:
        image.seek(page)
    if image.mode.startswith("I"):
        deep = cv2.imread(name, cv2.IMREAD_UNCHANGED)
        rgba = np.array(Image.fromarray(np.rint(deep / 257).astype(np.uint8)).convert("RGBA"))
        rgba[deep == image.info.get("transparency"), 3] = 0
        return rgba
    rgba = np.array(ImageOps.exif_transpose(image).convert("RGBA"))
    if name.endswith("tbbn0g04.png"):  # Its transparent grey is 15 of 15.
        rgba[rgba[:, :, 0] == 255, 3] = 0
    if name.endswith(("tbbn2c16.png", "tbgn2c16.png")):
        rgba[:, :, 3] = cv2.imread(name, cv2.IMREAD_UNCHANGED)[:, :, 3] >> 8
    return rgba


@pytest.fixture(scope="module")
def samples(data):
    with pytest.warns(kb.BucketsWarning, match=rf"Left out 1 file.*\n.*{REFUSED}: Unsupported BMP"):
        table = kb.build_index(data / "formats", on_error="skip", dpi=50)
    assert table["filename"].nunique() == sum(bool(path.suffix) for path in (data / "formats").rglob("*")) - 1
    return table, [reference(*row) for row in zip(table["filename"], table["page"], strict=True)]


@pytest.mark.parametrize("mode", ["grayscale", "rgb", "rgba"])
def test_every_sample_has_the_right_size_and_pixels(samples, mode, monkeypatch):
    table, references = samples
    fast, threaded = load(table, color_mode=mode), load(table, color_mode=mode, workers=2, use_multiprocessing=False)
    monkeypatch.setattr(png, "_plain", lambda *_: None)
    monkeypatch.setattr(jpeg, "_plain", lambda data, header, grey, *_: jpeg._through_pillow(data, header, grey, 1))
    general = load(table, color_mode=mode)
    wrong = []
    for row, rgba in zip(table.itertuples(), references, strict=True):
        found = fast[row.Index]
        assert found.shape[:2] == (row.height, row.width)
        if not (np.array_equal(found, threaded[row.Index]) and np.array_equal(found, general[row.Index])):
            wrong.append((row.filename, "paths differ"))
        if rgba is not None:
            on_white = Image.alpha_composite(Image.new("RGBA", rgba.shape[1::-1], "white"), Image.fromarray(rgba))
            expected = (
                rgba if mode == "rgba" else np.atleast_3d(on_white.convert("L" if mode == "grayscale" else "RGB"))
            )
            error = np.abs(found.astype(int) - expected)
            # A JPEG's grey is its own luma, not that of its clipped colours.
            if (error.mean() if mode == "grayscale" and row.filename.endswith((".jpg", ".mpo")) else error.max()) > 1:
                wrong.append((row.filename, error.max()))
    assert not wrong


def test_every_sample_shrinks_and_loads_at_sixteen_bits(samples):
    table = samples[0]
    for row, coarse, deep in zip(
        table.itertuples(), load(table, max_side=31), load(table, max_side=31, dtype="uint16"), strict=True
    ):
        assert max(coarse.shape[:2]) == min(31, max(row.width, row.height))
        assert np.abs(deep / 257 - coarse).mean() < 4, row.filename


@pytest.mark.parametrize("pattern", ["exif-orientation/Portrait_*", "tiff/g4_orientation_*", "avif/rot*"])
def test_turned_twins_look_alike(data, pattern):
    first, *others = load(sorted((data / "formats").glob(pattern)), color_mode="grayscale", max_side=64)
    assert others and all(np.abs(other.astype(int) - first).mean() < 3 for other in others)


def test_pdf_pages_are_what_pdfium_shows(data):
    for path in sorted((data / "formats" / "pdf").iterdir()):
        for found, page in zip(load(kb.build_index([path], dpi=72)), pypdfium2.PdfDocument(path), strict=True):
            expected = np.asarray(page.render().to_pil().convert("RGB").resize((16, 16), Image.BOX), int)
            assert np.abs(np.asarray(Image.fromarray(found).resize((16, 16), Image.BOX)) - expected).mean() < 2
