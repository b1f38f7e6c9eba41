"""`keras-buckets rotation`, and the two scripts that wrap it."""

import html.parser
import json
import os
import signal
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pypdfium2
import pytest
from helpers import ROOT, eventually, load, noise, noisy, painted, python, sequence
from PIL import Image, ImageDraw, ImageFont, ImageSequence

import keras_buckets as kb
from keras_buckets.cli import main
from keras_buckets.rotation import THRESHOLD, network, writing
from keras_buckets.rotation.calibrate import best_sharpness
from keras_buckets.rotation.page_model import page_model, set_sharpness

TRAIN, FIX = (ROOT / "scripts" / f"{name}_rotation.py" for name in ("train", "fix"))
PAGE = Image.new("L", (80, 120), 255)
PAGE.paste(0, (0, 0, 40, 56))


def fix(*arguments):
    return main(["rotation", "fix", "model.keras", *arguments])


def test_a_model_trained_on_rendered_forms_serves_predict_and_fix(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["rotation", "train", "--forms", "20", "--crop-epochs", "90", "--out", "model.keras", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["shape_baseline"] <= 0.5 and result["accuracy"] > 0.9 and result["sure_and_wrong"] == 0

    form = Image.open(next((tmp_path / "work" / "forms_20").glob("*.png")))
    (tmp_path / "in").mkdir()
    for angle in (0, 90, 180, 270):
        form.rotate(angle, expand=True).save(f"in/{angle}.png")
    Image.new("L", (700, 900), 240).save("in/blank.png")
    Image.new("L", (1, 1)).save("in/dot.png")
    Image.fromarray(noise(9, 12, 3)).resize((640, 480), Image.BICUBIC).save("in/clouds.jpg")
    assert fix("in", "out", "--threshold", "0.4") == 0  # So short a training does not make the model very sure.
    done = pd.read_csv("out/rotation.csv", index_col="filename")
    assert done["action"].tolist() == ["upright", "turned", "turned", "turned", "unsure", "unsure", "unsure"]
    assert all(np.array_equal(Image.open(f"out/{angle}.png"), form) for angle in (0, 90, 180, 270))

    # The model was trained on TensorFlow, and holds no layer of this package.
    predicted = python("-m", "keras_buckets", "predict", "model.keras", "in", "--json", KERAS_BACKEND="torch")
    confidences = [row["confidence"] for row in json.loads(predicted.stdout)["predictions"]]
    np.testing.assert_allclose(confidences, done["confidence"], atol=0.01)
    assert "keras_buckets" not in keras.saving.load_model("model.keras").to_json()


@pytest.mark.backend
def test_the_saved_model_finds_print_anywhere_doubts_a_texture_and_keeps_pages_apart(tmp_path):
    keras.utils.set_random_seed(0)
    model = page_model(network.place_scorer(network.new_network()))
    set_sharpness(model, 4e6)  # An untrained network gives tiny scores.
    model.save(tmp_path / "model.keras")
    model, pages = keras.saving.load_model(tmp_path / "model.keras"), np.full((4, 700, 500, 1), 255, np.uint8)
    pages[1, :60, :60] = pages[2, -60:, -60:] = noise(60, 60, 1)
    pages[3] = noise(700, 500, 1)
    together = model.predict_on_batch(pages)
    alone = np.concatenate([model.predict_on_batch(page[None]) for page in pages])
    np.testing.assert_allclose(together, alone, atol=0.005)
    assert np.allclose(together[0], 0.25) and (together[1:3].max(axis=1) > 0.26).all() and together[3].max() < 0.26


def test_whole_pages_with_a_given_split_and_two_bad_files(tmp_path):
    table = noisy(tmp_path / "pages", [(32, 40), (40, 32)] * 6)[["filename"]]
    table.assign(Split=["Train"] * 9 + ["test "] * 3).to_csv(tmp_path / "pages" / "pages.csv", index=False)
    for name, size in zip(table["filename"], (0, 2000), strict=False):
        os.truncate(name, size)
    flags = ["--pages", "pages", "--whole-pages", "--page-epochs", 1, "--on-error", "skip"]
    out = python(TRAIN, *flags, cwd=tmp_path, KERAS_BACKEND="torch").stdout
    assert "7 pages to train on and 3 held out" in out and "test accuracy" in out


@pytest.fixture
def corner_model(tmp_path, monkeypatch):
    """Finds the dark corner of a page, which is the top left one when it is upright."""
    monkeypatch.chdir(tmp_path)
    images = keras.Input((None, None, 1))
    corners = keras.layers.Flatten()(keras.layers.AveragePooling2D(20)(keras.layers.Resizing(40, 40)(images)))
    model = keras.Model(images, keras.layers.Dense(4, "softmax", use_bias=False)(corners))
    model.set_weights([-0.1 * np.eye(4)[:, [0, 2, 3, 1]]])
    model.save(tmp_path / "model.keras")
    config = sequence(painted(tmp_path / "old", [(8, 8)]), label_mode="int", class_names=[0, 90, 180, 270]).get_config()
    (tmp_path / "model.buckets.json").write_text(json.dumps(config))


@pytest.mark.filterwarnings("ignore:The pixels of 2 files are not square")  # It shows that each dpi is turned too.
def test_fixing_rotation(tmp_path, corner_model):
    turns = [PAGE.rotate(angle, expand=True) for angle in (0, 90, 180, 270)]
    source, out, tags = tmp_path / "in", tmp_path / "out", Image.Exif()
    (source / "sub").mkdir(parents=True)
    tags[274] = 3
    PAGE.save(source / "upright.jpg", quality=30)
    Image.new("L", (9, 9), 255).save(source / "unsure.png")
    turns[1].save(source / "sub" / "a.png", dpi=(200, 100))
    turns[3].convert("RGB").save(source / "b.jpg", quality=40, dpi=(300, 300), exif=tags)
    bilevel = [turn.convert("1") for turn in turns]
    bilevel[0].save(source / "c.tif", save_all=True, append_images=bilevel[1:], compression="group4", dpi=(204, 98))
    turns[0].save(source / "d.pdf", save_all=True, append_images=turns[1:])
    before = {path: path.read_bytes() for path in source.rglob("*.*")}

    said = python(FIX, "model.keras", "in", "out", "--dry-run", "--threshold", 0.5).stdout
    assert "sub/a.png: 90 (1.00)" in said and "Would turn 8 of 12 pages; 1 unsure" in said and not out.exists()
    assert fix("in", "out") == 0
    assert pd.read_csv(out / "rotation.csv").query("filename == 'd.pdf'")[["page", "angle"]].values.tolist() == [
        [0, 0],
        [1, 90],
        [2, 180],
        [3, 270],
    ]
    assert before == {path: path.read_bytes() for path in source.rglob("*.*")}
    assert all((out / name).read_bytes() == before[source / name] for name in ("upright.jpg", "unsure.png"))
    table = kb.build_index(out, dpi=72)
    for image in load(table[table["width"] > 9], color_mode="grayscale"):
        np.testing.assert_array_equal(image[:, :, 0] > 127, np.asarray(PAGE) > 127)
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


def turned_pages(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        PAGE.rotate(90, expand=True).save(folder / name, "PNG")
    return folder


def test_bad_files_are_reported_and_copied_and_the_rest_is_fixed(tmp_path, corner_model, capsys):
    source = turned_pages(tmp_path / "in", ["good.png"])
    Image.fromarray(noise(90, 90)).save(source / "cut.png")
    (source / "cut.png").write_bytes((source / "cut.png").read_bytes()[:4000])
    (source / "text.jpg").write_text("not an image")
    (source / "link.png").symlink_to("gone.png")
    PAGE.rotate(180).save(source / "moving.gif", save_all=True, append_images=[PAGE])
    assert fix("in", "out") == 1
    said, done = capsys.readouterr(), pd.read_csv("out/rotation.csv", index_col="filename")
    assert done["action"].to_dict() == {
        **dict.fromkeys(["cut.png", "link.png", "moving.gif", "text.jpg"], "failed"),
        "good.png": "turned",
    }
    assert "truncated" in done["error"]["cut.png"] and "animation" in done["error"]["moving.gif"]
    assert "4 files failed" in said.out and "--on-error" not in said.err and "error: text.jpg" in said.err
    for name in ("cut.png", "moving.gif", "text.jpg"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()

    turned_pages(source, ["cut.png", "moving.gif", "text.jpg", "gone.png"])
    assert fix("in", "out") == 0 and set(pd.read_csv("out/rotation.csv")["action"]) == {"turned"}


@pytest.mark.parametrize("damage", [lambda data: b"junk", lambda data: data[:-200]], ids=["header", "pixels"])
def test_a_folder_of_nothing_but_bad_files(tmp_path, corner_model, damage):
    (tmp_path / "in").mkdir()
    Image.fromarray(noise(90, 90)).save("in/a.png")
    (tmp_path / "in" / "a.png").write_bytes(damage((tmp_path / "in" / "a.png").read_bytes()))
    assert fix("in", "out") == 1 and pd.read_csv("out/rotation.csv")["action"].tolist() == ["failed"]


def test_a_killed_run_goes_on_where_it_ended(tmp_path, corner_model):
    names = [f"{number:03}.png" for number in range(600)]
    source, out = turned_pages(tmp_path / "in", names), tmp_path / "out"
    with subprocess.Popen([sys.executable, FIX, "model.keras", "in", "out"]) as run:
        eventually((out / names[100]).exists, seconds=200)
        run.send_signal(signal.SIGSTOP)
        refused = fix("in", "out")
        run.kill()
    assert refused == 2 and not (out / "rotation.csv").exists()
    (out / ".599.png.0123abcd.tmp").write_text("half a file")
    with (out / ".rotation.journal").open("a") as journal:
        journal.write('["599.png", "half a li')
    (out / names[1]).unlink()
    PAGE.rotate(180).save(source / names[2])
    first = (out / names[0]).stat().st_ino

    assert fix("in", "out") == 0
    assert (out / names[0]).stat().st_ino == first and not list(out.glob(".*.tmp"))
    assert all(np.array_equal(Image.open(out / name), PAGE) for name in names)
    assert pd.read_csv(out / "rotation.csv")["angle"].tolist() == [90, 90, 180] + [90] * 597
    assert "rotation.csv lists 300 more pages" in (out / "rotation.html").read_text()


def test_another_threshold_does_the_files_again(tmp_path, corner_model):
    (tmp_path / "in").mkdir()
    PAGE.point(lambda value: max(value, 235)).rotate(180).save("in/faint.png")
    for flags, action, corner in (((), "unsure", 255), (("--threshold", "0.5"), "turned", 235)):
        assert fix("in", "out", *flags) == 0
        assert pd.read_csv("out/rotation.csv")["action"][0] == action
        assert Image.open("out/faint.png").getpixel((0, 0)) == corner


def test_names_stay_text_in_both_reports(tmp_path, corner_model):
    names = ["<img src=x onerror=alert(1)>&amp;.png", '=HYPERLINK("x").png', os.fsdecode(b"caf\xe9.png")]
    turned_pages(tmp_path / "in", names)
    assert fix("in", "out", "--list") == 0
    table = pd.read_csv("out/rotation.csv", encoding_errors="surrogateescape", engine="python", dtype=object)
    assert table["filename"].tolist() == [names[0], "'" + names[1], names[2]]
    parser, texts, pictures = html.parser.HTMLParser(), [], []
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, attributes: pictures.extend([dict(attributes)["src"]] if tag == "img" else [])
    parser.feed((tmp_path / "out" / "rotation.html").read_text())
    assert set(names[:2]) <= set(texts) and [each[:15] for each in pictures] == ["data:image/jpeg"] * 3


def test_no_way_leads_back_into_the_input(tmp_path, corner_model, capsys):
    source = turned_pages(tmp_path / "in", ["a.png"])
    turned_pages(source / "in", ["b.png"])
    for name in ("folder", "file", "report", "hard"):
        (tmp_path / name).mkdir()
    (tmp_path / "folder" / "in").symlink_to(source / "in")
    (tmp_path / "file" / "a.png").symlink_to(source / "a.png")
    (tmp_path / "report" / "rotation.csv").symlink_to(source / "a.png")
    (tmp_path / "hard" / ".rotation.journal").hardlink_to(source / "a.png")
    before = {path: path.read_bytes() for path in source.rglob("*.*")}
    for out in ("in", "in/new", ".", "folder", "file", "report"):
        assert fix("in", out) == 2 and "input" in capsys.readouterr().err
    assert fix("in", "hard") == fix("in/a.png", "single") == 0 and fix("in/a.png", "in") == 2
    assert before == {path: path.read_bytes() for path in source.rglob("*.*")}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fix model.keras old out --threshold 90", "from 0 to 1"),
        ("fix other.keras old out", "There is no model other.keras"),
        ("fix model.keras absent out", "There is no folder or file"),
        ("train --out model.h5", "ends in .keras"),
        ("train --crop-epochs -1", "--crop-epochs must be a whole number"),
        ("train --pages .", "would count as pages"),
        ("train --pages old", "at least two files"),
    ],
)
def test_bad_arguments(corner_model, capsys, command, message):
    assert main(["rotation", *command.split()]) == 2 and message in capsys.readouterr().err


def test_calibration_keeps_wrong_answers_below_one_in_a_hundred():
    """The scores are far too sure: a margin of 8 is wrong more than once in ten."""
    rng = np.random.default_rng(0)

    def probabilities(scores):
        return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))

    validation, test = rng.normal([9, 0, 0, 0], 5, (2, 4000, 4))
    sharpness = best_sharpness(probabilities(validation), np.empty((0, 4)))
    raw, calibrated = probabilities(test), probabilities(sharpness * test)
    wrong = [np.mean(each[each.max(axis=1) >= THRESHOLD].argmax(axis=1) != 0) for each in (raw, calibrated)]
    assert wrong[0] > 0.1 and wrong[1] < 0.02 and np.mean(calibrated.max(axis=1) >= THRESHOLD) > 0.1


@pytest.mark.parametrize("name", writing.SCRIPTS)
def test_the_fonts_have_the_letters_of_their_scripts(name):
    """A missing letter is drawn as a box, which would teach nothing."""

    def drawn(letter, font):
        image = Image.new("L", (60, 60))
        ImageDraw.Draw(image).text((25, 15), letter, 255, font)
        return image.tobytes()

    letters = set("".join(writing.made_up_words(name, 60, np.random.default_rng(0))))
    for path in set(writing.font_files(writing.SCRIPTS[name].fonts)):
        font = ImageFont.truetype(path, 20, layout_engine=ImageFont.Layout.BASIC)
        assert [letter for letter in letters if drawn(letter, font) == drawn("\U0010fffd", font)] == [], path
