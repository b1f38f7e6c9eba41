"""Transcripts, and several classes for a row."""

import csv

import numpy as np
import pandas as pd
import pytest
from helpers import painted

import keras_buckets as kb

TEXTS = ["007", "1.50", "NA", 'say "no"', '"quoted"', "e\u0301", "\u00e9", " two  spaces ", "", "None", "=1+1", "a,b;c"]


def read_back(source, **options):
    loader = kb.BucketLoader(source, label_mode="text", shuffle=False, workers=0, **options)
    return [text for _, y in loader for text in loader.decode_text(y)]


@pytest.fixture
def sheet(tmp_path):
    def write(texts, **dialect):
        names = painted(tmp_path, [(8, 64)] * len(texts))["filename"]
        with open(tmp_path / "lines.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file, **dialect).writerows([("filename", "text"), *zip(names, texts, strict=True)])
        return tmp_path / "lines.csv"

    return write


@pytest.mark.parametrize("texts", [TEXTS, ["007", "1.50", "12"]], ids=["mixed", "digits"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_is_verbatim_from_the_file_on(sheet, texts, delimiter):
    assert read_back(sheet(texts, delimiter=delimiter)) == texts


@pytest.mark.parametrize("texts", [TEXTS, ["007", "1.50", "12"]], ids=["mixed", "digits"])
@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "json", "jsonl"])
def test_text_survives_every_format_of_the_index(sheet, tmp_path, texts, suffix):
    path = tmp_path / f"index.{suffix}"
    kb.write_index(kb.build_index(sheet(texts), text_cols=["text"]), path)
    assert kb.read_index(path, text_cols=["text"])["text"].tolist() == read_back(path) == texts


def test_text_that_was_read_as_numbers_is_refused(sheet):
    with pytest.raises(kb.InputError, match=r"row 0.*not text.*text_cols=\['text'\]"):
        read_back(pd.read_csv(sheet(["007", "1.50"])))
    with pytest.raises(kb.InputError, match=r"text_cols.*'txt'|'txt'.*text_cols"):
        kb.build_index(sheet(["a"]), text_cols=["txt"])


def test_codes_start_at_one_and_are_padded_with_the_blank(sheet):
    loader = kb.BucketLoader(sheet(["ba", "abba", ""]), label_mode="text", shuffle=False)
    assert loader.class_names == ["", "a", "b"] and loader[0][1].dtype == np.int32
    assert loader[0][1].tolist() == [[2, 1, 0, 0], [1, 2, 2, 1], [0, 0, 0, 0]]
    assert loader.decode_text(np.eye(3)[[[0, 1, 1, 2, 0, 2, 2, 1]]]) == ["abba"]
    with pytest.raises(kb.InputError, match="3 scores for each step"):
        loader.decode_text(np.zeros((1, 5, 4)))


@pytest.mark.parametrize("alphabet", ["ba", ["b", "a"], ["", "b", "a"]])
def test_an_alphabet_of_ones_own(sheet, alphabet):
    assert kb.BucketLoader(sheet(["ab"]), label_mode="text", class_names=alphabet)[0][1].tolist() == [[2, 1]]


def test_a_character_outside_the_alphabet_is_refused(sheet):
    with pytest.raises(kb.InputError, match=r"(?s)'ß' \(LATIN SMALL LETTER SHARP S\), 2 times, first in row 1"):
        kb.BucketLoader(sheet(["ba", "aßbß"]), label_mode="text", class_names="ab")


def test_a_line_that_is_too_narrow_is_padded_to_the_width_that_it_needs(sheet):
    path = sheet(["abcdefgh", "abcdeffg"])  # The second needs a blank between its equal letters.
    options = {"label_mode": "text", "shuffle": False, "workers": 0, "batch_size": 1}
    assert [x.shape[2] for x, _ in kb.BucketLoader(path, text_stride=8, **options)] == [64, 72]
    assert min(x.shape[2] for x, _ in kb.BucketLoader(path, text_stride=8, scales=(0.3, 1), **options)) >= 64
    with pytest.raises(kb.InputError, match=r"too few steps for 1 line:\n.*row 1.*8 steps, for 9"):
        read_back(path, text_stride=8, shape_mode="resize")


@pytest.mark.parametrize(
    "options",
    [{"crop": (8, 32)}, {"shapes": [(8, 32)], "shape_mode": "crop"}, {"shapes": [(16, 16)], "shape_mode": "resize"}],
)
def test_cutting_a_line_is_refused(sheet, options):
    with pytest.raises(kb.InputError, match="cut the ends off"):
        read_back(sheet(["a"]), **options)


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("אבג דה", "הד גבא"),
        ("אב 123 גד.", ".דג 123 בא"),
        ("see אב here", "see בא here"),
        ("אבג ab דה", "הד ab גבא"),
        ("می\u200cشود", "دوش\u200cیم"),
        ("12 אב", "בא 12"),
    ],
)
def test_a_right_to_left_line_has_its_codes_in_the_order_of_its_pixels(sheet, text, printed):
    for order, expected in (("visual", printed), ("logical", text)):
        loader = kb.BucketLoader(sheet([text]), label_mode="text", text_order=order, workers=0)
        y = loader[0][1]
        assert "".join(loader.class_names[code] for code in y[0]) == expected and loader.decode_text(y) == [text]
        assert loader.predict_table(lambda x, y=y: y)["predicted"].tolist() == [text]


