"""One upload at a time gives exactly the pixels of training."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
from helpers import noise, noisy, python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb
from keras_buckets.arrays import leaves

SIZES = [(300, 200), (64, 420), (37, 41), (200, 310), (150, 150)]
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "color_mode": st.sampled_from(["grayscale", "rgba"]),
        "dtype": st.just("uint16"),
        "rescale": st.just(1 / 255),
        "max_side": st.sampled_from([48, 130]),
        "interpolation": st.sampled_from(["nearest", "bicubic"]),
        "max_shapes": st.integers(1, 3),
        "shape_mode": st.sampled_from(["crop", "resize"]),
        "multiple_of": st.just(8),
        "pad_value": st.just(200),
        "return_mask": st.just(True),
        "data_format": st.just("channels_first"),
        "align": st.sampled_from(["top_left", "random"]),
        "remainder": st.just("fill"),
    },
)


def in_bytes(x):
    return [(part.shape, part.dtype, part.tobytes()) for part in leaves(x)]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, tags = tmp_path_factory.mktemp("images"), Image.Exif()
    tags[274] = 6
    Image.fromarray(noise(90, 260, 3)).save(folder / "turned.jpg", exif=tags)
    names = [
        *noisy(folder, SIZES[:3], ".jpg")["filename"],
        *noisy(folder, SIZES[3:])["filename"],
        folder / "turned.jpg",
    ]
    return kb.build_index(names).assign(label=list("abcabc"), age=1.5, visits=3, town="Oslo")


@pytest.mark.filterwarnings("ignore::keras_buckets.BucketsWarning")
@given(OPTIONS, st.sampled_from([{}, {"height": 32}, {"min_side": 50}, {"area": 4000}]))
def test_the_pixels_are_those_of_the_loader(table, options, rule):
    train = kb.BucketLoader(table[:4], workers=0, **options, **rule)
    prepare = kb.Preprocessor(json.loads(json.dumps(train.get_config())))
    for name in table["filename"]:
        batch = train.like([name])[0]
        with open(name, "rb") as file, Image.open(name) as image:
            for upload in (Path(name), file.read(), file, image):
                assert in_bytes(prepare(upload)) == in_bytes(batch)


def test_transforms_inputs_and_overrides(table):
    def scaled(x, y, info):
        return {**x, "scale": info.scale}, y

    steps = {
        "transform": A.Compose([A.Resize(24, 24), A.Normalize()]),
        "batch_transform": np.negative,
        "map_batch": scaled,
    }
    inputs = {"age": 1.5, "visits": 3, "town": "Oslo"}
    train = kb.BucketLoader(
        table, output_size=(24, 24), inputs=list(inputs), batch_size=1, shuffle=False, workers=0, **steps
    )
    with pytest.raises(kb.InputError, match="trained with a transform"):
        kb.Preprocessor(train.get_config())
    prepare = kb.Preprocessor(train.get_config(), **steps)
    x, (expected, _) = prepare(Path(table["filename"][0]), inputs=inputs), train[0]
    assert prepare.class_names == list("abc") and x.pop("town").tolist() == expected.pop("town").tolist()
    assert list(x) == list(expected) and in_bytes(x) == in_bytes(expected)
    with pytest.raises(kb.InputError, match=r"takes the inputs \['age', 'visits', 'town'\]"):
        prepare(Path(table["filename"][0]))
    plain = kb.Preprocessor(train.get_config(), **dict.fromkeys([*steps, "inputs"]), exif="ignore", max_side=130)
    assert pickle.loads(pickle.dumps(plain))(Path(table["filename"][5])).shape == (1, 45, 130, 3)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_pages(tmp_path, kind):
    pages = [Image.fromarray(noise(80, 60 + 8 * page, seed=page)) for page in range(2)]
    pages[0].save(path := tmp_path / "pages", kind, save_all=True, append_images=pages[1:])
    loader = kb.BucketLoader(kb.build_index([path], dpi=100), label_mode=None, max_side=70, shuffle=False, workers=0)
    prepare = kb.Preprocessor(loader.get_config())
    assert [in_bytes(prepare(path.read_bytes(), page=page)) for page in range(2)] == [in_bytes(x) for x in loader]
    for page in (None, 2):
        with pytest.raises(kb.ImageError, match=r"2 pages\. Choose one with page="):
            prepare(path, page=page)


def test_bad_uploads_and_limits(table, monkeypatch):
    config, data = kb.BucketLoader(table).get_config(), open(table["filename"][0], "rb").read()  # noqa: SIM115
    for upload, message in (
        (b"", "empty"),
        (b"<html>" * 9999, "not an image"),
        (data[:3000], "truncated"),
        (np.ones((4, 4)), "float64"),
    ):
        with pytest.raises(kb.ImageError, match=f"^The image cannot be read: .*{message}"):
            kb.Preprocessor(config)(upload)
    with pytest.raises(kb.ImageError, match=r"is a str.*pathlib\.Path"):
        kb.Preprocessor(config)(table["filename"][0])
    with pytest.raises(kb.InputError, match="not NoneType"):
        kb.Preprocessor(config)(None)
    with pytest.raises(kb.ImageError, match="MAX_UPLOAD_PIXELS"):
        kb.Preprocessor(config, height=9000)(np.ones((1, 60000), np.uint8))
    monkeypatch.setenv("KERAS_BUCKETS_MAX_PIXELS", "5000")
    for upload in (data, Image.open(io.BytesIO(data)), noise(100, 100)):
        with pytest.raises(kb.ImageError, match="MAX_PIXELS"):
            kb.Preprocessor(config)(upload)


def test_threads_get_arrays_of_their_own(table):
    transform = A.Compose([A.GaussNoise(p=1)])
    prepare = kb.Preprocessor(kb.BucketLoader(table, max_side=100, max_shapes=2).get_config(), transform=transform)
    paths = list(map(Path, table["filename"]))
    expected = [in_bytes(prepare(path)) for path in paths]
    with ThreadPoolExecutor(8) as pool:
        assert list(map(in_bytes, list(pool.map(prepare, paths * 20)))) == expected * 20


def test_it_starts_nothing(table, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(kb.BucketLoader(table, max_side=64).get_config()))
    program = """
import pathlib, sys, threading, psutil, keras_buckets as kb
assert kb.Preprocessor(sys.argv[1])(pathlib.Path(sys.argv[2])).shape == (1, 64, 43, 3)
assert not {"pandas", "pyarrow", "keras", "tensorflow", "jax", "torch", "albumentations"} & set(sys.modules)
assert threading.active_count() == 1 and not psutil.Process().children()
"""
    python("-c", program, tmp_path / "config.json", table["filename"][0])
