"""`exif` and `dpi` stay with the index and with the config."""

import json

import pandas as pd
import pytest
from helpers import noise
from PIL import Image

import keras_buckets as kb
from keras_buckets.cli import main

READING = {"exif": "ignore", "dpi": 100}


def add_files(folder, name):
    """A photo whose tag turns it, and a page of one by two inches."""
    folder.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(noise(40, 80, 3)).save(folder / f"{name}.jpg", exif=exif)
    Image.fromarray(noise(144, 72, 3)).save(folder / f"{name}.pdf", resolution=72)
    return folder


@pytest.mark.parametrize("suffix", ["pkl", "csv"])
def test_update_reads_new_files_as_the_old_ones(tmp_path, suffix, capsys):
    index = tmp_path / f"index.{suffix}"
    command = ["index", str(add_files(tmp_path / "scans", "a")), "-o", str(index)]
    assert main([*command, "--exif", "ignore", "--dpi", "100"]) == 0
    add_files(tmp_path / "scans", "b")
    assert main([*command, "--update"]) == 0
    assert kb.read_index(index)["wxh"].tolist() == ["80x40", "100x200"] * 2
    assert main([*command, "--update", "--exif", "apply"]) == 0 and "0 new, 2 changed" in capsys.readouterr().out
    assert kb.read_index(index)["wxh"].tolist() == ["40x80", "100x200"] * 2


def test_the_config_reads_new_files_as_training_did(tmp_path):
    folder = add_files(tmp_path / "scans", "a")
    loader = kb.BucketLoader(kb.build_index(folder, **READING), label_mode=None, workers=0)
    config, expected = json.loads(json.dumps(loader.get_config())), [(1, 40, 80, 3), (1, 200, 100, 3)]
    for other in (loader.like(folder), kb.BucketLoader.from_config(config, folder).like(folder)):
        assert [x.shape for x in other] == expected
    assert [kb.Preprocessor(config)(folder / name).shape for name in ("a.jpg", "a.pdf")] == expected
    assert kb.Preprocessor(config, exif="apply")(folder / "a.jpg").shape == (1, 80, 40, 3)
    for name, value in (("exif", "apply"), ("dpi", 200)):
        otherwise = kb.build_index(folder, **{**READING, name: value})
        with pytest.raises(kb.InputError, match=f"not built with {name}="):
            loader.like(otherwise)
        assert len(loader.like(otherwise, **{name: value})) == 2


def test_joined_indexes_of_two_kinds_need_an_answer_for_new_files(tmp_path):
    folder = add_files(tmp_path / "scans", "a")
    table = pd.concat([kb.build_index(folder), kb.build_index(folder, exif="ignore")], ignore_index=True)
    loader = kb.BucketLoader(table, label_mode=None, shuffle=False, workers=0)
    assert len(loader.like(table)) == 3 and len(loader.like(folder, exif="apply")) == 2
    with pytest.raises(kb.InputError, match="not all read with one exif"):
        loader.like(folder)
