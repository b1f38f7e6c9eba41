"""Maps, further inputs, and several fields with pixel options of their own."""

import json

import albumentations as A
import cv2
import keras
import numpy as np
import pytest
import tifffile
from helpers import loader, noise, noisy
from PIL import Image

import keras_buckets as kb

DEPTH = (np.arange(8 * 12).reshape(8, 12, 1) * 500).astype(np.uint16)


def with_file(folder, values, column="depth", suffix=".npy"):
    save = {
        ".npy": np.save,
        ".tif": tifffile.imwrite,
        ".png": lambda name, each: cv2.imwrite(name, each[:, :, ::-1] if each.ndim == 3 else each),
    }
    save[suffix](name := str(folder / f"{column}{suffix}"), values[..., 0] if values.shape[2:] == (1,) else values)
    return noisy(folder, [(8, 12)]).assign(**{column: name})


def maps(table, y_col="depth", **options):
    return loader(table, label_mode="map", y_col=y_col, **options)


@pytest.mark.parametrize("suffix", [".npy", ".tif", ".png"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_map_has_the_values_of_its_file(tmp_path, suffix, channels):
    values = DEPTH * np.arange(1, channels + 1, dtype=np.uint16) // 3
    _, y, weights = maps(with_file(tmp_path, values, suffix=suffix), rescale=1 / 255, ignore_value=0)[0]
    assert y.dtype == np.float32 and (y[0] == values).all() and np.argwhere(weights == 0).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_map_is_never_blended_and_what_has_no_value_has_no_weight(tmp_path, data_format):
    values = DEPTH + np.float32(0.25)
    values[:2], values[2:4] = np.nan, -1
    options = {"ignore_value": -1, "height": 20, "multiple_of": 32, "data_format": data_format}
    _, y, weights = maps(with_file(tmp_path, values), **options)[0]
    assert set(y.flat) == {0, *values[4:].flat} and ((weights > 0) == (y > 0).reshape(weights.shape)).all()


@pytest.mark.parametrize(
    "how",
    [
        {"transform": A.Compose([A.Rotate((30, 30), p=1)], mask_interpolation=cv2.INTER_LINEAR)},
        {"transform": A.PadIfNeeded(12, 12), "output_size": (12, 12)},
        {"batch_transform": keras.layers.RandomRotation((0.1, 0.1), "constant")},
    ],
)
def test_what_a_transform_uncovers_of_a_map_has_no_weight(tmp_path, how):
    values = DEPTH + np.float32(0.25)
    _, y, weights = maps(with_file(tmp_path, values), **how)[0]
    assert set(y[weights > 0].flat) <= set(values.flat) and 0.1 < (weights == 0).mean() < 0.5


def test_flow_is_turned_and_scaled_and_comes_back(tmp_path):
    table = kb.add_rotations(with_file(tmp_path, np.full((8, 12, 2), [3, 1], np.float32), "flow"))
    seq = maps(table, "flow", map_kind="flow", min_side=16, batch_size=1)
    found = {int(seq.rows(index)[0]): seq[index][1] for index in range(4)}
    assert [found[row][0, 0, 0].tolist() for row in range(4)] == [[6, 2], [2, -6], [-6, -2], [-2, 6]]
    outputs = iter(found.values())
    np.testing.assert_allclose(seq.predict(lambda x: next(outputs), original_size=True), np.full((4, 8, 12, 2), [3, 1]))


@pytest.mark.parametrize("height", [4, 6, 7, 11, 16])
def test_a_density_keeps_its_sum(tmp_path, height):
    values = np.zeros((8, 12), np.float32)
    values[[1, 3, 4, 7], [2, 5, 6, 9]] = 1
    y = maps(with_file(tmp_path, values), map_kind="density", height=height)[0][1]
    assert y.sum() == pytest.approx(4, rel=1e-4)


@pytest.mark.parametrize(("column", "channels"), [("motion", 2), ("density", 1), ("disparity", 1)])
@pytest.mark.parametrize(
    "how", [{"height": 4}, {"transform": A.HorizontalFlip()}, {"batch_transform": keras.layers.RandomFlip()}]
)
def test_a_map_whose_values_may_depend_on_its_geometry_is_refused(tmp_path, column, channels, how):
    table = with_file(tmp_path, np.ones((8, 12, channels)), column)
    assert maps(table, column, transform=A.GaussNoise(), multiple_of=16)[0][1].sum() == 96 * channels
    with pytest.raises(kb.InputError, match="map_kind"):
        maps(table, column, **how)


def test_a_layer_that_hardly_ever_moves_pixels_counts_as_moving_them(tmp_path):
    table = with_file(tmp_path, np.ones((8, 12, 2)), "motion")
    assert maps(table, "motion", batch_transform=keras.layers.RandomBrightness(0.2))[0][1].sum() == 192
    with pytest.raises(kb.InputError, match="map_kind"):
        maps(table, "motion", batch_transform=keras.layers.RandomTranslation(1e-6, 1e-6))


def test_bad_maps(tmp_path):
    table = with_file(tmp_path, np.ones((8, 12, 2)))
    with pytest.raises(kb.InputError, match="untrue"):
        maps(table, map_kind="flow", transform=A.HorizontalFlip())
    with pytest.raises(kb.ImageError, match="3 channels, but the other maps have 2"):
        maps(table).like(table.assign(depth=table["filename"]))[0]
    for options, message in (({"map_kind": "depth"}, "density"), ({"ignore_value": "0"}, "ignore_value")):
        with pytest.raises(kb.InputError, match=message):
            maps(table, **options)
    with pytest.raises(kb.InputError, match='ignore_value goes with label_mode="map"'):
        loader(table, ignore_value=0)


def test_real_depth(data):
    folder = data / "tasks" / "exports" / "depth"
    table = kb.build_index([folder / "frame-000000.color.jpg"]).assign(depth=str(folder / "frame-000000.depth.png"))
    _, y, weights = maps(table, ignore_value=0)[0]
    assert (len(np.unique(y)), y[weights > 0].min(), y.max(), (weights == 0).sum()) == (316, 801, 3493, 33_257)


def test_a_pair_of_16_bits_keeps_its_levels_or_is_refused(tmp_path):
    table, options = with_file(tmp_path, DEPTH // 100, suffix=".png"), {"label_mode": "image", "y_col": "depth"}
    np.testing.assert_allclose(loader(table, rescale=1 / 255, **options)[0][1][0], DEPTH // 100 / 65535, atol=1e-7)
    with pytest.raises(kb.InputError, match=r'16 bits.*"map"'):
        loader(table, color_mode="rgb", **options)
    assert (loader(table, dtype={"y": "uint16"}, **options)[0][1][0] == DEPTH // 100).all()


@pytest.fixture
def everything(tmp_path):
    table = with_file(tmp_path, DEPTH)
    np.save(tmp_path / "embedding.npy", np.arange(6.0).reshape(2, 3))
    Image.fromarray(noise(8, 12) % 3).save(tmp_path / "mask.png")
    names = {"embedding": str(tmp_path / "embedding.npy"), "mask": str(tmp_path / "mask.png")}
    return table.assign(**names, guide=table["filename"], clean=table["filename"], age=1.5, count=2, words="a b")


INPUTS = {"guide": "image", "depth": "map", "mask": "segmentation", "embedding": "array", "age": "column"}


def test_each_picture_has_its_own_channels_dtype_and_filter(everything):
    own = {"color_mode": {"guide": "grayscale"}, "dtype": {"clean": "uint16"}, "interpolation": {"clean": "nearest"}}
    seq = kb.BucketLoader(everything, label_mode="image", y_col="clean", inputs=INPUTS, height=16, **own)
    for x, y in (seq[0], kb.BucketLoader.from_config(json.loads(json.dumps(seq.get_config())), everything)[0]):
        assert {name: (each.shape[1:], each.dtype.name) for name, each in x.items()} == {
            "image": ((16, 24, 3), "uint8"),
            "guide": ((16, 24, 1), "uint8"),
            "depth": ((16, 24, 1), "float32"),
            "mask": ((16, 24), "int32"),
            "embedding": ((2, 3), "float32"),
            "age": ((), "float32"),
        }
        assert (y[0, ::2, ::2] == noise(8, 12, 3) * np.uint16(257)).all() and x["embedding"].sum() == 15
    with pytest.raises(kb.InputError, match="dtype has the key 'claen'"):
        kb.BucketLoader(everything, label_mode="image", y_col="clean", dtype={"claen": "uint16"})


def test_a_preprocessor_gives_every_input_as_training_did(everything, tmp_path):
    inputs = {**INPUTS, "count": "column", "words": "column"}
    seq = kb.BucketLoader(everything, inputs=inputs, height=6, multiple_of=8, color_mode={"guide": "grayscale"})
    prepare, image = kb.Preprocessor(seq.get_config()), tmp_path / "000.png"
    given = {"guide": image, "depth": DEPTH, "mask": tmp_path / "mask.png", "embedding": [[0, 1, 2], [3, 4, 5]]}
    given |= {"age": 1.5, "count": 2.0, "words": "a b"}
    served = prepare(image, inputs=given)
    assert {k: (v.dtype, v.tolist()) for k, v in served.items()} == {
        k: (v.dtype, v.tolist()) for k, v in seq[0][0].items()
    }
    bad = [
        ("age", "3"),
        ("age", None),
        ("age", np.nan),
        ("age", [1]),
        ("count", 2.5),
        ("words", 3),
        ("embedding", [[1], []]),
    ]
    for name, value in bad:
        with pytest.raises(kb.InputError, match=f"The input '{name}' must be"):
            prepare(image, inputs=given | {name: value})


def test_fit_takes_a_map_a_mask_and_a_class_from_worker_processes(everything):
    table = everything.iloc[[0, 0]].assign(label=["a", "b"])
    modes = {"depth": "map", "mask": "segmentation", "label": "int"}
    x = {name: keras.Input(shape, name=name) for name, shape in (("image", (None, None, 3)), ("embedding", (2, 3)))}
    zeros = {"kernel_initializer": "zeros"}
    outputs = {name: keras.layers.Dense(units, **zeros)(x["image"]) for name, units in (("depth", 1), ("mask", 3))}
    outputs["label"] = keras.layers.Dense(2, **zeros)(keras.layers.Flatten()(x["embedding"]))
    model, classes = keras.Model(x, outputs), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), {"depth": "mae", "mask": classes, "label": classes})
    options = {"inputs": {"embedding": "array"}, "multiple_of": 16, "workers": 2, "use_multiprocessing": True}
    with kb.BucketSequence(table, y_col=dict(zip(modes, modes, strict=True)), label_mode=modes, **options) as seq:
        assert model.fit(seq, verbose=0).history["loss"][0] == pytest.approx(DEPTH.mean() + np.log(6), rel=1e-6)
        assert {k: v.shape[1:] for k, v in seq.predict(model).items()} == {
            "depth": (8, 12, 1),
            "mask": (8, 12, 3),
            "label": (2,),
        }
    assert len(kb.plot.batch(seq).axes) == 4
