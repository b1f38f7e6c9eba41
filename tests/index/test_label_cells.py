"""What the cells of a table mean as classes, lists of classes, transcripts and inputs."""

import numpy as np
import pytest
from helpers import loader, painted

import keras_buckets as kb

MULTI_HOT = [[1, 1, 0], [0, 0, 0], [0, 1, 1]]


@pytest.fixture
def table(tmp_path):
    return painted(tmp_path, [(4, 4)] * 3)


def saved(table, tmp_path, **columns):
    table[["filename"]].assign(**columns).to_csv(tmp_path / "labels.csv", index=False)
    return tmp_path / "labels.csv"


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        *(([f"ant{mark}hot dog", "", f"hot dog{mark}wasp"], ["ant", "hot dog", "wasp"]) for mark in (",", "; ", " | ")),
        *(
            ([kind(["a", "b c"]), kind([]), kind(["b c", "d's"])], ["a", "b c", "d's"])
            for kind in (list, tuple, set, np.array)
        ),
        ([[np.str_("a"), np.str_("b")], [], [np.str_("b"), np.str_("c")]], ["a", "b", "c"]),
        (["[a, b]", "[]", "[b, c]"], ["a", "b", "c"]),
        (["1,2", "", "2,10"], [1, 2, 10]),
        ([np.array([1, 20]), np.array([], int), np.array([20, 300])], [1, 20, 300]),
        *(([kind(row) for row in MULTI_HOT], [0, 1, 2]) for kind in (list, np.array, np.float32, np.bool_)),
    ],
)
def test_several_classes_as_people_write_them(table, tmp_path, cells, classes):
    path = saved(table, tmp_path, label=cells)
    for source in (table.assign(label=cells), path, kb.build_index(tmp_path, labels=path)):
        batches = loader(source, label_mode="multi")
        assert list(map(str, batches.class_names)) == list(map(str, classes))
        assert batches[0][1].tolist() == batches.like(source)[0][1].tolist() == MULTI_HOT


def test_numbers_with_spaces_between_them(table, tmp_path):
    index = kb.build_index(saved(table, tmp_path, label=["12 105", "3", "3 240"]))
    assert loader(index, label_mode="multi", label_separator=" ").class_names == ["3", "12", "105", "240"]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["a,b", "a;c", "b"], {}, "both ',' and ';'.*label_separator"),
        ([1.2, 3, 2.4], {"label_separator": ","}, "fractions.*text_cols"),
        (["[1 2 ... 9]", "[1]", "[2]"], {}, "cut short"),
        (MULTI_HOT, {"class_names": ["a", "b"]}, "3 places, but class_names 2"),
    ],
)
def test_doubtful_lists_are_refused(table, cells, options, message):
    with pytest.raises(kb.InputError, match=message):
        loader(table.assign(label=cells), label_mode="multi", **options)


def test_a_known_class_is_never_split(table):
    names = ["tench, Tinca tinca", "ant"]
    y = loader(table.assign(label=[*names, "ant"]), label_mode="multi", class_names=names)[0][1]
    assert y.tolist() == [[1, 0], [0, 1], [0, 1]]


def test_measurements_are_not_classes(tmp_path):
    table = painted(tmp_path, [(4, 4)] * 20).assign(label=np.linspace(10, 900, 20).round(2))
    for source in (table, table[:3], kb.split_index(table)[0], table.astype({"label": str})):
        with pytest.raises(kb.InputError, match='label_mode="raw"'):
            loader(source)
    assert loader(table, class_names=table["label"].tolist())[0][1].tolist() == list(range(20))
    assert loader(table.assign(label=[0.5, 1, 1.5, 2] * 5)).class_names == [0.5, 1, 1.5, 2]


def test_a_missing_number_is_neither_a_class_nor_text(table, tmp_path):
    path = saved(table, tmp_path, label="a", age=[2, "n/a", 10], country=["US", "NA", "DE"])
    for options in ({"y_col": "age"}, {"inputs": "age"}, {"y_col": "age", "label_mode": "raw"}):
        with pytest.raises(kb.InputError, match="row 1"):
            loader(path, **options)
    assert loader(path, y_col="country").class_names == ["DE", "NA", "US"]
    assert loader(table.assign(label=[2, "NA", 10]), class_names=[2, 10, "NA"])[0][1].tolist() == [0, 2, 1]


@pytest.mark.parametrize("mode", ["int", "categorical", "multi"])
def test_two_labels_of_one_image_are_refused_in_any_column(table, mode):
    twice = table.iloc[[0, 0, 1]].assign(kind=["cat", "dog", "dog"], question=[1, 2, 1])
    with pytest.raises(kb.InputError, match=r"two labels in 'kind':\n.*000\.png.*'cat' and 'dog'"):
        loader(twice, y_col="kind", label_mode=mode)
    assert len(loader(twice, y_col="kind", label_mode=mode, inputs="question")[0][1]) == 3
    assert len(loader(twice.assign(kind="cat"), y_col="kind", label_mode=mode)[0][1]) == 3


def test_codes_stay_apart_as_inputs(table, tmp_path):
    path = saved(table, tmp_path, label="a", form=["3.1", "3.10", "4"])
    assert loader(path, inputs="form")[0][0]["form"].tolist() == ["3.1", "3.10", "4"]


@pytest.mark.parametrize(
    "text",
    [
        "000.png      007\n001.png      two  words,\n002.png   x\n",
        "000.png\t007\n001.png\ttwo  words,\n002.png \tx\n",
        'filename,text\n000.png,007\n001.png,"two  words,"\n002.png,x\n',
        "filename;text\n000.png; 007;\n001.png; two  words,;\n002.png; x;\n",
    ],
)
def test_a_transcript_keeps_its_commas_and_gains_no_spaces(table, tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert kb.build_index(tmp_path / "list.txt", text_cols=["text"])["text"].tolist() == ["007", "two  words,", "x"]
