import json
import os
import re
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import load, noisy, painted, sequence
from PIL import Image

import keras_buckets as kb
from keras_buckets.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in command else out

    return run


def test_index_info_plan_plot_and_pack(run, tmp_path):
    painted("scans/a")
    painted("scans/b", [(5, 5)])
    assert "12 rows, 4 sizes, 5 batches" in run("index scans --labels inferred --batch-size 4 -o index.pkl")
    info = run("info index.pkl --json")
    assert (info["classes"], info["commonest_sizes"]["8x8"], info["batch_size"]) == ({"a": 11, "b": 1}, 6, 4)
    assert "60% full" in run("info index.pkl")
    plans = run("plan index.pkl --remainder fill --json")["plans"]
    assert [(plan["max_shapes"], plan["compiled_shapes"]) for plan in plans] == [(None, 4), ("auto", 4), (1, 1), (2, 2)]
    assert plans[0]["shape_accuracy"] == 1 and "[(12, 12)]" in run("plan index.pkl --max-shapes 1")
    run("plot index.pkl --max-shapes 2 -o sizes.png")
    assert Image.open("sizes.png").width > 500
    run("pack index.pkl --color-mode grayscale -o all.pack")
    assert len(load("index.pkl", color_mode="grayscale", pack="all.pack")) == 12


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("index nowhere -o a.pkl", "nowhere"),
        ("index scans -o a.txt", "suffix"),
        ("index scans -o a.pkl --batch-size 0", "batch_size"),
        ("index scans --labels labels.csv -o labels.csv", "also an input"),
        ("info none.pkl", "no such file"),
        ("plan scans --y-col kind", "no column 'kind'"),
        ("predict none.keras scans", "no model"),
    ],
)
def test_bad_input_has_status_two(run, command, message):
    painted("scans")
    assert message in run(command, 2)


