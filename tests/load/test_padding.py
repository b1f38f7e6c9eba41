"""What the padding holds."""

import json

import albumentations as A
import numpy as np
import pytest
from helpers import noise
from hypothesis import given
from hypothesis import strategies as st

import keras_buckets as kb

SIDES = st.integers(1, 9)


def padded(image, shape=(16, 16), **options):
    table = kb.build_index([image]).assign(label="a", boxes=[[[0, 0, 1, 1]]], number=1.0)
    return kb.BucketLoader(table, shapes=[shape], workers=0, **options)


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(["center", "top_left"]), st.booleans())
def test_padding_with_repeats_of_the_image(height, width, down, across, align, planar):
    image, spare = noise(height, width, 3), (3 * down - 3, 3 * across - 3)
    options = {
        "align": align,
        "data_format": "channels_first" if planar else None,
        "rescale": 0.5,
        "pad_value": "repeat",
    }
    x, _ = padded(image, (height + spare[0], width + spare[1]), **options)[0]
    before = [each // 2 * (align == "center") for each in spare]
    expected = np.pad(image, [*((b, s - b) for b, s in zip(before, spare, strict=True)), (0, 0)], "wrap")
    np.testing.assert_array_equal(np.moveaxis(x[0], 0, -1) if planar else x[0], expected * 0.5)


@pytest.mark.parametrize(
    "options", [{}, {"label_mode": "text"}, {"label_mode": "boxes"}, {"label_mode": "raw", "y_col": "number"}]
)
def test_the_default_is_the_images_own_background(options):
    image = np.full((8, 8, 3), (250, 240, 200), np.uint8)
    image[2:6, :5] = 0  # Ink that touches an edge.
    x, _ = padded(image, **options)[0]
    assert (x[0, :4] == (250, 240, 200)).all() and (x[0] == 0).all(axis=2).sum() == 20


@pytest.mark.parametrize("fill", ["repeat", "background", 200])
@pytest.mark.parametrize("transform", [None, A.Normalize()])
def test_like_predict_and_the_preprocessor_pad_as_training_did(fill, transform):
    image = noise(5, 7, 3)
    loader, seen = padded(image, pad_value=fill, transform=transform), []
    config, expected = json.loads(json.dumps(loader.get_config())), loader[0][0]
    loader.predict(lambda x: seen.append(x.copy()) or x[:, 0, 0])
    served = loader.like([image], transform=transform)[0], kb.Preprocessor(config, transform=transform)(image)
    for found in (*seen, *served):
        np.testing.assert_array_equal(found, expected)


JITTER = A.RandomBrightnessContrast(p=0.3)


@pytest.mark.parametrize(
    "steps",
    [
        [A.ToFloat()],
        [A.Normalize()],
        [A.Normalize(normalization="min_max")],
        [JITTER, A.HorizontalFlip(), A.Normalize()],
    ],
)
@pytest.mark.parametrize("pool", [{}, {"workers": 1, "use_multiprocessing": True}])
def test_white_padding_stays_white_when_a_transform_scales_the_pixels(steps, pool):
    image = np.full((8, 8, 3), 255, np.uint8)
    image[4, 4] = 0
    table = kb.build_index([image])
    with kb.BucketLoader(
        table, label_mode=None, shapes=[(16, 16)], pad_value=255, transform=A.Compose(steps), **pool
    ) as loader:
        np.testing.assert_allclose(loader[0][0, 0, 0], steps[-1](image=image)["image"][0, 0], atol=1e-5)


def test_a_paired_image_keeps_its_own_units():
    table = kb.build_index([noise(8, 8, 3)])
    options = {"y_col": "filename", "label_mode": "image", "shapes": [(16, 16)], "pad_value": 255, "workers": 0}
    x, y, _ = kb.BucketLoader(table, transform=A.Compose([A.ToFloat()]), **options)[0]
    assert (x[0, 0, 0, 0], y[0, 0, 0, 0]) == (1, 255)


@pytest.mark.parametrize("fill", [1.0, -2.1, "mirror"])
def test_a_value_in_a_transforms_units_is_refused(fill):
    with pytest.raises(kb.InputError, match="pad_value"):
        padded(noise(8, 8, 3), pad_value=fill, transform=A.ToFloat())


def test_an_older_config_keeps_the_value_that_it_put_after_the_transform():
    options = {"shapes": [[16, 16]], "pad_value": 0, "label_mode": None}
    config = {"keras_buckets_config": 1, "options": options, "transforms": ["transform"]}
    loader = kb.BucketLoader.from_config(config, [noise(8, 8, 3)], transform=A.Normalize(), workers=0)
    served = kb.Preprocessor(json.loads(json.dumps(loader.get_config())), transform=A.Normalize())(noise(8, 8, 3))
    assert not loader[0][0, 0].any() and np.array_equal(served, loader[0])
