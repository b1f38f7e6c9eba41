"""Instances and masks from outlines. That they follow the pixels is in test_marks.py."""

import json

import albumentations as A
import numpy as np
import pytest
from helpers import epoch_bytes, loader
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import keras_buckets as kb

SIZE = (20, 40)


def rectangle(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


def filled(left, top, right, bottom):
    plane = np.zeros(SIZE, bool)
    plane[top:bottom, left:right] = True
    return plane


def run_lengths(plane, *, compressed):
    if compressed:
        return {"size": SIZE, "counts": coco_mask.encode(np.asfortranarray(plane, np.uint8))["counts"].decode()}
    flat = plane.T.ravel()
    return {
        "size": SIZE,
        "counts": np.diff(np.flatnonzero(np.diff(flat, prepend=False, append=~flat[-1])), prepend=0).tolist(),
    }


def coco(folder, annotations, categories=None):
    """Three black images, with the ids 0 to 2."""
    for number in range(3):
        Image.new("L", SIZE[::-1]).save(folder / f"{number}.png")
    document = {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in range(3)],
        "categories": categories or [{"id": 1, "name": "ant"}, {"id": 2, "name": "bee"}],
        "annotations": [{"image_id": 0, "category_id": 1, **each} for each in annotations],
    }
    (folder / "coco.json").write_text(json.dumps(document))
    return kb.build_index(folder, annotations=folder / "coco.json")


PLANES = [filled(2, 2, 10, 8), filled(6, 4, 16, 12), filled(30, 10, 38, 20)]


@pytest.fixture
def table(tmp_path):
    """Image 0 has an object of each kind and a crowd, image 1 only a crowd that is a box, and image 2 nothing."""
    return coco(
        tmp_path,
        [
            {"segmentation": rectangle(2, 2, 10, 8), "category_id": 2},
            {"segmentation": run_lengths(filled(20, 0, 24, 20), compressed=False), "iscrowd": 1},
            {"segmentation": run_lengths(PLANES[1], compressed=True)},
            {"segmentation": run_lengths(PLANES[2], compressed=False)},
            {"image_id": 1, "bbox": [4, 4, 8, 8], "iscrowd": 1},
        ],
    )


def instances(table, **options):
    return loader(table, label_mode="instances", **options)[0][1]


@pytest.mark.parametrize("suffix", [None, "pkl", "parquet", "csv", "json", "jsonl"])
def test_every_kind_of_outline_is_drawn_exactly_also_after_a_file(table, tmp_path, suffix):
    if suffix:
        kb.write_index(table, tmp_path / f"index.{suffix}")
        table = kb.read_index(tmp_path / f"index.{suffix}")
    assert table["outlines"][0][0][0].tolist() == rectangle(2, 2, 10, 8)[0]
    y = instances(table)
    assert y["boxes"][0].tolist() == [[2, 2, 10, 8], [6, 4, 16, 12], [30, 10, 38, 20]]
    assert y["labels"].tolist() == [[1, 0, 0], [-1] * 3, [-1] * 3] and y["masks"].dtype == y["ignore"].dtype == bool
    assert (y["masks"][0] == PLANES).all() and not y["masks"][1:].any()
    assert (y["ignore"] == [filled(20, 0, 24, 20), filled(4, 4, 12, 12), filled(0, 0, 0, 0)]).all()


def test_masks_at_a_stride(table):
    y = instances(table, mask_stride=2)
    assert (y["masks"][0] == np.array(PLANES)[:, 1::2, 1::2]).all() and y["ignore"][0].sum() == 20
    assert instances(table, mask_stride=3)["masks"].shape == (3, 3, 7, 14)


def test_a_polygon_is_drawn_at_the_final_size(tmp_path):
    y = instances(coco(tmp_path, [{"segmentation": [[0, 0, 16, 0, 0, 16]]}]), height=160)
    assert len(np.unique(y["masks"][0, 0].sum(axis=1))) > 120  # An enlarged mask would have 16 steps.


@pytest.mark.parametrize(
    "how",
    [
        {"shapes": [(20, 20)], "shape_mode": "crop", "align": "top_left"},
        {"transform": A.Crop(0, 0, 20, 20), "output_size": (20, 20)},
    ],
)
def test_the_parts_of_an_object_are_dropped_together(tmp_path, how):
    bent = [[18, 25, 30, 25, 30, 2, 34, 2, 34, 30, 18, 30]]  # Its box reaches into the window, and it does not.
    outlines = [rectangle(30, 2, 38, 8), bent, rectangle(2, 2, 10, 8)]
    points = [[34, 5, 2], [32, 5, 2], [6, 5, 2]]
    table = coco(
        tmp_path,
        [
            {"segmentation": a, "keypoints": b, "category_id": 1 + (b[0] < 9)}
            for a, b in zip(outlines, points, strict=True)
        ],
    )
    y = instances(table, **how)
    assert y["labels"][0].tolist() == [1, -1, -1] and y["keypoints"][0, :, 0].tolist() == [[6, 5, 2], [0] * 3, [0] * 3]
    assert (y["masks"][0, 0] == PLANES[0][:, :20]).all() and not y["masks"][0, 1:].any()


