"""Whatever happens to the pixels happens to the targets that lie on them, and `predict` can undo it.

Each image is black, with one bright square. Its place is read back from the batch's pixels.
"""

from operator import itemgetter

import albumentations as A
import numpy as np
import pandas as pd
import pytest
from helpers import epoch_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb
from keras_buckets.arrays import mapped

pytestmark = pytest.mark.filterwarnings("ignore:shape_mode=.resize. cuts")
SIZES = [(90, 120), (120, 90), (100, 100), (88, 116), (90, 120), (127, 97)]
SIDE = 12
# What Pillow must do to a picture so that each EXIF orientation shows it as it was.
STORED_AS = {1: None, 3: Image.ROTATE_180, 5: Image.TRANSPOSE, 6: Image.ROTATE_90, 2: Image.FLIP_LEFT_RIGHT}
STEPS = {
    "flip": lambda: A.HorizontalFlip(p=0.7),
    "upside down": lambda: A.VerticalFlip(p=0.7),
    "shift and zoom": lambda: A.Affine((0.85, 1.1), (-0.05, 0.05), p=1),
}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The table of the marked images, with every kind of target, in several orientations."""
    folder, rng, rows = tmp_path_factory.mktemp("marked"), np.random.default_rng(0), []
    for number, (height, width) in enumerate(SIZES):
        left, top = (np.array([width, height]) // 2 - SIDE // 2 + rng.integers(-9, 10, 2)).tolist()
        pixels = np.zeros((height, width), np.uint8)
        pixels[top : top + SIDE, left : left + SIDE] = 255
        exif = Image.Exif()
        exif[274] = orientation = list(STORED_AS)[number % len(STORED_AS)]
        image = Image.fromarray(pixels)
        image = image if orientation == 1 else image.transpose(STORED_AS[orientation])
        names = {kind: str(folder / f"{kind}{number}.png") for kind in ("filename", "mask", "same", "double")}
        names["depth"] = str(folder / f"depth{number}.npy")
        image.save(names["filename"], exif=exif)
        Image.fromarray(pixels // 255).save(names["mask"])
        Image.fromarray(pixels).save(names["same"])
        Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(names["double"])
        np.save(names["depth"], np.float32(pixels) * 10)
        corners = [[[left, top, left + SIDE, top, left + SIDE, top + SIDE, left, top + SIDE]]]
        places = {
            "outlines": corners,
            "boxes": [[left, top, left + SIDE, top + SIDE]],
            "keypoints": [[[left + 6, top + 6, 2]]],
        }
        rows.append({**names, **places, "label": [f"class {number}"]})
    return kb.build_index(pd.DataFrame(rows))


def centre(plane):
    """(x, y) of the bright part."""
    weights = np.squeeze(plane).astype(float)
    return ((np.indices(weights.shape) + 0.5) * weights).sum(axis=(1, 2))[::-1] / weights.sum()


def outline(plane):
    """The box of the bright square, from its centre and its thickness."""
    weights = np.squeeze(plane) / 255
    sides = np.array([weights.sum(axis=1).max(), weights.sum(axis=0).max()])
    return np.concatenate([centre(plane) - sides / 2, centre(plane) + sides / 2])


@st.composite
def geometries(draw):
    """Options that move pixels, but leave the mark in sight."""
    sizing = [{}, {"height": 70}, {"min_side": 110}, {"area": 9000}, {"max_side": 100}, {"height": 99, "max_side": 120}]
    shaping = [
        {},
        {"max_shapes": 2},
        {"multiple_of": 8, "shape_mode": "crop"},
        {"max_shapes": 2, "shape_mode": "resize"},
        {"shapes": [(80, 80)], "shape_mode": "resize"},
        {"multiple_of": 16},
        {"crop": (128, 128)},
    ]
    return {
        **draw(st.sampled_from(sizing)),
        **draw(st.sampled_from(shaping)),
        "scales": draw(st.sampled_from([None, None, (0.75, 1)])),
        "align": draw(st.sampled_from(["center", "top_left", "random"])),
        "interpolation": draw(st.sampled_from(["fast", "bilinear", "box", "bicubic", "lanczos"])),
        "remainder": draw(st.sampled_from(["keep", "fill"])),
        "seed": draw(st.integers(0, 99)),
        "color_mode": "grayscale",
        "batch_size": 3,
        "workers": 0,
    }


TARGETS = {  # The column and the mode of each.
    "boxes": ("boxes", "boxes"),
    "keypoints": ("keypoints", "keypoints"),
    "instances": ("boxes", "instances"),
    "drawn": ("outlines", "segmentation"),
    "classes": ("mask", "segmentation"),
    "depth": ("depth", "map"),
    "same": ("same", "image"),
    "double": ("double", "image"),
}


def assert_on_the_mark(name, y, box, size, slack=1):
    """`y` is one image's value of a target, and `size` the height of the image in which the mark has this `box`."""
    middle = (box[:2] + box[2:]) / 2
    parts = y if isinstance(y, dict) else {"keypoints" if name == "keypoints" else "plane": y}
    assert "boxes" not in parts or np.abs(parts["boxes"][0] - box).max() < slack
    assert "keypoints" not in parts or np.abs(parts["keypoints"][0, 0] - [*middle, 2]).max() < slack / 2
    for plane in (*parts.get("masks", ()), *[parts.get("plane")] * ("plane" in parts)):
        assert np.abs(centre(plane) * size / len(plane) - middle).max() < slack


