"""Label tables as people save them."""

import json

import openpyxl
import pandas as pd
import pytest
from PIL import Image

import keras_buckets as kb

NAMES, LABELS = ["007", "NA", "é.png"], ["None", "90", "café"]
PLAIN = "filename,label\n007,None\nNA,90\né.png,café\n"
RECORDS = [{"filename": name, "label": label} for name, label in zip(NAMES, LABELS, strict=True)]


@pytest.fixture
def index(tmp_path):
    for name in NAMES:
        Image.new("L", (4, 4)).save(tmp_path / name, "PNG")

    def index(content, suffix=".csv"):
        path = tmp_path / f"labels{suffix}"
        content.save(path) if hasattr(content, "save") else path.write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return kb.build_index(path)

    return index


def workbook(*rows):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Labels")
    for row in rows:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    return book


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (PLAIN, ".csv"),
        *((PLAIN.replace(",", separator), ".csv") for separator in (";", "|", ", ", " ; ")),
        (PLAIN.replace(",", "\t"), ".tsv"),
        *((PLAIN.replace("\n", ending), ".csv") for ending in ("\r\n", "\r", "\n\n", ",,\n", "\n,\n", "\r\r\n")),
        *((PLAIN.encode(encoding), ".csv") for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("Scans, March; final\n\n" + PLAIN, ".csv"),
        ("sep=;\n" + PLAIN.replace(",", ";"), ".csv"),
        (PLAIN.replace("filename", "File Name "), ".csv"),
        ('"","filename","label"\n"1","007","None"\n"2","NA"," 90"\n"3","e\u0301.png","café"', ".csv"),
        (json.dumps(RECORDS), ".json"),
        (json.dumps({"images": RECORDS, "version": 1}).encode("utf-16"), ".json"),
        (json.dumps({"filename": NAMES, "label": LABELS}), ".json"),
        (json.dumps({"filename": dict(enumerate(NAMES)), "label": dict(enumerate(LABELS))}), ".json"),
        (json.dumps(dict(zip(NAMES, LABELS, strict=True))), ".json"),
        ("\n\n".join(map(json.dumps, RECORDS)), ".jsonl"),
        (workbook(["Title"], [], ["Filename ", "label"], [7, "None"], ["NA", 90.0], [], ["é.png", "café"]), ".xlsx"),
    ],
    ids=lambda value: None if isinstance(value, str) and len(value) < 8 else "",
)
def test_forms_of_one_table(index, tmp_path, content, suffix):
    table = index(content, suffix)
    assert table["filename"].tolist() == [str(tmp_path / name) for name in NAMES]
    assert table["label"].tolist() == LABELS and list(table.columns[:3]) == ["filename", "label", "width"]


WORDS = {
    "cp1251": ["Привет мир", "счёт-фактура", "накладная"],
    "cp932": ["請求書", "こんにちは", "見積もり"],
    "gbk": ["增值税发票", "劳动合同", "收据"],
    "cp1250": ["žluťoučký kůň", "příliš", "účet"],
    "cp1252": ["Müller", "Größe", "Übergabe"],
}


@pytest.mark.parametrize("encoding", WORDS)
def test_the_encoding_of_a_region_is_detected(tmp_path, encoding):
    for number in range(30):
        Image.new("L", (4, 4)).save(tmp_path / f"{number}.png")
    rows = "".join(f"{number}.png,{word}\n" for number, word in enumerate(WORDS[encoding] * 10))
    (path := tmp_path / "labels.csv").write_bytes(f"filename,label\n{rows}".encode(encoding))
    assert kb.build_index(path)["label"].tolist() == WORDS[encoding] * 10


def test_encoding_overrides_the_detection(index, tmp_path):
    (path := tmp_path / "labels.csv").write_bytes("filename,label\n007,ő\n".encode("cp1250"))
    for read in (kb.build_index, kb.read_index):
        assert [read(path, encoding=name)["label"][0] for name in ("cp1250", "cp1252")] == ["ő", "õ"]
    for name, message in (("utf-8", "labels.csv is not utf-8.*encoding="), ("ANSI-", "encoding must be")):
        with pytest.raises(kb.InputError, match=message):
            kb.build_index(path, encoding=name)


