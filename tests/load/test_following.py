"""A transform moves every field or is refused, wherever it keeps its pipeline."""

import types

import albumentations as A
import keras
import numpy as np
import pytest
from helpers import epoch_bytes, loader, noise, noisy
from PIL import Image

import keras_buckets as kb


@pytest.fixture
def table(tmp_path):
    Image.fromarray(noise(32, 32) % 3).save(tmp_path / "mask.png")
    table = noisy(tmp_path, [(32, 32)]).assign(mask=str(tmp_path / "mask.png"), boxes=[[[8, 8, 24, 24]]], label=[["a"]])
    return table.assign(same=table["filename"])


class InItsClass:
    pipeline = A.Compose([A.GaussNoise(p=1)])

    def __call__(self, image):
        return self.apply(image)

    def apply(self, image):
        return self.pipeline(image=image)


settings = types.ModuleType("settings")
settings.pipeline = A.Compose([A.GaussNoise(p=1)])


@pytest.mark.parametrize(
    "transform",
    [
        InItsClass(),
        lambda image: InItsClass.pipeline(image=image),
        lambda image: settings.pipeline(image=image),
        lambda image, rng: A.Compose([A.GaussNoise()], seed=int(rng.integers(2**31)))(image=image),
    ],
)
def test_a_pipeline_is_seeded_wherever_it_is_kept(table, transform):
    first, second = (loader(table.iloc[[0] * 8], label_mode=None, transform=transform) for _ in range(2))
    assert epoch_bytes(first) == epoch_bytes(second) != epoch_bytes(first, 1)


def test_a_pipeline_that_cannot_be_reached_is_refused_if_that_matters(table):
    for mode, transform in (
        (None, lambda image: A.Compose([A.HorizontalFlip(p=0.01)])(image=image)),
        (None, lambda image: A.GaussNoise(p=1)(image=image)),
        ("boxes", lambda **given: A.Compose([A.HorizontalFlip(p=1)])(**given)),
    ):
        with pytest.raises(kb.InputError, match="cannot be reached"):
            loader(table, label_mode=mode, transform=transform)[0]
    assert loader(table, label_mode=None, transform=lambda image: A.ToFloat()(image=image))[0].dtype == np.float32


@pytest.mark.parametrize("options", [{"label_mode": "boxes"}, {"label_mode": "segmentation", "y_col": "mask"}])
def test_a_function_that_leaves_a_field_behind_is_refused(table, options):
    def changing(function):
        return loader(table, transform=lambda image, **rest: {"image": function(image), **rest}, **options)

    for function in (np.fliplr, lambda image: np.roll(image, 1, 0)):
        with pytest.raises(kb.InputError, match="moves the image, but not its"):
            changing(function)[0]
    for function in (
        np.invert,
        np.sqrt,
        lambda x: x // 2 + np.roll(x, 1, 0) // 2,
        lambda x: x ^ np.random.randint(256, size=x.shape, dtype=np.uint8),
    ):
        assert changing(function)[0][0].shape == (1, 32, 32, 1)


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (A.Resize(256, 192), (256, 192)),
        (A.LongestMaxSize(200), (200, 200)),
        (A.SmallestMaxSize(16), (16, 16)),
        (A.RandomScale((3, 3), p=1), (128, 128)),
        (A.RandomResizedCrop((160, 160), (0.8, 1)), (160, 160)),
        (A.CropAndPad(-8), None),
    ],
)
def test_keypoints_do_not_drift_under_a_step_that_resizes(step, size):
    pixels = np.zeros((32, 32), np.uint8)
    pixels[12:16, 14:18] = 255
    table = kb.build_index([pixels]).assign(keypoints=[[[[16, 14, 2]]]])
    x, y = loader(table, label_mode="keypoints", transform=step, output_size=size)[0]
    middle = [
        np.average(np.arange(len(sums)) + 0.5, weights=sums) for sums in (x[0, :, :, 0].sum(0), x[0, :, :, 0].sum(1))
    ]
    np.testing.assert_allclose(y[0, 0, 0, :2], middle, atol=0.1)