@settings(max_examples=100)
@given(
    options=geometries(),
    names=st.lists(st.sampled_from(list(TARGETS)), min_size=1, max_size=4, unique=True),
    steps=st.lists(st.sampled_from(list(STEPS)), unique=True),
    turned=st.booleans(),
)
def test_every_field_follows_the_mark_and_predict_brings_it_back(marked, options, names, steps, turned):
    table = kb.add_rotations(marked).iloc[1::3] if turned else marked
    if steps:  # A transform takes one set of boxes and of keypoints, and no picture of another size.
        left_out = {"double", *(("boxes", "keypoints") if "instances" in names else ())}
        names = [name for name in names if name not in left_out] or ["same"]
    y_col, modes = ({name: TARGETS[name][part] for name in names} for part in range(2))
    transform = A.Compose([STEPS[step]() for step in steps]) if steps else None
    options |= {"y_col": y_col, "label_mode": modes, "inputs": {"guide": "image"}, "transform": transform}
    batches = kb.BucketLoader(table.assign(guide=table["same"]), **options)
    for number in range(len(batches)):
        x, y, *_ = batches[number]
        for place, (image, row) in enumerate(zip(x["image"], batches.rows(number), strict=True)):
            for name, values in (y | {"guide": x["guide"]}).items():
                assert_on_the_mark(name, mapped(itemgetter(place), values), outline(image), len(image))
                if isinstance(values, dict) and row >= 0:
                    assert [batches.class_names[name][values["labels"][place, 0]]] == table["label"].iloc[row]

    plain = batches.like(batches.table, transform=None, remainder="keep")
    answers = iter([plain[number][1] for number in range(len(plain))])
    found = plain.predict(lambda x: dict(reversed(next(answers).items())), original_size=True)
    for row, (boxes, file) in enumerate(zip(table["boxes"], table["same"], strict=True)):
        for name in names:
            parts = found[name]
            own = {key: each[row] for key, each in parts.items()} if isinstance(parts, dict) else parts[row]
            assert_on_the_mark(name, own, np.array(boxes[0]), Image.open(file).height, slack=1.5)


@settings(max_examples=40)
@given(options=geometries(), turned=st.booleans(), stride=st.sampled_from([1, 2, 4]))
def test_predict_brings_the_mark_back_to_the_file(marked, options, turned, stride):
    table = kb.add_rotations(marked).iloc[1::3] if turned else marked
    boxes = np.concatenate(table["boxes"].tolist())
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2

    def predicted(function, mode):
        return kb.BucketLoader(table, label_mode=mode, **options).predict(function, original_size=True)

    found = predicted(lambda x: np.array([[outline(image)] for image in x]), "boxes")
    assert np.abs(found[:, 0] - boxes).max() < 1
    found = predicted(lambda x: np.array([[[centre(image)]] for image in x]), "keypoints")
    assert np.abs(found[:, 0, 0] - middles).max() < 1

    def pooled(x):
        x = np.pad(x, [(0, 0), (0, -x.shape[1] % stride), (0, -x.shape[2] % stride), (0, 0)])
        return x.reshape(len(x), -1, stride, x.shape[2] // stride, stride, 1).mean(axis=(2, 4))

    for plane, middle, name in zip(predicted(pooled, None), middles, table["same"], strict=True):
        assert plane.shape[1::-1] == Image.open(name).size
        assert np.abs(centre(plane) - middle).max() < 1


@pytest.mark.parametrize("label_fields", [None, ["names"], ["names", "more"]])
@pytest.mark.parametrize("box_format", ["pascal_voc", "coco", "yolo", "albumentations"])
def test_every_box_format_of_albumentations(marked, box_format, label_fields):
    steps = [A.HorizontalFlip(p=1), A.Resize(64, 80)]
    transform = A.Compose(steps, A.BboxParams(box_format, label_fields=label_fields))
    options = {"color_mode": "grayscale", "shuffle": False, "workers": 0}
    x, y = kb.BucketLoader(marked, label_mode="boxes", transform=transform, output_size=(64, 80), **options)[0]
    np.testing.assert_allclose(y["boxes"][:, 0], [outline(image) for image in x], atol=0.5)
    assert y["labels"].tolist() == [[row] for row in range(len(SIZES))]


@pytest.mark.parametrize("extra", [{}, {"label_fields": ["names"]}, {"remove_invisible": False}])
@pytest.mark.parametrize("point_format", ["xy", "yx", "xya", "xys", "xyas", "xysa", "xyz"])
def test_every_keypoint_format_of_albumentations(marked, point_format, extra):
    transform = A.Compose([A.VerticalFlip(p=1), A.Rotate(20, p=1)], None, A.KeypointParams(point_format, **extra))
    for x, y in kb.BucketLoader(marked, label_mode="keypoints", transform=transform, color_mode="grayscale", workers=0):
        np.testing.assert_allclose(y[:, 0, 0], [[*centre(image), 2] for image in x], atol=0.3)


@pytest.mark.parametrize(
    ("mode", "y_col"), [("boxes", "label"), ("keypoints", "label"), ("segmentation", "mask"), ("image", "double")]
)
def test_workers_cache_and_pack_give_the_same_bytes(marked, tmp_path, mode, y_col):
    pixels = {"color_mode": "grayscale", "min_side": 64}
    kb.build_pack(marked, tmp_path / "marks.pack", **pixels)
    options = {"label_mode": mode, "y_col": y_col, "scales": (0.5, 1), "crop": (48, 48), "align": "random", **pixels}
    if mode == "boxes":
        options["transform"] = A.Compose([step() for step in STEPS.values()])
    found = []
    for how in (
        {"workers": 0},
        {"workers": 2, "use_multiprocessing": True, "cache": "1MB"},
        {"workers": 2, "use_multiprocessing": False, "pack": tmp_path / "marks.pack"},
    ):
        with kb.BucketLoader(marked, batch_size=2, **options, **how) as batches:
            found.append([epoch_bytes(batches, epoch) for epoch in (0, 1)])
    assert found[0] == found[1] == found[2] and found[0][0] != found[0][1]