def test_utf8_is_recognised_however_late_its_first_letter_comes(index):
    assert index(f"filename,label,note\n007,a,{'x' * 3_000_000}\nNA,€5,\n")["label"].tolist() == ["a", "€5"]


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (";", ["1,5", "-2", "1,234"], [1.5, -2, 1.234]),
        (",", ['"1,5"', "2", '"0,25"'], ["1,5", "2", "0,25"]),
        (",", ['"1,5"', "-2", '"0,25"'], [1.5, -2, 0.25]),
        (",", ["12 105", "3", "3 240"], ["12 105", "3", "3 240"]),
        (",", ['"1,234.5"', "(2)", "0.5-"], [1234.5, -2, -0.5]),
        (";", ["1.234,5", "1\xa0000", "\uff10,\uff15"], [1234.5, 1000, 0.5]),
        (",", ["1.234", "2", ".5"], [1.234, 2, 0.5]),
        (",", ["1", "2-", "(3)"], ["1", "2-", "(3)"]),
        (",", ["1e5", "2", "3"], ["1e5", "2", "3"]),
        (",", ["90", "1.5", " 90"], [90, 1.5, 90]),
        (",", ["1.50", "2.25", "3.00"], [1.5, 2.25, 3]),
        (",", ["3.1", "3.10", "4"], ["3.1", "3.10", "4"]),
        (",", ["3.2", "3.10", "4"], ["3.2", "3.10", "4"]),
        (";", ["1,2", "1,20", "3"], ["1,2", "1,20", "3"]),
        (",", ["2E+1", "20", "3"], ["2E+1", "20", "3"]),
        (",", ["007", "7", "12"], ["007", "7", "12"]),
        (",", ["TRUE", "false", "TRUE"], [True, False, True]),
        (",", ["1.25e-3", "1E+2", "\u22121"], [0.00125, 100, -1]),
        (",", ["12345678901234567890", "1", "2"], ["12345678901234567890", "1", "2"]),
    ],
)
def test_numbers(index, separator, cells, values):
    lines = [("filename", "label"), *zip(NAMES, cells, strict=True)]
    assert index("\n".join(map(separator.join, lines)))["label"].tolist() == values


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ("filename,label\n007,a\n\nNA,\n", ".csv", "empty in 1 row:\n  labels.csv, line 4"),
        ("filename,label\n007,a\nNA,b\n007,c\n", ".csv", "line 2 and labels.csv, line 4, as 'a' and 'c'"),
        ('{"007": "a", "007": "b"}', ".json", "'007' is given twice"),
        ('[{"filename": "007", "label": 1}, {"filename": "NA"}]', ".json", "labels.json, record 2"),
        ("filename,label\n007,1,5\n", ".csv", "line 2 has more cells"),
        ('filename,label\n007,"a\nNA,b\n', ".csv", "line 2.*quotation mark"),
        ('filename,label,size\n007,a,"1,234"\n', ".csv", "line 2.*decimals or thousands"),
        ("filename;label\n007;1.234\n", ".csv", "line 2.*decimals or thousands"),
        ('[{"filename": "007", "label": NaN}]', ".json", "empty in 1 row"),
        ("filename,label\n00\x007,a\n", ".csv", "line 2: "),
        ("filename,label,label\n007,1,2\n", ".csv", "'label' twice"),
        ("filename,label\n,a\n", ".csv", "line 2.*not a file name"),
        ("filename,label\n007,a\nTotal,1\n", ".csv", "line 3: .*Total: no such file"),
        ("007,a\nNA,b\n", ".csv", "no header row.*x_col"),
        *(
            (f"filename,label\n007,a\nNA,{error}\n", ".csv", "empty in 1 row:\n.*line 3")
            for error in ("#N/A", "#REF!", "#NV")
        ),
        ('{"007": "a", "NA": "#N/A"}', ".json", "empty in 1 row"),
        ('filename,label\n007,a\nNA,"\né.png,"\n', ".csv", "line 3: a quotation mark joins 2 lines"),
        ('filename,label,note\na.png,"\nb.png,",x\n', ".csv", "line 2: a quotation mark joins 2 lines"),
        ('label,filename\na,007\n",a.png\n",b.png\n', ".csv", "line 3: a quotation mark joins 2 lines"),
        ('filename,label,by\r1.png,",me\r2.png,",me\r3.png,",me\r4.png,",me', ".csv", "line 2: a quotation mark joins"),
        *(
            (f"filename,label\n007,2\nNA,{word}\n", ".csv", "empty in 1 row:\n.*line 3")
            for word in ("NA", "n/a", "NULL")
        ),
        ('{"007": 2, "NA": "NA"}', ".json", "empty in 1 row"),
        ("filename,text\n007,Yes\nNA,however,\n", ".csv", "line 3 ends in ','"),
        (workbook(["filename", "label"], ["NA", "#N/A"]), ".xlsx", "labels.xlsx, row 2"),
    ],
    ids=lambda value: "",
)
def test_faults_name_their_row(index, content, suffix, message):
    with pytest.raises(kb.InputError, match=message):
        index(content, suffix)


def test_a_repeated_row_is_reported(index):
    with pytest.warns(kb.BucketsWarning, match="line 2 and labels.csv, line 3"):
        assert len(index("filename,label\n007,90\n007, 90\n")) == 2


@pytest.mark.parametrize("word", ["€5", "Ã©", "~^~^", "½ ¾", "~{abcd~}", "C+AGEAYg-", "a\x1b$B"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_valid_unicode_is_never_taken_for_something_else(index, word, encoding):
    assert index(f"filename,label\n007,{word}\n".encode(encoding))["label"].tolist() == [word]


@pytest.mark.parametrize("words", [['"Come', "here", 'now"'], ['"', '"', "a"], ['5"', "b", '"'], ['"a', "b", "c"]])
def test_a_quotation_mark_between_tabs_is_text(index, words):
    lines = "".join(f"{name}\t{word}\n" for name, word in zip(NAMES, words, strict=True))
    assert index("filename\tlabel\n" + lines, ".tsv")["label"].tolist() == words


@pytest.mark.parametrize("separator", [",", "\t"])
def test_cells_of_several_lines_and_long_cells_are_valid(index, separator):
    cells = [f"Dear sir{separator} or\nmadam{separator} hello", 'a "b"', "12345 6 " * 30000 + "7"]
    text = pd.DataFrame({"filename": NAMES, "label": cells}).to_csv(index=False, sep=separator)
    assert index(text)["label"].tolist() == cells
