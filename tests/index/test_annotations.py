"""Boxes and keypoints as labelling tools export them."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_buckets as kb

SIZES = {"a.jpg": (40, 20), "b.jpg": (20, 40), "c.jpg": (10, 10)}  # Width first, as the formats have it.
OBJECTS = {
    "a.jpg": [("cat", [4, 2, 14, 12]), ("dog", [20, 0, 40, 20])],
    "b.jpg": [("dog", [0, 10, 10, 30])],
    "c.jpg": [],
}


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name, size in SIZES.items():
        Image.new("L", size).save(tmp_path / "images" / name)
    return tmp_path / "images"


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def coco(folder, change=lambda document: None):
    ids, kinds = {"a.jpg": 17, "b.jpg": 3, "c.jpg": 900}, {"cat": 90, "dog": 2}
    document = {
        "images": [{"id": ids[name], "file_name": name, "width": w, "height": h} for name, (w, h) in SIZES.items()],
        "categories": [{"id": 0, "name": "animals"}, *({"id": number, "name": name} for name, number in kinds.items())],
        "annotations": [
            {"image_id": ids[name], "category_id": kinds[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
            for name, things in OBJECTS.items()
            for label, (x1, y1, x2, y2) in things
        ],
    }
    change(document)
    return written(folder / "coco.json", json.dumps(document))


def voc(folder):
    for name, (width, height) in SIZES.items():
        things = "".join(
            f"<object><name>{label}</name><part><name>head</name></part><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}.0</xmax><ymax>{y2}</ymax></bndbox></object>"
            for label, (x1, y1, x2, y2) in OBJECTS[name]
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>before renaming.png</filename>{size}{things}</annotation>"
        written(folder / "voc" / name.replace("jpg", "xml"), text)
    return folder / "voc"


def yolo(folder, names_file="classes.txt", names="dog\ncat\n"):
    for name, (width, height) in SIZES.items():
        lines = [
            f"{int(label == 'cat')} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} {(x2 - x1) / width} "
            f"{(y2 - y1) / height}\r\n"
            for label, (x1, y1, x2, y2) in OBJECTS[name]
        ]
        written(folder / "labels" / name.replace("jpg", "txt"), "".join(lines))
    written(folder / names_file, names)
    return folder / "labels"


def yolo_yaml(folder):
    yolo(folder, "data.yaml", "train: images\nnames:\n  0: dog\n  1: cat\n")
    return folder / "data.yaml"


def frame(folder=None):
    rows = [(name, label, *box) for name, things in OBJECTS.items() for label, box in things or [(None, [None] * 4)]]
    return pd.DataFrame(rows, columns=["filename", "class", "xmin", "ymin", "xmax", "ymax"])


def sheet(folder):
    table = frame().eval("w = xmax - xmin\nh = ymax - ymin").drop(columns=["xmax", "ymax"])
    return written(folder / "boxes.csv", table.rename(columns={"xmin": "X", "ymin": "Y"}).to_csv(index=False, sep=";"))


def objects(table):
    return {
        row.filename.rpartition("/")[2]: list(zip(row.label, row.boxes.round(6).tolist(), strict=True))
        for row in table.itertuples()
    }


@pytest.mark.parametrize("export", [coco, voc, yolo, yolo_yaml, sheet, frame])
def test_all_formats_give_one_table(images, export):
    table = kb.build_index(images, annotations=export(images.parent))
    assert objects(table) == OBJECTS
    declared = {coco: ["animals", "cat", "dog"], yolo: ["dog", "cat"], yolo_yaml: ["dog", "cat"]}
    assert kb.BucketLoader(table, label_mode="boxes").class_names == declared.get(export, ["cat", "dog"])


@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "json", "jsonl"])
def test_the_index_stores_them(images, suffix):
    def with_points(document):
        document["annotations"][0]["keypoints"] = [5, 6.25, 2, 0, 0, 0]
        document["categories"][1]["name"] = "007"

    table = kb.build_index(images, annotations=coco(images.parent, with_points))
    kb.write_index(table, path := images.parent / f"index.{suffix}")
    again = kb.read_index(path)
    assert objects(again) == objects(table) and again["label"][0] == ["007", "dog"]
    assert [each.shape for each in again["keypoints"]] == [(2, 2, 3), (1, 2, 3), (0, 2, 3)]
    for source in (again, path):
        y = kb.BucketLoader(source, label_mode="keypoints", shuffle=False, workers=0)[0][1]
        assert y[0, 0].tolist() == [[5, 6.25, 2], [0, 0, 0]]
    parts = kb.split_index(again, test_size=1 / 3)
    assert objects(pd.concat(parts)) == objects(table)


def test_classes_under_an_unknown_name_are_not_merged_in_silence(images):
    with pytest.raises(kb.InputError, match=r"\['species'\].*name it 'label'"):
        kb.build_index(images, annotations=frame().rename(columns={"class": "species"}))
    assert kb.build_index(images, annotations=frame().drop(columns="class"))["label"][1] == ["object"]


def test_a_crowd_is_no_box(images):
    path = coco(images.parent, lambda document: document["annotations"][2].update(iscrowd=1))
    table = kb.build_index(images, annotations=path)
    assert objects(table) == {**OBJECTS, "b.jpg": []} and sum(map(len, table["crowds"])) == 1


def test_an_image_without_a_yolo_file_shows_no_object(images):
    labels = yolo(images.parent)
    (labels / "c.txt").unlink()
    with pytest.warns(kb.BucketsWarning, match=r"(?s)without a label file.*c\.jpg"):
        assert objects(kb.build_index(images, annotations=labels)) == OBJECTS


def test_yolo_outlines_and_poses(images):
    labels = yolo(images.parent)
    written(labels / "c.txt", "1 0.1 0.2 0.9 0.2 0.5 0.8\n")
    assert objects(kb.build_index(images, annotations=labels))["c.jpg"] == [("cat", [1, 2, 9, 8])]
    for name in "abc":
        written(labels / f"{name}.txt", "0 0.5 0.5 1 1 0.25 0.5 2 0 0 0\n")
    path = written(images.parent / "data.yaml", "names: [no]\nkpt_shape: [2, 3]\n")
    table = kb.build_index(images, annotations=path)
    assert (table["label"][0], table["keypoints"][0].tolist()) == (["no"], [[[10, 10, 2], [0, 0, 0]]])


def test_a_quarter_turn_between_file_and_annotation_is_an_error(images):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", SIZES["a.jpg"]).save(images / "a.jpg", exif=exif)
    for export in (coco, voc):
        with pytest.raises(
            kb.InputError, match=r'(?s)says 40x20, but \S+a\.jpg is 20x40, a quarter turn.*exif="ignore"'
        ):
            kb.build_index(images, annotations=export(images.parent))
        assert objects(kb.build_index(images, annotations=export(images.parent), exif="ignore")) == OBJECTS


@pytest.mark.parametrize("export", [coco, voc, yolo, sheet])
def test_a_box_with_no_image_is_an_error(images, export):
    (images / "a.jpg").unlink()
    with pytest.raises(kb.InputError, match=r'(?s)cannot be found.*with 2 objects.*on_error="skip"'):
        kb.build_index(images, annotations=export(images.parent))
    with pytest.warns(kb.BucketsWarning, match="Left out 1 file that cannot be found"):
        assert list(objects(kb.build_index(images, annotations=export(images.parent), on_error="skip"))) == [
            "b.jpg",
            "c.jpg",
        ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["annotations"][1].update(image_id=5), "annotation 2 has the image_id 5"),
        (lambda d: d["annotations"][1].update(category_id=5), "annotation 2 has the category_id 5"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 3]), "annotation 1 is not valid COCO"),
        (lambda d: d["annotations"][0].update(bbox=[5, 5, -3, 1]), "image 1.*ends before it begins"),
        (lambda d: d["annotations"][0].pop("bbox"), "annotation 1 lacks the key 'bbox'"),
        (lambda d: d["images"][1].update(id=17), "image 2: the id 17 is also that of a.jpg"),
        (lambda d: d["images"][2].update(file_name="a.jpg"), "both describe"),
        (lambda d: d["images"][2].update(width=20), r"says 20x10, but \S+ is 10x10"),
    ],
)
def test_bad_coco(images, change, message):
    with pytest.raises(kb.InputError, match=message):
        kb.build_index(images, annotations=coco(images.parent, change))


@pytest.mark.parametrize(
    ("export", "name", "text", "message"),
    [
        (yolo, "labels/a.txt", "0 .5 .5 1 1\n2 .5 .5 1 1", r"a\.txt, line 2.*names 2 classes"),
        (yolo, "labels/a.txt", "0 20 10 8 8", r"a\.txt.*between 0 and 1.*bounding_box_format"),
        (yolo, "labels/a.txt", "0 .5 .5 1 1 .9", r"a\.txt, line 1.*5 numbers"),
        (voc, "voc/a.xml", "<annotation><object>", r"a\.xml is not valid XML"),
        (voc, "voc/a.xml", "<annotation><object><name>x</name></object></annotation>", r"a\.xml, object 1.*xmin"),
        (sheet, "boxes.csv", "filename,xmin,ymin,xmax,ymax\na.jpg,1,2,3,\n", "line 2 has only some"),
        (sheet, "boxes.csv", "filename,xmin,ymin,xmax,ymax\na.jpg,1,2,3,wide\n", "line 2.*must be numbers.*'wide'"),
        (sheet, "boxes.csv", "filename,label\na.jpg,cat\n", "xmin, ymin, xmax and ymax"),
        (coco, "coco.json", '{"images": [', "not valid JSON"),
    ],
)
def test_bad_files(images, export, name, text, message):
    annotations = export(images.parent)
    written(images.parent / name, text)
    with pytest.raises(kb.InputError, match=message):
        kb.build_index(images, annotations=annotations)


def test_annotations_given_as_labels_are_recognised(images):
    with pytest.raises(kb.InputError, match=r"COCO.*annotations="):
        kb.build_index(images, labels=coco(images.parent))
    with pytest.raises(kb.InputError, match=r"COCO.*annotations="):
        kb.BucketLoader(coco(images.parent))
    with pytest.raises(kb.InputError, match="annotations="):
        kb.build_index(images, labels=frame().dropna().assign(filename="a.jpg").rename(columns={"class": "label"}))


def quietly(folder, annotations):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return kb.build_index(folder, annotations=annotations), " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("folder", "annotations", "rows", "boxes", "warning"),
    [
        ("raccoon_voc/images", "raccoon_voc/annotations", 200, 217, None),
        ("raccoon_voc/images", "raccoon_voc/train_labels.csv", 160, 173, "Left out 40 images"),
        ("tiny_coco/train2017", "tiny_coco/annotations/instances_train2017.json", 50, 465, None),
        ("coco128_yolo/images", "coco128_yolo/labels", 16, 112, None),
        ("coco128_yolo/images/train2017", "coco128_yolo/config.yaml", 16, 112, None),
        ("roboflow_coco/test", "roboflow_coco/test/_annotations.coco.json", 20, 28, None),
    ],
)
def test_real_exports(data, folder, annotations, rows, boxes, warning):
    table, said = quietly(data / "tasks" / "boxes" / folder, data / "tasks" / "boxes" / annotations)
    assert (len(table), sum(map(len, table["boxes"]))) == (rows, boxes) and (warning in said if warning else not said)
    with kb.BucketLoader(table, label_mode="boxes", min_side=64, max_shapes=2) as loader:
        assert sum((y["labels"] >= 0).sum() for _, y in loader) == boxes


def test_real_voc_files_agree_with_their_table(data):
    folder = data / "tasks" / "boxes" / "raccoon_voc"
    listed = pd.concat([pd.read_csv(folder / f"{part}_labels.csv") for part in ("train", "test")])
    expected = objects(kb.build_index(folder / "images", annotations=listed))
    assert objects(kb.build_index(folder / "images", annotations=folder / "annotations")) == expected


def test_real_keypoints(data):
    path = data / "tasks" / "boxes" / "tiny_coco" / "annotations" / "person_keypoints_train2017.json"
    table, _ = quietly(path.parent.parent / "train2017", path)
    visible = sum(each["num_keypoints"] for each in json.loads(path.read_text())["annotations"])
    with kb.BucketLoader(table, label_mode="keypoints", min_side=64, max_shapes=2) as loader:
        assert sum(np.count_nonzero(y[..., 2]) for _, y in loader) == visible > 0
        assert loader[0][1].shape[2:] == (17, 3)


def test_arrays_beside_annotated_images_are_no_images(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", np.zeros((8, 8)))
    boxes = pd.DataFrame({"filename": ["a"], "x": 1, "y": 1, "w": 2, "h": 2, "label": "cat"})
    assert kb.build_index(tmp_path, annotations=boxes)["filename"].tolist() == [str(tmp_path / "a.png")]
