"""Which annotations, names, captions and folders belong to which images."""

import contextlib
import io
import json
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from containers import encoded, write_parquet, write_tar, write_zip
from helpers import load

import keras_buckets as kb

PNG, LINE = encoded(np.zeros((40, 40), np.uint8)), "0 0.5 0.5 0.5 0.5\n"


def make(root, *images):
    return write(root, dict.fromkeys(images, PNG))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def boxes(name):
    return pd.DataFrame({"filename": [name], "xmin": 2, "ymin": 2, "xmax": 9, "ymax": 9})


@pytest.mark.parametrize(
    ("stated", "image", "is_right"),
    [
        ("train/1.png", "val/1.png", False),
        ("train/cat/1.png", "val/cat/1.png", False),
        ("D:\\data\\train\\images\\1.png", "val/images/1.png", False),
        ("camera 1/1.png", "camera 2/1.png", False),
        ("D:\\data\\val\\1.png", "val/1.png", True),
        ("../images/1.png", "val/images/1.png", True),
        ("/home/old/val/cat/1.PNG", "val/cat/1.png", True),
        ("1.png", "val/cat/1.png", True),
    ],
)
def test_annotations_stay_with_their_own_folder(tmp_path, stated, image, is_right):
    folder = make(tmp_path, image) / image.split("/")[0]
    if not is_right:
        with pytest.raises(kb.InputError, match=r"(?s)cannot be found.*another folder.*directory="):
            kb.build_index(folder, annotations=boxes(stated))
    table = kb.build_index(folder, annotations=boxes(stated), directory=None if is_right else folder)
    assert table["filename"].tolist() == [str(tmp_path / image)]


def test_annotations_that_are_named_after_another_split(tmp_path):
    make(tmp_path, "images/train/1.png", "images/val/1.png")
    write(tmp_path, {"labels/train/1.txt": LINE, "train.csv": boxes("1.png").to_csv(index=False)})
    for annotations in ("labels/train", "train.csv"):
        with pytest.raises(kb.InputError, match=r"describe the folder of \S+train/1\.png"):
            kb.build_index(tmp_path / "images/val", annotations=tmp_path / annotations)
        assert len(kb.build_index(tmp_path / "images/train", annotations=tmp_path / annotations)) == 1


@pytest.mark.parametrize("source", ["images", "."])
def test_a_folder_without_any_label_file_is_not_background(tmp_path, source):
    make(tmp_path, "images/train/a.png", "images/val/b.png")
    write(tmp_path, {"labels/train/a.txt": LINE, "labels/val/b.txt": LINE, "images/val/b.txt": LINE})
    with pytest.warns(kb.BucketsWarning, match=r"Left out 1 image.*\n.*b\.png"):
        table = kb.build_index(tmp_path / source, annotations=tmp_path / "labels/train")
    assert table["label"].tolist() == [[0]]


@pytest.mark.parametrize("annotations", ["data.yaml", "labels"])
def test_a_label_file_beside_its_image_counts_where_there_is_no_other(tmp_path, annotations):
    make(tmp_path, "images/a.png", "images/b.png")
    write(tmp_path, {"labels/a.txt": LINE, "images/a.txt": "A fox.", "images/b.txt": LINE, "data.yaml": "names: [fox]"})
    assert kb.build_index(tmp_path / "images", annotations=tmp_path / annotations)["label"].tolist() == [["fox"]] * 2


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [
        ("set/data.yaml", "names: [crack]", "crack"),
        ("set/mine.yml", "path: /content/x\ntrain: /content/x/images\nnames: [crack]", "crack"),
        ("data.yaml", "train: ../set/images\nnames: [crack]", "crack"),
        ("coco.yaml", "path: coco\ntrain: images/train2017\nnames: [person]", 0),
        ("data.yaml", "train: other/images\nnames: [person]", 0),
        ("set/coco.yaml", "train: images/train2017\nnames: [person]", 0),
    ],
)
def test_names_come_only_from_the_sets_own_yaml_file(tmp_path, name, text, label):
    write(tmp_path, {"set/images/a.png": PNG, "set/labels/a.txt": LINE, name: text})
    assert kb.build_index(tmp_path / "set/images", annotations=tmp_path / "set/labels")["label"][0] == [label]


