"""Declared classes, turned boxes, the units of coordinates, and the shapes of LabelMe and CVAT."""

import base64
import gc
import json

import numpy as np
import pandas as pd
import pytest
from containers import encoded, write_parquet, write_tfrecord
from helpers import loader
from PIL import Image, ImageOps

import keras_buckets as kb


@pytest.fixture
def folder(tmp_path):
    Image.new("L", (100, 80)).save(tmp_path / "a.png")
    return tmp_path


def index(folder, name, text, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return kb.build_index(folder, annotations=folder / name, **options)


def coco(*annotations, categories=({"id": 1, "name": "pen"},)):
    listed = [{"image_id": 1, "category_id": 1, **each} for each in annotations]
    return json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "categories": categories, "annotations": listed})


def cvat(shapes, labels=("pen",)):
    declared = "".join(f"<label><name>{name}</name></label>" for name in labels)
    image = f'<image name="a.png" width="100" height="80">{shapes}</image>'
    return f"<annotations><meta><job><labels>{declared}</labels></job></meta>{image}</annotations>"


def labelme(*shapes, **more):
    listed = [{"label": "pen", **each} for each in shapes]
    return json.dumps({"imagePath": "..\\old\\a.png", "imageHeight": 80, "imageWidth": 100, "shapes": listed, **more})


def masks(table):
    return loader(table, label_mode="instances")[0][1]["masks"][0]


BOX = '<box label="pen" xtl="20" ytl="35" xbr="80" ybr="45" {}/>'
VOC = (
    "<annotation><object><name>{}</name><bndbox><xmin>20</xmin><ymin>35</ymin><xmax>80</xmax><ymax>45</ymax></bndbox>"
    "{}</object></annotation>"
)
KINDS = [{"id": 9, "name": "wasp"}, {"id": 1, "name": "pen"}, {"id": 4, "name": "ant"}]


@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "jsonl"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("coco.json", coco({"bbox": [20, 35, 60, 10]}, categories=KINDS)),
        ("cvat.xml", cvat(BOX.format(""), ["wasp", "pen", "ant"])),
        ("data.yaml", "names: {2: ant, 0: wasp, 1: pen}"),
    ],
    ids=["coco", "cvat", "yolo"],
)
def test_declared_classes_stay_in_their_order(folder, name, text, suffix):
    (folder / "a.txt").write_text("1 0.5 0.5 0.6 0.125")
    kb.write_index(table := index(folder, name, text), path := folder / f"index.{suffix}")
    for source in (table, path, pd.concat([table, table]), table[table["width"] > 1]):
        batches = loader(source, label_mode="boxes")
        assert batches.class_names == ["wasp", "pen", "ant"] and batches[0][1]["labels"][0].tolist() == [1]
    assert loader(table.assign(label=[["new"]]), label_mode="boxes").class_names == ["new"]
    config = loader(table, label_mode="boxes", class_names=["pen"]).get_config()
    assert kb.BucketLoader.from_config(config, table)[0][1]["labels"].tolist() == [[0]]


def test_a_class_label_keeps_its_numbers_in_every_split(tmp_path):
    images = [encoded(np.full((4, 4), grey, np.uint8)) for grey in range(6)]
    features = {"label": {"_type": "ClassLabel", "names": ["wasp", "bee", "cat", "ant"]}}
    table = kb.build_index(write_parquet(tmp_path / "a.parquet", {"image": images, "label": [1] * 5 + [3]}, features))
    for part in (table, *kb.split_index(table, test_size=0.5, stratify="label")):
        assert loader(part).class_names == ["wasp", "bee", "cat", "ant"]
        assert loader(part)[0][1].tolist() == part["label_class_number"].tolist()
    assert loader(table, balance="label").summary().rows == 6
    table.attrs = {}  # So an earlier release stored it.
    assert loader(table).class_names == ["bee", "ant"]


