"""Splits that leak nothing, stay put as the table grows, and number the classes alike."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import noise, noisy, painted
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb


def listed(numbers, classes=1, folder="/data"):
    """An index of files that are not there."""
    numbers = np.array(numbers)
    names = [f"{folder}/{number % classes}/{number // classes}.png" for number in numbers]
    columns = {"filename": names, "height": 8, "width": 8, "label": numbers % classes, "customer": numbers // 3}
    return kb.assign_batches(pd.DataFrame(columns))


@settings(max_examples=25)
@given(st.integers(60, 300), st.integers(1, 25), st.sampled_from([0.1, 0.2, 0.5]), st.integers(0, 9))
def test_a_new_file_moves_few_others_and_the_shares_stay_exact(rows, classes, share, seed):
    sides = []
    for table in (listed(range(1, rows), classes), listed(range(rows), classes).iloc[::-1]):
        _, test = kb.split_index(table, test_size=share, stratify="label", seed=seed)
        due = table["label"].value_counts() * share
        assert abs(len(test) - share * len(table)) <= 0.5 + 1e-9
        assert (due.sub(test["label"].value_counts(), fill_value=0).abs() < 1).all()
        sides.append(set(test["filename"]))
    assert len(sides[0] ^ sides[1]) <= 4


def test_groups_keep_their_sides_and_a_moved_folder_keeps_its_split():
    before, after = (set(kb.split_index(listed(range(n)), group="customer")[1]["customer"]) for n in (600, 604))
    assert len(before ^ after) <= 3 and len(before) == 40
    here, there, other = (
        kb.split_index(listed(range(90), 3, folder), seed=seed)[1]["customer"].tolist()
        for folder, seed in (("/a", 0), ("/b/c", 0), ("/a", 1))
    )
    assert here == there != other


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_copies_and_links_stay_together_but_files_of_one_length_do_not(tmp_path, suffix):
    for number, name in enumerate(noisy(tmp_path, [(8, 8)] * 20, suffix)["filename"]):
        (shutil.copy, os.symlink, os.link)[number % 3](name, tmp_path / f"copy of {number}{suffix}")
    table = kb.build_index(tmp_path)
    for each in (table, table.drop(columns="file_size"), kb.add_rotations(table)):
        train, test = ({open(name, "rb").read() for name in part["filename"]} for part in kb.split_index(each))  # noqa: SIM115
        assert (len(train), len(test)) == (16, 4)


def test_files_that_differ_only_far_from_their_middle_are_no_copies(tmp_path):
    for number in range(10):
        page = np.full((300, 300), 255, np.uint8)
        page[0, 0] = number
        Image.fromarray(page).save(tmp_path / f"{number}.bmp")
    assert len(kb.split_index(kb.build_index(tmp_path))[1]) == 2


def test_copies_in_memory_stay_together():
    table = kb.build_index([noise(8, 8, seed=number % 10) for number in range(30)]).assign(seed=np.arange(30) % 10)
    train, test = kb.split_index(table)
    assert len(test) == 6 and set(train["seed"]).isdisjoint(test["seed"])


@pytest.fixture
def rare(tmp_path):
    labels = ["ant", *["bee", "cat"] * 5]
    texts = ["€1", *(f"{number} USD" for number in range(10))]
    tags = [f"{label};any" for label in labels]
    table = painted(tmp_path).assign(label=labels, text=texts, tags=tags, boxes=[[[0, 0, 4, 4]]] * 11)
    return table.assign(kinds=[[label] for label in labels])


@pytest.mark.parametrize("suffix", [None, "pkl", "parquet", "csv", "json", "jsonl"])
def test_both_parts_keep_the_classes_and_the_alphabet(tmp_path, rare, suffix):
    for part in kb.split_index(rare, test_size=0.3):
        if suffix:
            kb.write_index(part, tmp_path / f"part.{suffix}")
            part = kb.read_index(tmp_path / f"part.{suffix}")
            assert set(part.columns) == set(rare.columns)
        for options in (
            {"balance": "label"},
            {"y_col": "text", "label_mode": "text"},
            {"y_col": "tags", "label_mode": "multi", "label_separator": ";"},
            {"y_col": "kinds", "label_mode": "multi"},
            {"y_col": "kinds", "label_mode": "boxes"},
        ):
            assert kb.BucketLoader(part, **options).class_names == kb.BucketLoader(rare, **options).class_names
        dataset = kb.ImageDataset(part)
        assert [dataset.class_names[label] for _, label in dataset] == part["label"].tolist()


def test_a_part_of_a_part_keeps_them_and_new_labels_replace_them(rare):
    for part in kb.split_index(rare, test_size=0.5):
        assert [kb.BucketLoader(each).class_names for each in kb.split_index(part)] == [["ant", "bee", "cat"]] * 2
        assert kb.BucketLoader(part.assign(label="owl")).class_names == ["owl"]