def test_a_list_of_names_does_not_hide_the_yaml_file(tmp_path):
    write(tmp_path, {"images/a.png": PNG, "labels/a.txt": "0 .5 .5 .5 .5 .4 .4 .6 .6", "labels/classes.txt": "card"})
    write(tmp_path, {"data.yaml": "names: [card]\nkpt_shape: [2, 2]"})
    table = kb.build_index(tmp_path / "images", annotations=tmp_path / "labels")
    assert table["boxes"][0].tolist() == [[10, 10, 30, 30]] and table["keypoints"][0].shape == (1, 2, 3)
    write(tmp_path, {"labels/classes.txt": "coin"})
    with pytest.raises(kb.InputError, match=r"classes\.txt and \S+data\.yaml name other classes"):
        kb.build_index(tmp_path / "images", annotations=tmp_path / "labels")


@pytest.mark.parametrize("more", ["0.93 1", "0.93 7", ".4 .4 .6 .6 0 0"])
def test_a_box_with_more_numbers_is_no_outline(tmp_path, more):
    write(tmp_path, {"a.png": PNG, "a.txt": f"0 .5 .5 .4 .4 {more}\n" * 3})
    with pytest.raises(kb.InputError, match=r"scores and track numbers.*kpt_shape"):
        kb.build_index(tmp_path, annotations=tmp_path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_of_yolo_gives_what_its_folder_gives(tmp_path, kind):
    write(tmp_path, {"set/images/a.png": PNG, "set/labels/a.txt": LINE, "data.yaml": "names: [pen]"})
    archive = shutil.make_archive(tmp_path / "download", kind, tmp_path / "set")
    with pytest.warns(kb.BucketsWarning, match="slow") if kind == "gztar" else contextlib.nullcontext():
        table = kb.build_index(archive, annotations=tmp_path / "data.yaml")
    assert (table["boxes"][0].tolist(), table["label"][0]) == ([[10, 10, 30, 30]], ["pen"])


@pytest.mark.parametrize("in_zip", [False, True])
@pytest.mark.parametrize(
    ("files", "texts"),
    [
        ({"1.png": PNG, "1.gt.txt": b"mill\n", "1.txt": b"rni11"}, ["mill"]),
        ({"1.bin.png": PNG, "1.nrm.png": PNG, "1.gt.txt": b"mill"}, ["mill", "mill"]),
        ({"a.jpg": PNG, "a.jpg.txt": b"white", "a.png": PNG, "a.txt": b"black"}, ["white", "black"]),
        ({"a.png": PNG, "a.txt": "café".encode("utf-16")}, ["café"]),
    ],
)
def test_a_caption_goes_to_its_own_image(tmp_path, files, texts, in_zip):
    source = write_zip(tmp_path / "a.zip", files) if in_zip else write(tmp_path, files)
    assert kb.build_index(source, labels="captions")["text"].tolist() == texts


def test_doubtful_captions_are_refused(tmp_path):
    write(tmp_path, {"a.png": PNG, "a.txt": "café".encode("cp1252")})
    with pytest.raises(kb.InputError, match=r"a\.txt is not.*encoding="):
        kb.build_index(tmp_path, labels="captions")
    assert kb.build_index(tmp_path, labels="captions", encoding="cp1252")["text"][0] == "café"
    with pytest.raises(kb.InputError, match=r"a\.txt may describe"):
        kb.build_index(make(tmp_path, "a.jpg"), labels="captions", encoding="cp1252")


def test_folders_that_are_no_classes(tmp_path):
    make(tmp_path, "cat/a.png", "dog/a.png", "#recycle/cat/b.png", "@Recycle/c.png", "$RECYCLE.BIN/d.png")
    assert kb.build_index(tmp_path, labels="inferred")["label"].tolist() == ["cat", "dog"]


def test_an_archive_for_each_class(tmp_path):
    for name in ("a/cat/export.zip", "a/dog/export.zip", "b/cat.zip", "b/dog.zip"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_zip(tmp_path / name, {"images/0.png": PNG})
    assert kb.build_index(tmp_path / "a", labels="inferred")["label"].tolist() == ["cat", "dog"]
    with pytest.raises(kb.InputError, match="a sub-folder for each class"):
        kb.build_index(tmp_path / "b", labels="inferred")


def test_the_target_images_of_a_tar_are_no_rows(tmp_path):
    members = {f"{key}.{part}.png": PNG for key in "abc" for part in ("input", "target")} | {"d.input.png": PNG}
    table = kb.build_index(write_tar(tmp_path / "a.tar", members))
    assert table["target.png"].notna().tolist() == [True, True, True, False]
    assert len(kb.build_index(write_tar(tmp_path / "a.tar", {"scan.1.png": PNG, "scan.2.png": PNG}))) == 2


def test_a_parquet_data_set_with_partitions_summaries_and_a_preview(tmp_path):
    images, footers = [encoded(np.full((4, 4), grey, np.uint8)) for grey in range(4)], []
    rows = pa.table({"image": images, "label": ["a/b c", "a/b c", "dog", "dog"], "camera": [1, 2, None, 2]})
    pq.write_to_dataset(rows, tmp_path, partition_cols=["label", "camera"], metadata_collector=footers)
    pq.write_metadata(rows.select([0]).schema, tmp_path / "_common_metadata")
    pq.write_metadata(rows.select([0]).schema, tmp_path / "_metadata", metadata_collector=footers)
    with pytest.warns(kb.BucketsWarning, match=r"Passed over 1 file.*\n.*preview\.png$"):
        table = kb.build_index(write(tmp_path, {"preview.png": PNG, "_SUCCESS": ""}))
    found = {
        int(image.max()): row[1:]
        for image, row in zip(load(table), table[["label", "camera"]].itertuples(), strict=True)
    }
    assert found == {0: ("a/b c", 1), 1: ("a/b c", 2), 2: ("dog", None), 3: ("dog", 2)}


def test_bytes_beside_a_file_name_are_the_images(tmp_path):
    table = kb.build_index(write_parquet(tmp_path / "a.parquet", {"filename": ["a.png"], "image": [PNG]}))
    assert table[["stored_filename", "wxh"]].to_numpy().tolist() == [["a.png", "40x40"]]


@pytest.mark.parametrize("coding", ["utf-8", "cp866", "cp866 with the field"])
def test_names_in_a_zip_file(tmp_path, coding):
    stored, made = "кот/a.png".encode(coding.split()[0]), io.BytesIO()
    entry = zipfile.ZipInfo("Q" * len(stored))  # A name in ASCII leaves the flag for UTF-8 clear.
    if "field" in coding:
        entry.extra = struct.pack("<HHBI", 0x7075, 5 + 12, 1, zlib.crc32(stored)) + "кот/a.png".encode()
    with zipfile.ZipFile(made, "w") as archive:
        archive.writestr(entry, PNG)
    (path := tmp_path / "a.zip").write_bytes(made.getvalue().replace(b"Q" * len(stored), stored))
    assert kb.build_index(path, labels="inferred", encoding="cp866" if coding == "cp866" else None)["label"][0] == "кот"
    assert coding == "cp866" or (kb.datasets.extract(path) / "кот" / "a.png").is_file()


def test_of_many_images_with_one_name_each_gets_its_own(tmp_path):
    make(tmp_path, *(f"frames/clip{number}/1.png" for number in range(30)))
    images = [{"id": number, "file_name": f"D:/old/frames/clip{number}/1.png"} for number in range(30)]
    write(tmp_path, {"a.json": json.dumps({"images": images, "categories": []})})
    table = kb.build_index(tmp_path / "frames", annotations=tmp_path / "a.json")
    assert table["filename"].tolist() == [str(tmp_path / f"frames/clip{number}/1.png") for number in range(30)]