def test_two_text_outputs_keep_their_alphabets(tmp_path):
    table = painted(tmp_path, [(4, 4)]).assign(name="ba", code="21")
    loader = kb.BucketLoader(table, y_col={"name": "name", "code": "code"}, label_mode="text", workers=0)
    assert [loader.decode_text(y, output=key) for key, y in loader[0][1].items()] == [["ba"], ["21"]]
    with pytest.raises(kb.InputError, match="output="):
        loader.decode_text(loader[0][1]["code"])


@pytest.mark.parametrize("name", ["commentaries", "fraktur", "uw3"])
def test_real_transcripts_come_back_whole(data, name):
    path = data / "tasks" / "lines" / name / "labels.csv"
    with open(path, newline="", encoding="utf-8") as file:
        expected = [row["text"] for row in csv.DictReader(file)]
    assert read_back(path, height=4, max_shapes=1) == expected


def test_transcripts_as_classes_are_refused(tmp_path):
    table = painted(tmp_path, [(4, 4)] * 60).assign(label=[f"line {row % 55}" for row in range(60)])
    with pytest.raises(kb.InputError, match=r'60 rows have 55 different labels.*transcripts "text"'):
        kb.BucketLoader(table)


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        ([["rust", "scab"], [], ["scab"]], None),
        ([("scab", "rust", "rust"), None, {"scab"}], None),
        (['["rust", "scab"]', "[]", "['scab']"], None),
        (["rust scab", "", "scab"], " "),
        (["rust  scab ", None, "scab"], " "),
        (["rust; scab", np.nan, "scab;"], ";"),
    ],
)
def test_several_classes(tmp_path, cells, separator):
    table = painted(tmp_path, [(4, 4)] * 3).assign(label=cells)
    loader = kb.BucketLoader(table, label_mode="multi", label_separator=separator, shuffle=False)
    assert loader.class_names == ["rust", "scab"] and loader[0][1].dtype == np.float32
    assert loader[0][1].tolist() == [[1, 1], [0, 0], [0, 1]]
    assert loader.like(table.iloc[2:])[0][1].tolist() == [[0, 1]]


def test_numbered_classes_in_a_file_are_not_read_as_decimals(sheet):
    loader = kb.BucketLoader(sheet(["1,10", "1,1", "2"]), y_col="text", label_mode="multi", label_separator=",")
    assert loader.class_names == ["1", "2", "10"]


def test_a_space_is_no_separator_unless_the_user_says_so(tmp_path):
    table, mode = painted(tmp_path, [(4, 4)] * 3), "multi"
    with pytest.raises(kb.InputError, match=r"'rust scab'.*label_separator"):
        kb.BucketLoader(table.assign(label=["rust", "scab", "rust scab"]), label_mode=mode)
    assert len(kb.BucketLoader(table.assign(label=["dog", "hot dog", "cat"]), label_mode=mode).class_names) == 3


@pytest.mark.parametrize("mode", ["text", "multi"])
def test_an_empty_column_is_an_error(sheet, mode):
    with pytest.raises(kb.InputError, match="'text' holds no"):
        kb.BucketLoader(sheet(["", ""]), y_col="text", label_mode=mode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_mode": "multi", "class_names": ["a"]}, "row 1.*'b'"),
        ({"label_mode": "multi", "label_separator": ""}, "label_separator must be text"),
        ({"label_separator": " "}, 'label_separator goes with label_mode="multi"'),
        ({"text_stride": 4}, 'text_stride goes with label_mode="text"'),
        ({"label_mode": "text", "class_names": ["ab"]}, "single characters"),
        ({"label_mode": "text", "class_names": "aba"}, "twice"),
    ],
)
def test_bad_input(tmp_path, options, message):
    with pytest.raises(kb.InputError, match=message):
        kb.BucketLoader(painted(tmp_path, [(4, 4)] * 2).assign(label=["a", "b"]), **options)
