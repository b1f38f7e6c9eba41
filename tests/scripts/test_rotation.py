import json
import re

import keras
import numpy as np
import pypdfium2
import pytest
from helpers import ROOT, load, painted, python, sequence
from PIL import Image, ImageSequence

import keras_buckets as kb

TRAIN, FIX = (ROOT / "scripts" / f"{name}_rotation.py" for name in ("train", "fix"))


def test_training_on_rendered_forms_beats_the_baseline_and_saves_a_usable_model(tmp_path):
    out = python(TRAIN, "--forms", 60, "--crop-epochs", 60, cwd=tmp_path).stdout
    baseline, accuracy = (float(re.search(rf"{name}: (\d+\.\d)%", out)[1]) for name in ("baseline", "test accuracy"))
    assert baseline <= 50 and accuracy > 75
    predicted = python("-m", "keras_buckets", "predict", "rotation.keras", "work/forms_60", "--json", cwd=tmp_path)
    assert np.mean([row["predicted"] == 0 for row in json.loads(predicted.stdout)["predictions"]]) > 0.7


def test_whole_pages_with_a_given_split(tmp_path):
    table = painted(tmp_path / "pages", [(32, 40), (40, 32)] * 5)[["filename"]].assign(
        split=["train"] * 7 + ["test"] * 3
    )
    table.to_csv(tmp_path / "pages" / "pages.csv", index=False)
    out = python(
        TRAIN, "--pages", "pages", "--whole-pages", "--page-epochs", 1, cwd=tmp_path, KERAS_BACKEND="torch"
    ).stdout
    assert "7 pages to train on and 3 held out" in out and "crops" not in out and "test accuracy" in out


@pytest.fixture
def corner_model(tmp_path):
    """Finds the dark corner of a page, which is the top left one when it is upright."""
    images = keras.Input((None, None, 1))
    corners = keras.layers.Flatten()(keras.layers.AveragePooling2D(20)(keras.layers.Resizing(40, 40)(images)))
    model = keras.Model(images, keras.layers.Dense(4, "softmax", use_bias=False)(corners))
    model.set_weights([-0.1 * np.eye(4)[:, [0, 2, 3, 1]]])
    model.save(tmp_path / "model.keras")
    config = sequence(painted(tmp_path / "old", [(8, 8)]), label_mode="int", class_names=[0, 90, 180, 270]).get_config()
    (tmp_path / "model.buckets.json").write_text(json.dumps(config))


@pytest.mark.filterwarnings("ignore:The pixels of 2 files are not square")  # It shows that each dpi is turned too.
def test_fixing_rotation(tmp_path, corner_model):
    page = Image.new("L", (80, 120), 255)
    page.paste(0, (0, 0, 40, 56))
    turns = [page.rotate(angle, expand=True) for angle in (0, 90, 180, 270)]
    source, out, tags = tmp_path / "in", tmp_path / "out", Image.Exif()
    (source / "sub").mkdir(parents=True)
    tags[274] = 3
    page.save(source / "upright.jpg", quality=30)
    Image.new("L", (9, 9), 255).save(source / "unsure.png")
    turns[1].save(source / "sub" / "a.png", dpi=(200, 100))
    turns[3].convert("RGB").save(source / "b.jpg", quality=40, dpi=(300, 300), exif=tags)
    bilevel = [turn.convert("1") for turn in turns]
    bilevel[0].save(source / "c.tif", save_all=True, append_images=bilevel[1:], compression="group4", dpi=(204, 98))
    turns[0].save(source / "d.pdf", save_all=True, append_images=turns[1:])
    before = {path: path.read_bytes() for path in source.rglob("*.*")}

    for folder in ("in", "in/sub"):
        assert "outside IN" in python(FIX, "model.keras", "in", folder, cwd=tmp_path, check=False).stderr
    assert (
        "Would turn 8 of 12 pages; 1 unsure"
        in python(FIX, "model.keras", "in", "out", "--dry-run", cwd=tmp_path).stdout
    )
    assert not out.exists()
    python(FIX, "model.keras", "in", "out", cwd=tmp_path)
    assert before == {path: path.read_bytes() for path in source.rglob("*.*")}
    assert all((out / name).read_bytes() == before[source / name] for name in ("upright.jpg", "unsure.png"))
    table = kb.build_index(out, dpi=72)
    for image in load(table[table["width"] > 9], color_mode="grayscale"):
        np.testing.assert_array_equal(image[:, :, 0] > 127, np.asarray(page) > 127)
    assert np.round(Image.open(out / "sub" / "a.png").info["dpi"]).tolist() == [100, 200]
    jpeg = Image.open(out / "b.jpg")
    assert jpeg.info["dpi"] == (300, 300) and jpeg.quantization == Image.open(source / "b.jpg").quantization
    settings = [
        (each.info["compression"], each.info["dpi"]) for each in ImageSequence.Iterator(Image.open(out / "c.tif"))
    ]
    assert settings == [("group4", (204, 98)), ("group4", (98, 204))] * 2
    streams = [
        [bytes(next(each.get_objects()).get_data()) for each in pypdfium2.PdfDocument(folder / "d.pdf")]
        for folder in (source, out)
    ]
    assert streams[0] == streams[1]
