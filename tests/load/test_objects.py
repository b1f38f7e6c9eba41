"""Boxes and keypoints as the user gets them. That they follow the pixels is in test_marks.py."""

import albumentations as A
import cv2
import keras
import numpy as np
import pytest
from helpers import painted

import keras_buckets as kb

BOXES = [[[2, 4, 10, 8], [30, 0, 50, 20]], [], [[0, 0, 4, 4], [16, 2, 24, 6], [36, 16, 40, 20]]]


@pytest.fixture
def table(tmp_path):
    points = [[[[2, 4, 2], [20, 10, 1]]], [], [[[20, 5, 2], [7, 7, 0]], [[39, 19, 2], [21, 6, 2]]]]
    return painted(tmp_path, [(20, 40)] * 3).assign(boxes=BOXES, label=[["b", "a"], [], list("acb")], keypoints=points)


def target(table, mode="boxes", **options):
    return kb.BucketLoader(table, label_mode=mode, shuffle=False, workers=0, **options)[0][1]


def test_the_classes_of_boxes_come_from_box_label_only_if_label_is_the_images_own(table):
    table["box_label"] = [["x", "x"], [], list("yyy")]
    assert target(table)["labels"][2].tolist() == [0, 2, 1]
    assert target(table.assign(label="photo"))["labels"][2].tolist() == [1, 1, 1]


def test_boxes_are_clipped_and_padded_and_an_empty_image_stays(table):
    y, none = target(table), [-1] * 4
    assert y["boxes"].tolist() == [[[2, 4, 10, 8], [30, 0, 40, 20], none], [none] * 3, BOXES[2]]
    assert y["labels"].tolist() == [[1, 0, -1], [-1] * 3, [0, 2, 1]]
    assert (y["boxes"].dtype, y["labels"].dtype) == (np.float32, np.int32)


def test_a_box_that_is_cut_away_takes_its_label_along(table):
    y = target(table, shapes=[(20, 20)], shape_mode="crop")
    assert y["labels"].tolist() == [[-1] * 3, [-1] * 3, [2, -1, -1]] and y["boxes"][2, 0].tolist() == [6, 2, 14, 6]


def test_a_box_is_clipped_to_its_image_and_not_to_the_padding(table):
    assert target(table, shapes=[(20, 60)])["boxes"][0, 1].tolist() == [40, 0, 50, 20]


@pytest.mark.parametrize(
    "name", ["yxyx", "xywh", "center_xywh", "center_yxhw", "rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh"]
)
def test_formats_are_those_of_keras(table, name):
    plain, y = target(table), target(table, bounding_box_format=name)
    real = plain["labels"] >= 0
    expected = keras.utils.bounding_boxes.convert_format(plain["boxes"], "xyxy", name, height=20, width=40)
    np.testing.assert_allclose(y["boxes"][real], keras.ops.convert_to_numpy(expected)[real], atol=1e-5)
    assert (y["boxes"][~real] == -1).all()
    loader = kb.BucketLoader(table, label_mode="boxes", bounding_box_format=name, shuffle=False, workers=0, height=40)
    back = loader.predict(lambda x: loader[0][1], original_size=True)
    np.testing.assert_allclose(back["boxes"], y["boxes"], atol=1e-4)


def test_a_point_that_leaves_the_image_becomes_invisible(table):
    y, none = target(table, "keypoints", shapes=[(20, 20)], shape_mode="crop"), [0, 0, 0]
    assert y.dtype == np.float32
    assert y.tolist() == [[[none, [10, 10, 1]], [none] * 2], [[none] * 2] * 2, [[[10, 5, 2], none], [none, [11, 6, 2]]]]


@pytest.mark.parametrize("remove", [True, False])
def test_points_keep_their_places_when_a_transform_cuts_some(table, remove):
    params = A.KeypointParams("xy", remove_invisible=remove)
    transform = A.Compose([A.Crop(10, 0, 30, 20)], keypoint_params=params)
    expected = target(table, "keypoints", shapes=[(20, 20)], shape_mode="crop")
    np.testing.assert_allclose(target(table, "keypoints", transform=transform, output_size=(20, 20)), expected)