def test_an_image_of_only_crowds_is_left_out_under_boxes_but_is_predicted(table):
    with pytest.warns(kb.BucketsWarning, match=r"(?s)1 image with only crowds.*1\.png"):
        boxes = loader(table, label_mode="boxes")
    assert boxes.rows(0).tolist() == [0, 2] and boxes.summary().dropped_rows == 1
    assert len(boxes.predict(lambda x: x.sum(axis=(1, 2, 3)))) == 3
    with pytest.warns(kb.BucketsWarning), pytest.raises(kb.InputError, match="All images show only crowds"):
        loader(table.iloc[1:2], label_mode="boxes", class_names=["ant"])


@pytest.mark.parametrize("transform", [None, A.HorizontalFlip(p=1)])
def test_outlines_serve_segmentation(table, transform):
    seq = loader(table, label_mode="segmentation", y_col="outlines", transform=transform)
    expected, across = np.where(PLANES[1] | PLANES[2], 1, PLANES[0] * 2), slice(None, None, -1 if transform else 1)
    for each in (seq, seq.like(table, transform=transform)):
        _, y, weights = each[0]
        assert each.class_names == ["background", "ant", "bee"] and (y[0][:, across] == expected).all()
        assert ((weights[0][:, across] == 0) == filled(20, 0, 24, 20)).all() and weights[2].all()


def test_workers_give_the_same_bytes_and_a_state_knows_the_outlines(table):
    options = {"label_mode": "instances", "transform": A.Compose([A.HorizontalFlip(), A.Rotate(20)]), "shuffle": True}
    with loader(table, **options, workers=2, use_multiprocessing=True) as processes:
        assert epoch_bytes(processes) == epoch_bytes(loader(table, **options))
    other = table.assign(outlines=[cell[::-1] for cell in table["outlines"]])
    with pytest.raises(kb.InputError, match="another table"):
        loader(other, **options).load_state_dict(processes.state_dict())


def test_predict_brings_masks_back_for_each_image(table):
    seq = loader(table, label_mode="instances", height=40, multiple_of=32)
    y = seq[0][1]
    used = y["labels"] >= 0
    detections = [{"boxes": y["boxes"][row][used[row]], "masks": y["masks"][row][used[row], None]} for row in range(3)]
    found = seq.predict(lambda x: detections, original_size=True)
    assert (found[0]["masks"][:, 0] == PLANES).all() and found[2]["masks"].shape == (0, 1, *SIZE)
    np.testing.assert_allclose(found[0]["boxes"], table["boxes"][0], atol=1e-4)
    assert (seq.predict(lambda x: y, original_size=True)["masks"][0] == PLANES).all()


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([{"bbox": [1, 1, 4, 4]}], r'needs the column.*"boxes"'),
        ([{"bbox": [1, 1, 4, 4]}, {"segmentation": rectangle(1, 1, 4, 4)}], r'0\.png.*no outline.*"boxes"'),
        ([{"segmentation": [[1, 1, 4, 4, 5]]}], "annotation 1.*x, y, x, y"),
        ([{"segmentation": {"size": SIZE, "counts": [3, 4]}}], "annotation 1.*add up to 40x20"),
        ([{"segmentation": {"size": SIZE[::-1], "counts": [790, 10]}, "bbox": [1, 1, 4, 4]}], r"0\.png.*another size"),
    ],
)
def test_bad_outlines(tmp_path, annotations, message):
    with pytest.raises(kb.InputError, match=message):
        instances(coco(tmp_path, annotations))


def test_a_list_of_points_is_one_polygon_and_a_broken_outline_spoils_no_box(tmp_path):
    table = coco(tmp_path, [{"segmentation": [[2, 2], [10, 2], [10, 8], [2, 8]]}])
    assert (instances(table)["masks"][0, 0] == PLANES[0]).all()
    table = coco(
        tmp_path, [{"segmentation": rectangle(2, 2, 10, 8)}, {"segmentation": [[1, 2, 3]], "bbox": [1, 1, 4, 4]}]
    )
    assert loader(table, label_mode="boxes")[0][1]["boxes"][0, 1].tolist() == [1, 1, 5, 5]
    with pytest.raises(kb.InputError, match="no outline"):
        instances(table)


def test_run_lengths_are_turned_with_their_image(table):
    turned = kb.add_rotations(table.head(1)).iloc[1:2]
    assert (instances(turned)["masks"][0] == np.rot90(PLANES, axes=(1, 2))).all()


FACE = {"bbox": [4, 4, 30, 12], "keypoints": [30, 6, 2, 20, 10, 2, 8, 6, 1]}


def face(*names, number=1):
    return {"id": number, "name": f"face {number}", "keypoints": names}


def mirror(image, keypoints):
    return {"image": image[:, ::-1], "keypoints": keypoints * [-1, 1, 1] + [image.shape[1] - 1, 0, 0]}


