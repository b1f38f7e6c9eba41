"""Names lead to their files by one rule, and labels that were written differently stay apart."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import loader, painted
from PIL import Image

import keras_buckets as kb


def paint(folder, *names):
    """Each image's grey is its position in `names`."""
    for grey, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), grey).save(folder / name, "PNG")


SPELLINGS = {
    "backslashes": lambda name: name.replace("/", "\\"),
    "no suffix": lambda name: name.removesuffix(".png"),
    "upper case": str.upper,
    "all of them": lambda name: ".\\" + name.replace("/", " \\").removesuffix(".png").title(),
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("prefix", ["", "file://"])
def test_one_rule_for_images_masks_and_inferred_labels(tmp_path, spelling, prefix):
    images, masks = ["cats/run::1.png", "dogs/v1.2.png"], ["masks/run::1.png", "masks/v1.2.png"]
    if prefix:  # In a URL, two colons begin another link of a chain.
        images, masks = ([name.replace("::", "-") for name in names] for names in (images, masks))
    paint(tmp_path, *images, *masks)
    pd.DataFrame({"filename": map(spelling, images), "mask": map(spelling, masks)}).to_csv(tmp_path / "t.csv")
    ((x, y),) = loader(f"{prefix}{tmp_path}/t.csv", y_col="mask", label_mode="segmentation")
    assert x[:, 0, 0, 0].tolist() == [0, 1] and y[:, 0, 0].tolist() == [2, 3]
    assert kb.build_index(f"{prefix}{tmp_path}/t.csv", labels="inferred")["label"].tolist() == ["cats", "dogs"]


def test_a_local_name_may_begin_like_a_chain(tmp_path, monkeypatch):
    paint(tmp_path, "run::1.png")
    monkeypatch.chdir(tmp_path)
    kb.write_index(kb.build_index(["run::1.png"]), "index.csv")
    assert kb.read_index("index.csv")["filename"].tolist() == [str(tmp_path / "run::1.png")]


def test_ids_beside_a_folder_of_images(tmp_path):
    paint(tmp_path, "train/007.jpg", "train/7.JPG")
    (tmp_path / "labels.csv").write_text("id,label\n7,pug\n007,collie\n")
    ((x, y),) = loader(kb.build_index(tmp_path / "train", labels=tmp_path / "labels.csv", x_col="id"))
    assert x[:, 0, 0, 0].tolist() == [1, 0] and y.tolist() == [1, 0]


@pytest.mark.parametrize(("name", "others"), [("a", ["a.jpg", "a.png"]), ("ab.png", ["AB.png", "Ab.png"])])
def test_a_name_that_fits_two_files_is_refused(tmp_path, name, others):
    paint(tmp_path, *others)
    with pytest.raises(kb.InputError, match=f"row 0.*could be any of {', '.join(others)}"):
        kb.build_index([name], directory=tmp_path)
    table = kb.build_index([others[1]], directory=tmp_path).assign(mask=name)
    with pytest.raises(kb.InputError, match=r"row 0.*its mask.*could be any of"):
        loader(table, directory=tmp_path, y_col="mask", label_mode="segmentation")[0]


@pytest.mark.parametrize("header", ["", "filename label\n", "Training set\n\nFilename  label\n"])
@pytest.mark.parametrize("gap", [" ", "   ", "\t"])
def test_a_list_of_paths_and_labels(tmp_path, header, gap):
    paint(tmp_path, "a/my 1.png", "b/2.JPEG")
    (tmp_path / "train.txt").write_text(f"{header}a/my 1.png{gap}3\r\nb/2.JPEG{gap}15\n\n")
    assert kb.build_index(tmp_path / "train.txt")["label"].tolist() == [3, 15]


def test_a_list_of_paths_alone_or_with_transcripts(tmp_path):
    paint(tmp_path, "a.png", "b.png")
    (tmp_path / "list.txt").write_text("b.png\na.png\n")
    assert kb.build_index(tmp_path / "list.txt").columns[1] == "width"
    (tmp_path / "list.txt").write_text('a.png\t"007 b.png\nb.png\t007\n')
    assert kb.build_index(tmp_path / "list.txt", text_cols="text")["text"].tolist() == ['"007 b.png', "007"]


def test_splits_are_no_classes(tmp_path):
    paint(tmp_path, "data/Train/cat/a.png", "data/test/dog/a.png", "vehicles/train/a.png", "vehicles/car/a.png")
    with pytest.raises(kb.InputError, match=r"\['Train', 'test'\] are splits"):
        kb.build_index(tmp_path / "data", labels="inferred")
    assert kb.build_index(tmp_path / "vehicles", labels="inferred")["label"].tolist() == ["car", "train"]


def test_captions(tmp_path):
    paint(tmp_path, "a.png", "b.c.png", "d.png", "e.png")
    for name, text in {"a.txt": "\ufeff007\r\n", "b.c.TXT": " two\nlines", "d.png.txt": ""}.items():
        (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(kb.InputError, match=r"1 of 4 files cannot be paired with a \.txt.*\n.*e\.png"):
        kb.build_index(tmp_path, labels="captions")
    with pytest.warns(kb.BucketsWarning, match="Left out 1 file"):
        table = kb.build_index(tmp_path, labels="captions", on_error="skip")
    assert table["text"].tolist() == ["007", " two\nlines", ""]
    (tmp_path / "e.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(kb.InputError, match=r"e\.txt is not utf-8.*encoding=.*save it as UTF-8"):
        kb.build_index(tmp_path, labels="captions")


CODES = ["3.1", "3.10", "3.2", "3.20", "2E1", "20"]


@pytest.mark.parametrize("kind", ["folders", "csv", "json", "frame", "index.csv"])
def test_codes_that_read_as_one_number_are_different_classes(tmp_path, kind):
    names = [f"signs/{code}/a.png" for code in CODES]
    paint(tmp_path, *names)
    source = frame = pd.DataFrame({"filename": [str(tmp_path / name) for name in names], "label": CODES, "by": 1})
    if kind == "folders":
        source = kb.build_index(tmp_path / "signs", labels="inferred")
    elif kind == "csv":
        frame.to_csv(source := tmp_path / "t.csv", index=False)
    elif kind == "json":
        (source := tmp_path / "t.json").write_text(json.dumps(dict(zip(names, CODES, strict=True))))
    elif kind == "index.csv":
        kb.write_index(kb.build_index(frame), source := tmp_path / kind)
    batches = loader(source)
    assert {batches.class_names[y]: CODES[x.max()] for x, y in zip(*batches[0], strict=True)} == {c: c for c in CODES}


def test_numbers_that_might_be_codes_still_serve_as_numbers(tmp_path):
    paint(tmp_path, "a.png", "b.png")
    (tmp_path / "t.csv").write_text("filename;size;weight\na.png;1,5;0,5\nb.png;1,50;0,50\n")
    x, y, weights = loader(tmp_path / "t.csv", y_col="size", label_mode="raw", weight_col="weight", inputs="size")[0]
    assert x["size"].tolist() == ["1,5", "1,50"] and y.tolist() == [1.5, 1.5] and weights.tolist() == [0.5, 0.5]


def test_codes_given_as_text_stay_text_as_inputs(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(section=["3.2", "3.10"])
    assert loader(table, inputs="section", shuffle=False)[0][0]["section"].tolist() == ["3.2", "3.10"]


def test_two_spellings_of_a_whole_number_agree(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 3).assign(label=["90", "90.0", "0"])
    table[["filename", "label"]].to_csv(tmp_path / "t.csv", index=False)
    for source in (table, tmp_path / "t.csv"):
        assert loader(source)[0][1].tolist() == [1, 1, 0]
    assert loader(table[1:], class_names=[0, 90])[0][1].tolist() == [1, 0]


def test_a_validation_label_is_not_merged_in_silence(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2)
    train = loader(table.assign(label=["3.1", "4"]))
    for labels in (["3.10", "4"], ["3.10", "3.1"]):
        with pytest.raises(kb.InputError, match=r"'3\.10' is not among"):
            train.like(table.assign(label=labels))
    with pytest.raises(kb.InputError, match=r"3\.1 is not among.*text_cols"):  # It may have been written as 3.10.
        loader(table.assign(label=["3.1", "3.10"])).like(table.assign(label=3.1))


def test_the_keys_of_class_weight(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 3).assign(label=[1, 2, 3])

    def weights(table, given):
        return loader(table, class_weight=given)[0][2].tolist()

    assert weights(table, {1: 5, 2: 1, 3: 1}) == weights(table, {"1": 5}) == weights(table, {0: 5}) == [5, 1, 1]
    assert weights(table.assign(label=np.arange(3)), {1: 5}) == [1, 5, 1]
    with pytest.raises(kb.InputError, match=r"\[1\] of class_weight may be those labels.*\[2\].*'1'"):
        weights(table, {1: 5})
    with pytest.raises(kb.InputError, match=r"class_weight\[0\] is -5"):
        weights(table, {0: -5})


def test_messages_are_short_whatever_the_input(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2)
    for options in ({"class_names": [f"class {n}" for n in range(9000)]}, {"x_col": "x" * 90000}):
        with pytest.raises(kb.InputError, match=r"(class_names|x_col=)\.$") as caught:
            loader(table, **options)
        assert len(str(caught.value)) < 1000
    with pytest.raises(kb.InputError, match="Relative names resolve") as caught:
        kb.build_index([f"/folder {n}" * 99 for n in range(30)])
    assert len(str(caught.value)) <= 4000


def test_a_header_that_is_repeated_with_its_spaces_is_no_row(tmp_path):
    paint(tmp_path, "a.png", "b.png")
    (tmp_path / "t.csv").write_text("filename ,label \na.png,x\nfilename ,label \nb.png,y\n")
    assert kb.build_index(tmp_path / "t.csv")["label"].tolist() == ["x", "y"]
