"""The model that comes with the package, and `rotation train`."""

import json
import os
import runpy
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, noise, python
from PIL import Image, ImageDraw, ImageOps

import keras_buckets as kb
from keras_buckets.cli import main
from keras_buckets.rotation import THRESHOLD
from keras_buckets.rotation.scoring import SHIPPED, Scorer, Weights, softmax
from keras_buckets.rotation.train import best_sharpness

FORMS = runpy.run_path(str(ROOT / "scripts" / "forms.py"))
ANGLES = (0, 90, 180, 270)


def form(seed=0):
    return FORMS["render_form"](620, 840, np.random.default_rng(seed))


def test_one_command_fixes_a_folder_without_any_framework(tmp_path):
    (tmp_path / "in").mkdir()
    for angle in ANGLES:
        form().rotate(angle, expand=True).save(tmp_path / "in" / f"{angle}.png")
    program = """
import sys
from keras_buckets.cli import main
assert main(["rotation", "fix", "in", "out"]) == 0
assert not {"keras", "tensorflow", "torch", "jax"} & sys.modules.keys()
"""
    said = python("-c", program, cwd=tmp_path).stdout
    assert "Turned 3 of 4 pages" in said and "calibrated" not in said and SHIPPED.stat().st_size < 5e6
    assert all(np.array_equal(Image.open(tmp_path / "out" / f"{angle}.png"), form()) for angle in ANGLES)


def test_detect_takes_what_build_index_takes_and_gives_the_table_of_fix(tmp_path):
    pages = [form(1).rotate(90, expand=True), ImageOps.invert(form(2)).rotate(180), form(3).resize((1860, 2520))]
    assert kb.rotation.detect([np.asarray(page) for page in pages])["angle"].tolist() == [90, 180, 0]
    (source := tmp_path / "in").mkdir()
    pages[0].save(source / "a.pdf", save_all=True, append_images=pages[1:2])
    (source / "b.png").write_text("no image")
    found, done = kb.rotation.detect(source), kb.rotation.fix(source, tmp_path / "out")
    assert found["action"].tolist() == ["turned", "turned", "failed"] and found["page"].tolist()[:2] == [0, 1]
    pd.testing.assert_frame_equal(found.assign(filename=found["filename"].map(os.path.basename).astype(object)), done)
    assert kb.rotation.fix(source / "a.pdf", tmp_path / "one")["filename"].tolist() == ["a.pdf"] * 2
    pages[1].save(source / "b.png")
    shutil.make_archive(tmp_path / "pages", "zip", source, "b.png")
    assert kb.rotation.detect(tmp_path / "pages.zip")["angle"].tolist() == [180]