@pytest.mark.parametrize(
    "names", [("left_eye", "nose", "right_eye"), ("LEye", "Nose", "REye"), ("eye.l", "lip", "eye.r")]
)
@pytest.mark.parametrize(
    "transform", [A.HorizontalFlip(p=1), A.Compose([A.VerticalFlip(p=1), A.Affine(rotate=(180, 180), p=1)]), mirror]
)
def test_a_mirror_swaps_left_and_right(tmp_path, names, transform):
    kb.write_index(coco(tmp_path, [FACE], [face(*names)]), tmp_path / "index.csv")
    y = loader(tmp_path / "index.csv", label_mode="keypoints", transform=transform)[0][1]
    np.testing.assert_allclose(y[0, 0], [[32, 6, 1], [20, 10, 2], [10, 6, 2]], atol=1e-3)


def test_two_mirrors_swap_nothing_and_flip_pairs_overrides_the_annotations(tmp_path):
    table = coco(tmp_path, [FACE], [face("left", "nose", "right")])

    def across(steps, **options):
        return instances(table, transform=A.Compose(steps), **options)["keypoints"][0, 0, :, 0].tolist()

    flip = A.HorizontalFlip(p=1)
    assert across([flip, A.VerticalFlip(p=1)]) == across([flip], flip_pairs=[]) == [10, 20, 32]
    assert across([flip], flip_pairs=[(0, 1)]) == [20, 10, 32]
    as_list, as_array = (loader(table, label_mode="keypoints", flip_pairs=kind([(0, 1)])) for kind in (list, np.array))
    assert as_list.state_dict() == as_array.state_dict() != loader(table, label_mode="keypoints").state_dict()
    for pairs in ([0, 1], [(0, 3)], [(0, 1), (1, 2)], [("left", "right")]):
        with pytest.raises(kb.InputError, match="flip_pairs must be pairs"):
            across([flip], flip_pairs=pairs)


def test_classes_that_swap_different_keypoints_cannot_be_mirrored(tmp_path):
    categories = [face("left", "nose", "right"), face("left", "right", "tail", number=2)]
    table = coco(tmp_path, [FACE, {**FACE, "category_id": 2}], categories)
    assert instances(table, transform=A.InvertImg())["keypoints"][0, 0, 0].tolist() == [30, 6, 2]
    with pytest.raises(kb.InputError, match="flip_pairs"):
        instances(table, transform=A.HorizontalFlip(p=1))


def test_yolo_gives_flip_pairs_and_outlines(tmp_path):
    Image.new("L", SIZE[::-1]).save(tmp_path / "a.png")
    (tmp_path / "data.yaml").write_text("names: [face]\nkpt_shape: [2, 2]\nflip_idx: [1, 0]")
    (tmp_path / "a.txt").write_text("0 .5 .5 .8 .8 .75 .5 .125 .5")
    y = instances(kb.build_index(tmp_path, annotations=tmp_path), transform=A.HorizontalFlip(p=1))
    assert y["keypoints"][0, 0, :, 0].tolist() == [35, 10] and "masks" not in y
    (tmp_path / "data.yaml").write_text("names: [face]")
    (tmp_path / "a.txt").write_text("0 .05 .1 .25 .1 .25 .4 .05 .4")
    assert (instances(kb.build_index(tmp_path, annotations=tmp_path))["masks"][0, 0] == PLANES[0]).all()


@pytest.mark.parametrize("options", [{}, {"max_side": 400}])
def test_real_masks_agree_with_pycocotools(data, options):
    folder = data / "tasks" / "boxes" / "tiny_coco"
    truth = COCO(name := folder / "annotations" / "instances_train2017.json")
    table, overlaps = kb.build_index(folder / "train2017", annotations=name), []
    seq = loader(table, label_mode="instances", batch_size=1, **options)
    for index, (_, y) in enumerate(seq):
        entries = truth.imgToAnns[int(table["filename"][seq.rows(index)[0]][-16:-4])]
        assert y["ignore"].any() == any(entry["iscrowd"] for entry in entries)
        objects = [entry for entry in entries if not entry["iscrowd"]]
        assert (y["labels"] >= 0).sum() == len(objects)
        for mask, entry in zip(y["masks"][0], objects, strict=False):
            if entry["area"] > 96**2:
                true = np.asarray(Image.fromarray(truth.annToMask(entry)).resize(mask.shape[::-1], Image.NEAREST)) > 0
                overlaps.append((mask & true).sum() / (mask | true).sum())
    print(len(overlaps), min(overlaps), np.mean(overlaps))
    assert len(overlaps) > 50 and min(overlaps) > 0.9


def test_plot_draws_each_mask_and_the_crowds(table):
    first, _, empty = kb.plot.batch(loader(table, label_mode="instances")).axes
    drawn = [~np.ma.getmaskarray(image.get_array()) for image in first.images[1:]]
    assert (np.array(drawn) == [filled(20, 0, 24, 20), *PLANES]).all() and len(first.patches) == 3 and not empty.patches


def test_a_table_without_any_keypoint_keeps_the_form_of_training(tmp_path):
    table = coco(tmp_path, [FACE])
    training = loader(table, label_mode="instances")
    y = training.like(table.tail(2))[0][1]
    assert y.keys() == training[0][1].keys() and y["keypoints"].shape == (2, 1, 3, 3) and not y["keypoints"].any()