@pytest.mark.parametrize("label_fields", [None, ["kinds"]])
def test_boxes_keep_their_labels_when_a_transform_drops_some(table, label_fields):
    transform = A.Compose([A.Crop(12, 0, 40, 20)], A.BboxParams("coco", label_fields, min_area=20))
    y = target(table, transform=transform, output_size=(20, 28))
    assert y["labels"].tolist() == [[0, -1, -1], [-1] * 3, [2, -1, -1]]
    np.testing.assert_allclose(y["boxes"][2, 0], [4, 2, 12, 6], atol=1e-3)


def test_a_pipeline_with_label_fields_serves_prediction_too(table):
    transform = A.Compose([A.ToFloat()], A.BboxParams("coco", ["kinds"]))
    loader = kb.BucketLoader(table, label_mode="boxes", transform=transform, workers=0)
    assert loader.like(table["filename"].tolist(), transform=transform)[0].dtype == np.float32


def test_a_function_gets_boxes_with_their_class(table):
    def swap(image, bboxes):
        return {"image": image, "bboxes": bboxes[::-1]}

    assert target(table, transform=swap)["labels"].tolist() == [[0, 1, -1], [-1] * 3, [1, 2, 0]]
    with pytest.raises(kb.InputError, match=r"row 0.*000\.png.*must return 'bboxes'"):
        target(table, transform=lambda image, bboxes: {"image": image})


def test_a_wrapped_pipeline_without_params_is_refused(table):
    flip = A.Compose([A.HorizontalFlip()])
    with pytest.raises(kb.InputError, match="without bbox_params"):
        kb.BucketLoader(table, label_mode="boxes", transform=lambda **targets: flip(**targets))


@pytest.mark.parametrize("mode", ["boxes", "keypoints"])
def test_a_mirrored_border_that_copies_objects_is_an_error(table, mode):
    transform = A.Compose([A.Affine(scale=0.3, border_mode=cv2.BORDER_REFLECT_101, p=1)])
    with pytest.raises(kb.InputError, match="BORDER_CONSTANT"):
        target(table, mode, transform=transform)


def test_tensors_and_device_arrays(table):
    y = kb.BucketLoader(table, framework="torch", label_mode="boxes", workers=0)[0][1]
    assert (str(y["boxes"].dtype), str(y["labels"].dtype)) == ("torch.float32", "torch.int64")
    y = kb.BucketLoader(table, framework="jax", label_mode="boxes", workers=0, shuffle=False)[0][1]
    np.testing.assert_array_equal(y["boxes"], target(table)["boxes"])


def test_coordinates_as_raw_labels_are_refused_when_pixels_move(table):
    table = table.assign(nose_x=3.0, nose_y=4.0)
    assert target(table, "raw", y_col=["nose_x", "nose_y"]).tolist() == [[3, 4]] * 3
    with pytest.raises(kb.InputError, match=r"nose_x.*label_mode=\"keypoints\""):
        target(table, "raw", y_col=["nose_x", "nose_y"], max_side=10)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"boxes": [[], [[1, 2, 3]], []]}, {}, r"row 1.*001\.png.*\[x1, y1, x2, y2\]"),
        ({"boxes": [[], [], [[1, 2, 3, np.nan]]]}, {}, "row 2.*finite"),
        ({"boxes": [[], [], [[9, 2, 3, 4]]]}, {}, "row 2.*ends before it begins"),
        ({"boxes": [[[0.1, 0.2, 0.5, 0.5]], [], []]}, {}, "between 0 and 1"),
        ({"label": [["a"], [], list("abc")]}, {}, "row 0.*2 boxes but 1 classes"),
        ({}, {"class_names": ["a", "b"]}, "row 2.*'c'"),
        ({}, {"bounding_box_format": "coco"}, "xywh"),
        ({}, {"batch_transform": lambda x: x}, "batch_transform would move the pixels"),
        ({}, {"class_weight": {0: 2}}, "weight_col"),
        ({"keypoints": [[[[1, 2, 2]]], [], [[[1, 2, 2]] * 2]]}, {"mode": "keypoints"}, "row 2.*all of one length"),
    ],
)
def test_bad_input(table, columns, options, message):
    with pytest.raises(kb.InputError, match=message):
        target(table.assign(**columns), **options)
