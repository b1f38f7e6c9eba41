import os
import unicodedata

import numpy as np
import pandas as pd
import pytest
from helpers import load, noise, noisy, painted
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb


def names(table):
    return [os.path.basename(name) for name in table["filename"]]


@given(
    sides=st.lists(st.tuples(st.sampled_from([1, 2, 5_000_000]), st.integers(1, 3)), max_size=50),
    batch_size=st.integers(1, 5),
)
def test_batch_idx_is_what_a_loop_gives(sides, batch_size):
    table = pd.DataFrame(sides, columns=["width", "height"], index=range(len(sides), 0, -1))
    expected, batch = [0] * len(sides), 0
    for size in dict.fromkeys(sides):
        rows = [row for row, each in enumerate(sides) if each == size]
        for place, row in enumerate(rows):
            expected[row] = batch + place // batch_size
        batch = expected[rows[-1]] + 1
    result = kb.assign_batches(table, batch_size=batch_size)
    assert result["batch_idx"].tolist() == expected
    assert result["wxh"].tolist() == [f"{width}x{height}" for width, height in sides]
    assert list(table.columns) == ["width", "height"]


def test_every_kind_of_source(tmp_path, monkeypatch):
    table = painted(tmp_path / "scans" / "a", [(8, 12), (5, 5)])
    monkeypatch.chdir(tmp_path)
    listed = pd.DataFrame({"filename": ["a/000.png", "a/001.png"], "kind": "a"})
    listed.to_csv("labels.csv", index=False)
    listed.to_csv("scans/inside.csv", index=False)
    listed.assign(filename="scans/" + listed["filename"]).to_csv("outside.csv", index=False)
    for found in (
        kb.build_index("scans"),
        kb.build_index("scans", labels="inferred"),
        kb.build_index("scans/", labels="labels.csv"),
        kb.build_index("scans", labels="outside.csv"),
        kb.build_index("scans", labels=listed),
        kb.build_index("scans/inside.csv"),
        kb.build_index(listed, directory="scans"),
        kb.build_index(listed.set_index("filename"), directory="scans"),
        kb.build_index(listed.rename(columns={"filename": "path"}), x_col="path", directory="scans", workers=3),
        kb.build_index(sorted(tmp_path.glob("scans/a/*"))),
    ):
        for column in ("filename", "wxh", "batch_idx"):
            assert found[column].tolist() == table[column].tolist()
    assert kb.build_index("scans", labels="inferred")["label"].tolist() == ["a", "a"]
    assert table["wxh"].tolist() == ["12x8", "5x5"] and listed["filename"][0] == "a/000.png"
    with pytest.warns(kb.BucketsWarning, match=r"1 image that the label table does not list:\n.*001\.png"):
        kb.build_index("scans", labels=listed.head(1))
    with pytest.raises(kb.InputError, match="sub-folder for each class"):
        kb.build_index("scans/a", labels="inferred")
    with pytest.raises(kb.InputError, match="no folder or file"):
        kb.build_index("nowhere")


def test_bad_files_are_listed_in_one_error_or_left_out(tmp_path):
    good = painted(tmp_path, [(8, 8)])["filename"][0]
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.jpg").write_text("<html>")
    listed = [good, tmp_path / "empty.png", tmp_path / "text.jpg", *(tmp_path / f"gone{n}.png" for n in range(23))]
    with pytest.raises(
        kb.ImageError, match=r"(?s)25 of 26 files.*row 1: .*empty.*row 2: .*text\.jpg.*and 5 more.*skip"
    ) as caught:
        kb.build_index(listed)
    assert str(caught.value).count(str(tmp_path)) == 20
    with pytest.warns(kb.BucketsWarning, match="Left out 25 files"):
        assert kb.build_index(listed, on_error="skip")["filename"].tolist() == [good]