def test_categories_of_one_name_stay_apart(folder):
    birds = [{"id": 1, "name": "crane", "supercategory": "bird"}, {"id": 2, "name": "crane"}]
    table = index(folder, "a.json", coco({"bbox": [1, 1, 9, 9]}, categories=birds))
    assert loader(table, label_mode="boxes").class_names == ["crane (1)", "crane (2)"]
    roboflow = [{"id": 0, "name": "pen", "supercategory": "none"}, {"id": 1, "name": "pen", "supercategory": "pen"}]
    table = index(folder, "a.json", coco({"bbox": [1, 1, 9, 9]}, categories=roboflow))
    assert loader(table, label_mode="boxes").class_names == ["pen (0)", "pen"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", coco({"bbox": [20, 35, 60, 10], "segmentation": [], "attributes": {"rotation": 90}})),
        ("a.xml", cvat(BOX.format('rotation="90"'))),
        (
            "a.xml",
            VOC.format("pen", "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"),
        ),
        ("a.json", labelme({"shape_type": "rotation", "points": [[55, 10], [55, 70], [45, 70], [45, 10]]})),
    ],
    ids=["coco", "cvat", "voc", "labelme"],
)
def test_a_turned_box_gives_the_box_around_it_and_keeps_its_outline(folder, name, text):
    table = index(folder, name, text)
    assert table["boxes"][0].tolist() == [[45, 10, 55, 70]] and masks(table)[0, 10:70, 45:55].all()
    assert masks(table).sum() == 600


def test_a_box_turns_clockwise_and_upright_ones_beside_it_have_outlines_too(folder):
    turned, upright = masks(index(folder, "a.xml", cvat(BOX.format('rotation="30"') + BOX.format(""))))
    assert turned[52, 71] and not turned[28, 71] and upright.sum() == 600
    assert "outlines" not in index(folder, "a.xml", cvat(BOX.format(""))).columns


def test_the_shapes_of_cvat(folder):
    shapes = (
        '<polygon label="pen" points="2,2;12,2;12,7;2,7"/><ellipse label="pen" cx="50" cy="40" rx="20" ry="10"/>'
        '<mask label="pen" rle="1, 2, 1, 2" left="7" top="5" width="3" height="2"/><tag label="blurred"/>'
    )
    table = index(folder, "a.xml", cvat(shapes))
    polygon, ellipse, mask = masks(table)
    assert table["boxes"][0].tolist() == [[2, 2, 12, 7], [30, 30, 70, 50], [8, 5, 10, 7]] and table["tags"][0] == [
        "blurred"
    ]
    assert polygon.sum() == 50 and ellipse.sum() == pytest.approx(np.pi * 200, rel=0.02)
    assert np.argwhere(mask).tolist() == [[5, 8], [5, 9], [6, 8], [6, 9]]
    joints = '<points outside="0" points="5,6"/><points outside="1" points="0,0"/><points occluded="1" points="9,16"/>'
    table = index(folder, "a.xml", cvat(f'<skeleton label="pen">{joints}</skeleton>'))
    assert table["keypoints"][0].tolist() == [[[5, 6, 2], [0, 0, 0], [9, 16, 1]]]
    assert table["boxes"][0].tolist() == [[5, 6, 9, 16]]