def test_a_pair_is_resampled_and_filled_as_its_image_but_gets_no_holes(table):
    options = {"label_mode": "image", "y_col": "same"}
    x, y = loader(table, transform=A.Compose([A.Rotate((20, 20), fill=99, p=1), A.ElasticTransform(p=1)]), **options)[0]
    assert (x == y).all()
    x, y = loader(table, transform=A.CoarseDropout(p=1), **options)[0]
    assert (x != y).any() and (y == loader(table, **options)[0][1]).all()


def test_the_marks_of_the_padding_follow_a_layer_and_refuse_a_function_that_moves(table):
    white = kb.build_index([np.full((8, 8), 255, np.uint8)])
    options = {"label_mode": None, "shapes": [(32, 32)], "return_mask": True, "pad_value": 0, "align": "top_left"}
    shift = keras.layers.RandomTranslation((0.25, 0.25), (0.25, 0.25), "constant", "nearest")
    ((images, mask),) = loader(white, batch_transform=shift, **options)[0]
    assert mask[0, 8:16, 8:16].all() and (mask == (images > 0)).all()
    assert loader(white, batch_transform=lambda x: x / 2, **options)[0][0][1].sum() == 64
    with pytest.raises(kb.InputError, match="return_mask"):
        loader(white, batch_transform=np.fliplr, **options)[0]
    with pytest.raises(kb.InputError, match="not their masks"):
        loader(
            table,
            label_mode="segmentation",
            y_col="mask",
            batch_transform=lambda given: given | {"images": np.fliplr(given["images"])},
        )[0]


@pytest.mark.parametrize(
    "how",
    [
        {"transform": A.HorizontalFlip(p=1)},
        {"transform": lambda image: {"image": np.roll(image, 1, 1)}},
        {"batch_transform": np.fliplr},
    ],
)
def test_original_size_refuses_a_transform_that_moves_pixels(table, how):
    with pytest.raises(kb.InputError, match="cannot undo a transform"):
        loader(table, label_mode=None, **how).predict(lambda x: x, original_size=True)


@pytest.mark.parametrize(
    "how", [{"transform": A.Normalize(0.5, 0.2)}, {"batch_transform": keras.layers.Rescaling(2, -1)}]
)
def test_original_size_takes_a_transform_that_changes_only_shades(table, how):
    assert loader(table, label_mode=None, height=16, **how).predict(lambda x: x, original_size=True).shape == (
        1,
        32,
        32,
        1,
    )


@pytest.mark.backend
def test_a_keras_layer_turns_a_mask_as_it_turns_its_image(tmp_path):
    Image.fromarray(np.pad(np.ones((12, 14), np.uint8), ((4, 16), (6, 12)))).save(name := tmp_path / "a.png")
    layer = keras.layers.RandomRotation((0.1, 0.1), "constant", "nearest")
    x, y = loader(kb.build_index([name]).assign(label=name), label_mode="segmentation", batch_transform=layer)[0]
    assert (x[..., 0] == y).all() and (y[0] != np.asarray(Image.open(name))).mean() > 0.05


def test_a_function_of_the_batch_keeps_the_fractions_of_a_map(table, tmp_path):
    np.save(tmp_path / "depth.npy", depth := noise(32, 32) / np.float32(255))

    def flip(given):
        return {name: each[:, :, ::-1] for name, each in given.items()}

    y = loader(table.assign(label=str(tmp_path / "depth.npy")), label_mode="map", batch_transform=flip)[0][1]
    assert (y[0, :, ::-1, 0] == depth).all()


@pytest.mark.parametrize("interpolation", ["fast", "box", "bilinear", "bicubic", "lanczos"])
def test_no_filter_shifts_a_jpeg_against_its_keypoints(tmp_path, interpolation):
    down, across = np.indices((1001, 1401))
    spot = np.rint(255 * np.exp(-((down - 901) ** 2 + (across - 1261) ** 2) / 900)).astype(np.uint8)
    Image.fromarray(spot).save(tmp_path / "spot.jpg", quality=100)
    table = kb.build_index(tmp_path).assign(keypoints=[[[[1261.5, 901.5, 2]]]])
    x, y = loader(table, label_mode="keypoints", max_side=170, interpolation=interpolation)[0]
    places = np.indices(x.shape[1:3]) + 0.5
    np.testing.assert_allclose(y[0, 0, 0, 1::-1], (places * x[0, ..., 0]).sum((1, 2)) / x.sum(), atol=0.1)
