"""Fax pages: their proportions, and damage in their coded rows."""

import logging

import numpy as np
import pandas as pd
import pytest
from helpers import load, loader, print_like
from PIL import Image

import keras_buckets as kb

PAGE = print_like(98, 204)


@pytest.fixture
def fax(tmp_path):
    Image.fromarray(PAGE).save(tmp_path / "fax.tif", compression="group4", dpi=(204, 98))
    return tmp_path / "fax.tif"


def test_a_square_inch_is_square(fax, tmp_path):
    (shown,) = load([fax], color_mode="grayscale")
    assert np.array_equal(shown[:, :, 0] > 0, Image.fromarray(PAGE).resize((204, 204), Image.NEAREST))
    assert load([fax], max_side=50)[0].shape[:2] == (50, 50)
    assert np.array_equal(kb.Preprocessor(loader([fax], label_mode=None).get_config())(fax)[0], shown)
    pair = loader(kb.build_index([fax]).assign(label=str(fax)), label_mode="image")[0]
    assert np.array_equal(pair[1][0], shown)


def test_the_stored_proportions_can_be_had(fax):
    older_index = kb.build_index([fax]).assign(height=98, wxh="204x98")
    for table in (kb.build_index([fax], exif="ignore"), older_index):
        assert np.array_equal(load(table)[0][:, :, 0] > 0, PAGE)


def test_boxes_that_may_lie_on_the_stored_pixels_are_refused(fax):
    boxes = pd.DataFrame({"filename": ["fax.tif"], "xmin": 2, "ymin": 2, "xmax": 9, "ymax": 9})
    with pytest.raises(kb.InputError, match=r'(?s)a stretched fax.*exif="ignore"'):
        kb.build_index(fax.parent, annotations=boxes)
    assert kb.build_index(fax.parent, annotations=boxes, exif="ignore")["wxh"][0] == "204x98"
    assert kb.build_index(fax.parent, annotations=boxes.assign(width=204, height=204))["wxh"][0] == "204x204"


@pytest.mark.parametrize("compression", ["group4", "group3", "tiff_ccitt"])
@pytest.mark.parametrize(
    "pool", [{}, {"workers": 2, "use_multiprocessing": False}, {"workers": 1, "use_multiprocessing": True}]
)
def test_damaged_rows_are_an_error(tmp_path, compression, pool, monkeypatch):
    monkeypatch.setattr(logging.getLogger("imagecodecs"), "disabled", True)
    for name in ("a.tif", "b.tif"):
        Image.fromarray(PAGE).save(tmp_path / name, compression=compression)
    data = bytearray((tmp_path / "b.tif").read_bytes())
    data[300:364] = np.random.default_rng(1).bytes(64)
    (tmp_path / "b.tif").write_bytes(data)
    with pytest.raises(kb.ImageError, match=r"b\.tif.*fax-coded pixels are damaged"):
        load(tmp_path, **pool)
    assert np.array_equal(load([tmp_path / "a.tif"], **pool)[0][:, :, 0] > 0, PAGE)