def test_the_shapes_of_labelme(folder):
    patch = base64.b64encode(encoded(np.array([[0, 1, 1], [0, 0, 1]], np.uint8))).decode()
    text = labelme(
        {"shape_type": "rectangle", "points": [[20, 18], [3, 4]]},
        {"points": [[0, 0], [4, 0], [4, 4], [0, 4]], "group_id": 1},
        {"shape_type": "circle", "points": [[50, 40], [56, 48]]},
        {"points": [[10, 0], [12, 0], [12, 4], [10, 4]], "group_id": 1},
        {"shape_type": "mask", "points": [[7, 5], [9, 6]], "mask": patch},
        {"shape_type": "point", "points": [[1, 1]]},
        flags={"blurred": True, "dark": False},
    )
    with pytest.warns(kb.BucketsWarning, match=r"(?s)Left out 1 shape.*shape 6: point"):
        table = index(folder, "renamed.json", text)
    assert table["boxes"][0].tolist() == [[3, 4, 20, 18], [0, 0, 12, 4], [40, 30, 60, 50], [8, 5, 10, 7]]
    assert masks(table).sum(axis=(1, 2))[[0, 1, 3]].tolist() == [17 * 14, 24, 3] and table["tags"][0] == ["blurred"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", cvat('<box label="pen" xtl="1"/>'), r"a\.xml, line 1 lacks the key 'ytl'"),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.xml", "<PcGts/>", "<PcGts>.*neither"),
        ("a.xml", '<?xml version="1.0" encoding="ANSI"?><annotation/>', r"a\.xml is not valid XML"),
        ("a.json", labelme({"points": "many"}), r"a\.json, shape 1 is not valid for LabelMe"),
    ],
    ids=range(5),
)
def test_faults_name_the_place_and_the_format(folder, name, text, message):
    with pytest.raises(kb.InputError, match=message):
        index(folder, name, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf8", "utf-16", "GB2312", "Shift_JIS"])
def test_xml_is_read_in_the_encoding_that_it_declares(folder, encoding):
    text = VOC.format("猫", "")
    assert index(folder, "a.xml", f'<?xml version="1.0" encoding="{encoding}"?>{text}'.encode(encoding))["label"][
        0
    ] == ["猫"]
    assert index(folder, "a.xml", text.encode("gbk"), encoding="gbk")["label"][0] == ["猫"]


@pytest.mark.parametrize("way", ["annotations", "labels", "source", "loader"])
@pytest.mark.parametrize("key", ["category", "categories"])
def test_the_objects_of_a_metadata_file(folder, way, key):
    objects = {"bbox": [[2, 3, 10, 8], [20, 5, 4, 4]], key: [0, 1]}
    (path := folder / "metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "objects": objects, "by": "x"}))
    table = (
        path if way == "loader" else kb.build_index(path) if way == "source" else kb.build_index(folder, **{way: path})
    )
    batches = loader(table, label_mode="boxes")
    assert batches[0][1]["boxes"].tolist() == [[[2, 3, 12, 11], [20, 5, 24, 9]]] and batches.table["by"][0] == "x"


@pytest.mark.parametrize(
    ("name", "text", "box_format"),
    [
        ("a.csv", "filename,x,y,w,h\n" + "a.png,0.7,0.75,0.4,0.25\n" * 9, "rel_center_xywh"),
        ("a.csv", "filename,XMin,YMin,XMax,YMax\n" + "a.png,0.5,0.625,0.9,0.875\n" * 9, "rel_xyxy"),
        ("a.csv", "filename,x,y,w,h\n" + "a.png,70,60,40,20\n" * 9, "center_xywh"),
        ("a.csv", "filename,x1,y1,x2,y2\n" + "a.png,50,50,40,20\n" * 9, "xywh"),
        ("a.json", coco(*[{"bbox": [50, 50, 90, 70]}] * 49, {"bbox": [50, 50, 104, 70]}), "xyxy"),
        ("data.yaml", "names: [pen]", "center_xywh"),
    ],
    ids=range(6),
)
def test_boxes_that_contradict_their_format_are_refused(folder, name, text, box_format):
    (folder / "a.txt").write_text("0 70 60 40 20")
    with pytest.raises(kb.InputError, match=f'"{box_format}".*bounding_box_format|bounding_box_format="{box_format}"'):
        index(folder, name, text)
    assert index(folder, name, text, bounding_box_format=box_format)["boxes"][0][0].round(6).tolist() == [
        50,
        50,
        90,
        70,
    ]


def test_a_few_boxes_may_overhang(folder):
    table = index(folder, "a.json", coco(*[{"bbox": [10, 10, 30, 30]}] * 3, *[{"bbox": [60, 50, 70, 60]}] * 2))
    assert table["boxes"][0][[0, 4]].tolist() == [[10, 10, 40, 40], [60, 50, 130, 110]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("stated", ["nothing", "stored", "displayed"])
def test_the_boxes_of_a_tfrecord_follow_the_orientation(tmp_path, orientation, stated):
    (pixels := np.zeros((40, 80), np.uint8))[4:16, 8:24], (tags := Image.Exif())[274] = 255, orientation
    (path := tmp_path / "a.png").write_bytes(data := encoded(pixels, exif=tags))
    seen = ImageOps.exif_transpose(Image.open(path)) if stated == "displayed" and orientation > 4 else Image.open(path)
    corners = np.divide(seen.getbbox(), seen.size * 2).tolist()
    record = {f"image/object/bbox/{key}": x for key, x in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)}
    record |= {} if stated == "nothing" else {"image/height": seen.height, "image/width": seen.width}
    table = kb.build_index(write_tfrecord(tmp_path / "a.record", [{"image/encoded": data, **record}]))
    x, y = loader(table, label_mode="boxes")[0]
    assert y["boxes"][0, 0].round().tolist() == list(Image.fromarray(x[0, :, :, 0]).getbbox())


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was_after_an_error(folder, collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(kb.InputError, match="not valid JSON"):
            index(folder, "a.json", "{")
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
