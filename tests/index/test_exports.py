"""The samples of what labelling tools and instruments write, against the counts and values that their sources state."""

import collections

import numpy as np
import pytest
from helpers import load, loader

import keras_buckets as kb


@pytest.fixture
def exports(data):
    return data / "tasks" / "exports"


def counts(table):
    return collections.Counter(label for labels in table["label"] for label in labels)


@pytest.mark.parametrize("annotations", ["dota8.yaml", "labels/{}"])
def test_turned_boxes_of_yolo(exports, annotations):
    wanted = {"train": {"plane": 2}, "val": {"basketball court": 3, "soccer ball field": 1, "baseball diamond": 2}}
    for split, objects in wanted.items():
        folder = exports / "yolo_obb"
        table = kb.build_index(folder / "images" / split, annotations=folder / annotations.format(split))
        names = loader(table, label_mode="instances").class_names
        assert len(table) == 2 and counts(table) == objects and (len(names), names[13]) == (15, "soccer ball field")
        for box, (outline,) in zip(table["boxes"][0], table["outlines"][0], strict=True):
            corners = outline.reshape(4, 2)
            assert box.tolist() == [*corners.min(axis=0), *corners.max(axis=0)]


def test_polygons_of_yolo(exports):
    table = kb.build_index(exports / "yolo_polygons" / "images", annotations=exports / "yolo_polygons" / "labels")
    assert len(table) == 5 and sum(map(len, table["outlines"])) == 14
    assert loader(table, label_mode="instances").class_names == [16, 22, 23, 45, 49, 50, 58, 75]


def test_run_lengths_of_coco(exports):
    table = kb.build_index(exports / "coco_rle", annotations=exports / "coco_rle" / "instances_val.json")
    batches = loader(table, label_mode="instances")
    x, y = batches[0]
    assert x.shape[:3] == (1, 10, 5) and batches.class_names == ["a", "b", "c"]
    assert (y["labels"].tolist(), y["masks"].sum(), y["ignore"].sum()) == ([[0]], 2, 20)


@pytest.mark.parametrize("annotations", ["train.xml", ""])
def test_cvat(exports, annotations):
    with pytest.warns(kb.BucketsWarning, match=r"(?s)Left out 3 shapes.*polyline ''.*polygon ''.*points 'label2'"):
        table = kb.build_index(exports / "cvat_xml" / "images", annotations=exports / "cvat_xml" / annotations)
    assert [boxes.tolist() for boxes in table["boxes"]] == [[[0, 2, 4, 4]], []]
    assert counts(table) == {"label1": 1} and loader(table, label_mode="boxes").class_names == ["label1", "label2"]


def test_labelme(exports):
    table = kb.build_index(exports / "labelme", annotations=exports / "labelme")
    assert table["wxh"].tolist() == ["500x375", "1210x907"] and table["label"][0] == ["bus", "bus", "car"]
    assert table["boxes"][0][1].tolist() == [1, 99, 107, 282]
    assert len(set(table["label"][1])) == len(table["outlines"][1]) == 4
    assert loader(table, label_mode="instances")[0][1]["masks"][0, 1].sum() == 106 * 183


def test_lines_and_their_transcripts(exports):
    table = kb.build_index(exports / "gt_txt_lines", labels="captions")
    texts = [path.read_text().removesuffix("\n") for path in sorted((exports / "gt_txt_lines").glob("*.gt.txt"))]
    assert len(texts) == 5 and table["text"].tolist() == texts
    lines = loader(table, label_mode="text", batch_size=1)
    assert sorted(lines.decode_text(y)[0] for _, y in lines) == sorted(texts)


def test_dicom(exports):
    found = [(image.shape, image.dtype, image.min(), image.max()) for image in load(exports / "dicom")]
    assert found == [((128, 128, 1), np.int16, 128, 2191), ((64, 64, 1), np.int16, 127, 2145)]


def test_depth(exports):
    table = kb.build_index([exports / "depth" / "frame-000000.color.jpg"])
    table["depth"] = str(exports / "depth" / "frame-000000.depth.png")
    _, y, weights = loader(table, y_col="depth", label_mode="map", ignore_value=0)[0]
    assert y.shape == (1, 480, 640, 1) and len(np.unique(y)) == 316 and (weights == 0).sum() == 33_257
    assert (y[y > 0].min(), y.max()) == (801, 3493)


def test_geotiff(exports):
    for options in ({}, {"color_mode": 6}):
        (bands,) = load([exports / "geotiff" / "L7_ETMs.tif"], **options)
        assert bands.shape == (352, 349, 6) and bands.dtype == np.uint8
        assert bands.mean(axis=(0, 1)).round(2).tolist() == [79.15, 67.57, 64.36, 59.24, 83.18, 59.98]
    (heights,) = load([exports / "geotiff" / "olinda_dem_utm25s.tif"])
    assert (heights.shape, heights.dtype, heights.min(), heights.max()) == ((111, 111, 1), np.float32, -1, 88)
    with pytest.raises(kb.InputError, match="color_mode=4"):
        load([exports / "geotiff" / "RGBA.uint16.tif"])
    (bands,) = load([exports / "geotiff" / "RGBA.uint16.tif"], color_mode=4)
    assert bands.shape == (411, 634, 4) and (bands[:, :, :3] == 10000).all() and set(bands[:, :, 3].flat) == {0, 255}