def test_update_reads_only_what_is_new_or_changed(run, tmp_path):
    painted("scans/a", [(8, 8)] * 5)
    run("index scans --labels inferred --batch-size 2 -o index.csv --update")
    kept = tmp_path / "scans/a/000.png"  # Spoil it unnoticeably: opening it would fail.
    status = kept.stat()
    kept.write_bytes(bytes(status.st_size))
    os.utime(kept, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.remove("scans/a/001.png")
    Image.new("L", (3, 2)).save("scans/a/002.png")
    Image.new("L", (8, 8)).save("scans/a/new.png")
    assert "would lose the columns 'label'" in run("index scans -o index.csv --update", 2)
    result = run("index scans --labels inferred -o index.csv --update --json")
    assert [[os.path.basename(name) for name in result[kind]] for kind in ("new", "changed", "vanished")] == [
        ["new.png"],
        ["002.png"],
        ["001.png"],
    ]
    table = kb.read_index("index.csv")
    assert (table["wxh"][1], table["batch_idx"].tolist()) == ("3x2", [0, 2, 0, 1, 1])


def test_update_drops_a_vanished_file_that_the_labels_still_list(run):
    painted("scans", [(8, 8)] * 3)[["filename", "label"]].to_csv("labels.csv", index=False)
    run("index scans --labels labels.csv -o index.pkl")
    os.remove("scans/001.png")
    assert "1 vanished" in run("index scans --labels labels.csv -o index.pkl --update")
    assert kb.read_index("index.pkl")["label"].tolist() == [0, 2]


def test_verify_lists_exactly_the_faults(run, tmp_path):
    names = noisy("scans", [(40, 40)] * 23, ".jpg")["filename"].tolist()
    kb.write_index(kb.add_rotations(kb.build_index(names)), "clean.pkl")
    assert "0 unreadable, 0 duplicate" in run("verify clean.pkl")
    os.truncate(names[3], os.path.getsize(names[3]) - 400)
    shutil.copy(names[0], names[6])
    shutil.copy(names[1], "renamed.jpg")
    kb.write_index(kb.build_index(names), "train.pkl")
    kb.write_index(kb.build_index(["renamed.jpg"]), "test.pkl")
    os.truncate(names[4], 0)
    os.remove(names[5])
    report = run("verify train.pkl test.pkl --json", 1)
    assert [[fault["row"] for fault in report[kind]] for kind in ("unreadable", "changed", "missing")] == [
        [3],
        [4],
        [5],
    ]
    assert [[[each["row"] for each in group] for group in report[kind]] for kind in ("duplicate", "shared")] == [
        [[0, 6]],
        [[1, 0]],
    ]
    assert "004.jpg" in run("verify scans", 1)


def test_predict_uses_the_models_own_preprocessing(run, tmp_path):
    seq = sequence(painted("old", [(8, 8)] * 2).assign(label=["=dark", "light"]), label_mode="int", rescale=0.01)
    images = keras.Input((None, None, 1))
    model = keras.Model(images, keras.layers.GlobalAveragePooling2D()(images))
    model.save("model.keras")
    assert "no config" in run("predict model.keras old", 2)
    (tmp_path / "model.buckets.json").write_text(json.dumps(seq.get_config()))
    os.mkdir("new")
    for name, grey in (("a.png", 90), ("b.tif", 20)):
        Image.new("RGB", (grey, 7), (grey,) * 3).save(f"new/{name}")
    assert "--no-from-logits" in run("predict model.keras new", 2)
    run("predict model.keras new -o out.csv --no-from-logits")
    result = pd.read_csv("out.csv")
    assert result["predicted"].tolist() == ["light", "'=dark"] and result["confidence"].tolist() == pytest.approx(
        [0.9, 0.8], abs=1e-4
    )
    assert run("predict model.keras new/b.tif --no-from-logits --json")["predictions"][0]["predicted"] == "=dark"


@pytest.mark.parametrize(
    ("mode", "flags", "expected"),
    [
        ("raw", "", {"predicted": [1, -1]}),
        ("multi", "--from-logits", {"predicted": ["a"]}),
        ("int", "--top-k 2", {"predicted": "a", "predicted_2": "b"}),
        ("text", "", {"predicted": "a"}),
        ({"kind": "int", "age": "raw"}, "", {"predicted_kind": "a", "predicted_age": [1, -1]}),
    ],
    ids=str,
)
def test_predict_other_kinds_of_labels(run, tmp_path, mode, flags, expected):
    table = painted("old", [(8, 8)] * 2).assign(label=["a", "b"], age=1.0)
    y_col = {"kind": "label", "age": "age"} if isinstance(mode, dict) else "age" if mode == "raw" else "label"
    (tmp_path / "model.buckets.json").write_text(json.dumps(sequence(table, label_mode=mode, y_col=y_col).get_config()))
    images = keras.Input((None, None, 1))
    grey = keras.layers.GlobalAveragePooling2D()(images)
    scores = grey[:, None] * np.float32([0, 1, -1]) if mode == "text" else grey * np.float32([1, -1])
    keras.Model(images, {"kind": scores, "age": scores * 1} if isinstance(mode, dict) else scores).save("model.keras")
    (found,) = run(f"predict model.keras old/001.png {flags} --json")["predictions"]
    assert {name: found[name] for name in expected} == expected


def test_annotations_text_and_sizing(run, tmp_path):
    painted("scans", [(8, 16), (4, 16)])
    (tmp_path / "boxes.csv").write_text("filename,label,x,y,w,h\n000.png,cat,1,2,3,4\n001.png,,,,,\n")
    (tmp_path / "lines.csv").write_text("filename,text\n000.png,007\n001.png,1.50\n")
    for _ in range(2):
        run("index scans --annotations boxes.csv -o boxes.jsonl --update")
        assert [boxes.tolist() for boxes in kb.read_index("boxes.jsonl")["boxes"]] == [[[1, 2, 4, 6]], []]
    assert run("info boxes.jsonl --json")["rows"] == 2
    run("index scans --labels lines.csv --text-col text -o lines.pkl")
    assert kb.read_index("lines.pkl")["text"].tolist() == ["007", "1.50"]
    assert "[(2, 8)]" in run("plan lines.pkl --height 2 --max-shapes 1")
    assert run("plan boxes.jsonl --crop 4 4 --json")["plans"][0]["cropped"] == pytest.approx(1 - 32 / 192)
    run("pack lines.pkl --height 2 -o lines.pack")
    assert [image.shape for image in load("lines.pkl", height=2, pack="lines.pack")] == [(2, 4, 3), (2, 8, 3)]


def test_verify_sees_a_change_that_keeps_the_size_and_says_when_it_cannot_know(tmp_path, capsys):
    kb.write_index(table := painted(tmp_path, [(8, 8)] * 4), index := tmp_path / "index.csv")
    os.utime(table["filename"][2], (1e9, 1e9))
    assert main(["verify", str(index)]) == 1
    assert re.search(r"changed: row 2, .*002\.png was edited or copied after indexing", capsys.readouterr().out)
    for name in table["filename"]:
        os.utime(name, (1e9, 1e9))
    assert main(["verify", str(index)]) == 1 and "4 changed" in capsys.readouterr().out
    kb.write_index(table.drop(columns="file_mtime"), index)
    for source in (index, tmp_path):
        assert main(["verify", str(source)]) == 0
        assert "changes cannot be seen" in (said := capsys.readouterr().out) and "0 changed" not in said


@pytest.mark.parametrize("flags", [[], ["--update"]])
@pytest.mark.parametrize(("name", "text"), [("labels.csv", "filename,label\n000.png,cat\n"), ("model.pkl", "weights")])
def test_index_overwrites_nothing_but_an_index(tmp_path, capsys, flags, name, text):
    painted(tmp_path / "scans")
    (tmp_path / name).write_text(text)
    assert main(["index", str(tmp_path / "scans"), "-o", str(tmp_path / name), *flags]) == 2
    assert "is no index" in capsys.readouterr().err and (tmp_path / name).read_text() == text
    for _ in range(2):
        assert main(["index", str(tmp_path / "scans"), "-o", str(tmp_path / "index.csv"), *flags]) == 0