def test_blank_pages_are_told_from_doubtful_ones(tmp_path):
    scanned = Image.fromarray(noise(1100, 850) // 16 + 225)
    ImageDraw.Draw(scanned).rectangle((0, 0, 20, 1100), 0)  # The scanner's lid shows beside the paper.
    ImageDraw.Draw(scanned).point([(300, 400), (500, 800), (120, 90)], 0)
    drawing = Image.new("L", (850, 1100), 255)
    ImageDraw.Draw(drawing).ellipse((400, 500, 460, 560), outline=190, width=2)
    pages = {"scanned": scanned, "white": Image.new("L", (700, 900), 255), "dot": Image.new("L", (1, 1))}
    pages |= {"drawing": drawing, "clouds": Image.fromarray(noise(9, 12, 3)).resize((640, 480), Image.BICUBIC)}
    (tmp_path / "in").mkdir()
    for name, page in pages.items():
        page.save(tmp_path / "in" / f"{name}.png")
    table = kb.rotation.fix(tmp_path / "in", tmp_path / "out").set_index("filename")
    assert table["action"][[f"{name}.png" for name in pages]].tolist() == ["blank"] * 3 + ["unsure"] * 2
    assert (tmp_path / "out" / "rotation.html").read_text().count("<figure>") == 2


def test_real_scans_are_put_upright_and_no_photo_is_turned(data):
    pages = kb.build_index(data / "scans", labels=data / "scans" / "pages.csv").query("split == 'test'")
    turned = kb.add_rotations(pages).sample(200, random_state=0)
    found = kb.rotation.detect(turned)
    right, sure = (
        found["angle"].to_numpy() == turned["rotation"].to_numpy(),
        found["confidence"].to_numpy() >= THRESHOLD,
    )
    assert right.mean() >= 0.99 and sure.mean() > 0.95 and right[sure].all()
    assert "turned" not in set(kb.rotation.detect(kb.build_index(data / "photos").iloc[::4])["action"])


@pytest.mark.backend
def test_the_keras_model_gives_the_same_answers(tmp_path):
    assert main(["rotation", "train", "--out", str(tmp_path / "model.keras")]) == 0
    model, weights = keras.saving.load_model(tmp_path / "model.keras"), Weights.read()
    assert "keras_buckets" not in model.to_json()
    model.layers[-1].set_weights([np.eye(4)])  # With its own factor, all probabilities would be 0 or 1.
    sparse = np.full((841, 621), 255, np.uint8)
    sparse[-60:, -200:] = np.asarray(form())[100:160, 100:300]
    pages = [np.pad(np.rot90(form(), 2), (0, 1), "edge"), sparse, noise(841, 621), np.full_like(sparse, 255)]
    for batch in (pages, [np.rot90(form().crop((50, 100, 400, 150)))]):
        wanted = [softmax(Scorer(weights).scores(page)) for page in batch]
        np.testing.assert_allclose(model.predict_on_batch(np.stack(batch)[..., None]), wanted, atol=0.002)


def test_training_learns_what_the_included_model_cannot_know(tmp_path, monkeypatch, capsys):
    """These pages hold rows of one sign, which is no letter."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    os.mkdir("pages")
    for number in range(20):
        page = Image.new("L", (500, 500), 255)
        for x, y in np.mgrid[10:480:24, 10:480:24].reshape(2, -1).T + rng.integers(6, size=(400, 2)):
            ImageDraw.Draw(page).polygon([(x, y), (x + 12, y), (x + 3, y + 12)], 0)
        page.save(f"pages/{number}.png")
    assert (kb.rotation.detect("pages")["action"] != "upright").all()
    assert (
        main(["rotation", "train", "--pages", "pages", "--crop-epochs", "100", "--out", "model.keras", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["accuracy"] == 1 and result["sure_and_wrong"] == 0

    form().rotate(90, expand=True).save("pages/form.png")
    found = kb.rotation.detect("pages", "model.keras")
    assert found["angle"].tolist() == [0] * 20 + [90] and set(found["note"]) == {""}

    # A model that Keras has saved again runs in Keras, and still counts as calibrated.
    keras.saving.load_model("model.keras").save("model.keras")
    again = kb.rotation.detect("pages", "model.keras")
    pd.testing.assert_frame_equal(again, found, atol=0.01)
    assert main(["predict", "model.keras", "pages/form.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predictions"][0]["predicted"] == 90


def test_a_model_of_the_last_release_still_works(tmp_path):
    form().rotate(270, expand=True).save(tmp_path / "a.png")
    (row,) = kb.rotation.detect(tmp_path / "a.png", ROOT / "tests/fixtures/release_2/rotation.keras").itertuples()
    assert (row.angle, row.note) == (270, "")


def test_the_script_with_a_given_split_and_two_bad_files(tmp_path):
    table = pd.DataFrame({"filename": FORMS["render_forms"](tmp_path / "pages", 12)})
    table.assign(Split=["Train"] * 9 + ["test "] * 3).to_csv(tmp_path / "pages" / "pages.csv", index=False)
    for name, size in zip(table["filename"], (0, 2000), strict=False):
        os.truncate(name, size)
    flags = ["--pages", "pages", "--crop-epochs", 1, "--on-error", "skip"]
    out = python(ROOT / "scripts" / "train_rotation.py", *flags, cwd=tmp_path, KERAS_BACKEND="torch").stdout
    assert "7 pages to train on and 3 held out" in out and "test accuracy: 100.0%" in out


def test_calibration_keeps_wrong_answers_below_one_in_a_hundred():
    """The scores are far too sure: a margin of 8 is wrong more than once in ten."""
    validation, test = np.random.default_rng(0).normal([9, 0, 0, 0], 5, (2, 4000, 4))
    raw, calibrated = softmax(test), softmax(best_sharpness(validation, most=1) * test)
    wrong = [np.mean(each[each.max(axis=1) >= THRESHOLD].argmax(axis=1) != 0) for each in (raw, calibrated)]
    assert wrong[0] > 0.1 and wrong[1] < 0.02 and np.mean(calibrated.max(axis=1) >= THRESHOLD) > 0.1
    assert best_sharpness(validation[validation.argmax(axis=1) == 0], most=1) == 1