def test_a_walk_passes_over_litter_and_ends_on_loops(tmp_path):
    folder = tmp_path / "scans"
    for name in ("b/2.JPG", "b/10.png", "Z.tif", "007", "._a.png", "__MACOSX/x.png", ".git/x.png", "../other/far.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(folder / name, "PNG")
    for name in (".DS_Store", "Thumbs.db", "labels.csv", "drawing.svg"):
        (folder / name).write_text("x")
    (folder / "b" / "loop").symlink_to(folder)
    (folder / "b" / "up").symlink_to(tmp_path)
    (folder / "linked").symlink_to(tmp_path / "other")
    with pytest.warns(kb.BucketsWarning, match=r"Passed over 1 file.*\n.*drawing\.svg"):
        assert names(kb.build_index(folder)) == ["007", "Z.tif", "10.png", "2.JPG", "far.png"]


def test_names_from_other_systems_find_their_files(tmp_path):
    (tmp_path / "sub").mkdir()
    stored = ["sub/a.png", unicodedata.normalize("NFD", "é.png"), unicodedata.normalize("NFC", "ü.png")]
    for name in stored:
        Image.new("L", (4, 4)).save(tmp_path / name)
    typed = [".\\sub\\a.png ", unicodedata.normalize("NFC", "é.png"), unicodedata.normalize("NFD", "ü.png")]
    assert len(load(kb.build_index(tmp_path, labels=pd.DataFrame({"filename": typed})))) == 3


@pytest.mark.parametrize(
    "own",
    [
        {"page": 3},
        {"page": 0},
        {"orientation": "portrait"},
        {"orientation": 3},
        {"width": 21.0},
        {"turn": 90},
        {"file_size": 5},
    ],
)
def test_a_users_column_with_a_reserved_name_is_not_reinterpreted(tmp_path, own):
    table = painted(tmp_path, [(8, 8)])[["filename", "label"]].assign(**own)
    for use in (kb.build_index, load):
        with pytest.raises(kb.InputError, match=f"'{next(iter(own))}' has a fixed meaning.*rename"):
            use(table)


def test_a_hand_made_index(tmp_path):
    table = painted(tmp_path, [(8, 8)])[["filename", "label", "width", "height", "wxh", "batch_idx"]]
    assert len(load(table)) == len(load(table.drop(columns="wxh"))) == 1
    with pytest.raises(kb.InputError, match="'orientation' has a fixed meaning"):
        load(table.assign(orientation=3))


def test_concatenated_indexes_work(tmp_path):
    turned = kb.add_rotations(noisy(tmp_path / "a", [(4, 6)]))
    plain = painted(tmp_path / "b", [(6, 4)])
    shapes = [image.shape[:2] for image in load(pd.concat([turned, plain, plain[["filename"]]]))]
    assert shapes == [(4, 6), (6, 4), (4, 6), (6, 4), (6, 4), (6, 4)]


def test_rotations_turn_anticlockwise(tmp_path):
    table = kb.add_rotations(noisy(tmp_path, [(4, 6), (5, 5)]))
    assert table["rotation"].tolist() == [0, 90, 180, 270] * 2 and table["wxh"].tolist()[:2] == ["6x4", "4x6"]
    for quarter, image in enumerate(load(table)[:4]):
        np.testing.assert_array_equal(image, np.rot90(noise(4, 6, 3), quarter))
    with pytest.raises(kb.InputError, match="row 1 has rotation 90"):
        kb.add_rotations(table)


def test_splits():
    pages = pd.DataFrame({"filename": [f"{n}.png" for n in range(100)], "width": 4, "height": 6})
    table = kb.add_rotations(
        kb.assign_batches(pages.assign(kind=["rare"] * 10 + ["usual"] * 90, shop=np.arange(100) // 5), batch_size=8)
    )
    train, test = kb.split_index(table, stratify="kind")
    assert (len(train), len(test), (test["kind"] == "rare").sum()) == (320, 80, 8)
    assert not set(train["filename"]) & set(test["filename"]) and test["batch_idx"].value_counts().tolist() == [8] * 10
    assert test.equals(kb.split_index(table, stratify="kind")[1]) and not test.equals(
        kb.split_index(table, stratify="kind", seed=1)[1]
    )
    table.loc[0, "shop"] = 19  # One file in two groups links them.
    for seed in range(10):
        train, test = kb.split_index(table, group="shop", seed=seed)
        assert not set(train["shop"]) & set(test["shop"]) and not set(train["filename"]) & set(test["filename"])
    assert [len(side) for side in kb.split_index(table.head(8), test_size=0.01)] == [4, 4]
    with pytest.raises(kb.InputError, match="test_size"):
        kb.split_index(table, test_size=20)


def test_the_real_scans(data):
    table = kb.build_index(data / "scans", labels=data / "scans" / "pages.csv")
    assert len(table) == 799
    assert list(zip(table["width"], table["height"], strict=True)) == [
        Image.open(name).size for name in table["filename"]
    ]
