"""Whatever happens to the pixels happens to the targets that lie on them, and `predict` can undo it.

Each image is black, with one bright square. Its place is read back from the batch's pixels.
"""

import albumentations as A
import numpy as np
import pandas as pd
import pytest
from helpers import epoch_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb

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
        image.save(names["filename"], exif=exif)
        Image.fromarray(pixels // 255).save(names["mask"])
        Image.fromarray(pixels).save(names["same"])
        Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(names["double"])
        places = {"boxes": [[left, top, left + SIDE, top + SIDE]], "keypoints": [[[left + 6, top + 6, 2]]]}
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
        "interpolation": draw(st.sampled_from(["fast", "bilinear"])),
        "remainder": draw(st.sampled_from(["keep", "fill"])),
        "seed": draw(st.integers(0, 99)),
        "color_mode": "grayscale",
        "batch_size": 3,
        "workers": 0,
    }


@settings(max_examples=100)
@given(
    options=geometries(),
    mode=st.sampled_from(["boxes", "keypoints", "segmentation", "image"]),
    steps=st.lists(st.sampled_from(list(STEPS)), unique=True),
    turned=st.booleans(),
)
def test_targets_follow_the_mark(marked, options, mode, steps, turned):
    table = kb.add_rotations(marked).iloc[1::3] if turned else marked
    y_col = {"segmentation": "mask", "image": "same" if steps else "double"}.get(mode, mode)
    transform = A.Compose([STEPS[step]() for step in steps]) if steps else None
    batches = kb.BucketLoader(table, label_mode=mode, y_col=y_col, transform=transform, **options)
    for number in range(len(batches)):
        x, y, *_ = batches[number]
        for place, image in enumerate(x):
            if mode == "boxes":
                assert np.abs(y["boxes"][place, 0] - outline(image)).max() < 1
                if (row := batches.rows(number)[place]) >= 0:
                    assert [batches.class_names[y["labels"][place, 0]]] == table["label"].iloc[row]
            elif mode == "keypoints":
                assert np.abs(y[place, 0, 0] - [*centre(image), 2]).max() < 0.5
            else:
                assert np.abs(centre(y[place]) * len(image) / len(y[place]) - centre(image)).max() < 1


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
