"""What `rotation fix` does with a folder: the copies, the reports, and the files that are not its own."""

import html.parser
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pypdfium2
import pytest
from helpers import ROOT, eventually, load, noise, python
from PIL import Image, ImageSequence

import keras_buckets as kb
from keras_buckets.cli import main
from keras_buckets.rotation import turning

FIX = ROOT / "scripts" / "fix_rotation.py"
PAGE = Image.new("L", (80, 120), 255)
PAGE.paste(0, (0, 0, 40, 56))


def fix(*arguments):
    return main(["rotation", "fix", "model.keras", *arguments])


def test_fixing_rotation(tmp_path, corner_model):
    turns = [PAGE.rotate(angle, expand=True) for angle in (0, 90, 180, 270)]
    source, out, tags = tmp_path / "in", tmp_path / "out", Image.Exif()
    (source / "sub").mkdir(parents=True)
    tags[274] = 3
    PAGE.save(source / "upright.jpg", quality=30)
    Image.new("L", (9, 9), 255).save(source / "blank.png")
    turns[1].save(source / "sub" / "a.png", dpi=(200, 100))
    turns[3].convert("RGB").save(source / "b.jpg", quality=40, dpi=(300, 300), exif=tags)
    bilevel = [turn.convert("1") for turn in turns]
    bilevel[0].save(source / "c.tif", save_all=True, append_images=bilevel[1:], compression="group4", dpi=(204, 196))
    turns[0].save(source / "d.pdf", save_all=True, append_images=turns[1:])
    before = {path: path.read_bytes() for path in source.rglob("*.*")}

    said = python(FIX, "model.keras", "in", "out", "--dry-run", "--threshold", 0.5).stdout
    assert "sub/a.png: 90 (1.00)" in said and "Would turn 8 of 12 pages; 0 unsure; 1 blank" in said and not out.exists()
    assert fix("in", "out") == 0
    assert pd.read_csv(out / "rotation.csv").query("filename == 'd.pdf'")[["page", "angle"]].values.tolist() == [
        [0, 0],
        [1, 90],
        [2, 180],
        [3, 270],
    ]
    assert "never calibrated" in said and "never calibrated" in (out / "rotation.html").read_text()
    assert before == {path: path.read_bytes() for path in source.rglob("*.*")}
    assert all((out / name).read_bytes() == before[source / name] for name in ("upright.jpg", "blank.png"))
    table = kb.build_index(out, dpi=72)
    for image in load(table[table["width"] > 9], color_mode="grayscale"):
        np.testing.assert_array_equal(image[:, :, 0] > 127, np.asarray(PAGE) > 127)
    assert np.round(Image.open(out / "sub" / "a.png").info["dpi"]).tolist() == [100, 200]
    jpeg = Image.open(out / "b.jpg")
    assert jpeg.info["dpi"] == (300, 300) and jpeg.quantization == Image.open(source / "b.jpg").quantization
    settings = [
        (each.info["compression"], each.info["dpi"]) for each in ImageSequence.Iterator(Image.open(out / "c.tif"))
    ]
    assert settings == [("group4", (204, 196)), ("group4", (196, 204))] * 2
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
    PAGE.point(lambda value: max(value, 230)).rotate(180).save("in/faint.png")
    for flags, action, corner in (((), "unsure", 255), (("--threshold", "0.5"), "turned", 230)):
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
        ("train --pages old", "at least two different files"),
        ("fix old model.keras", "OUT is a folder"),
        ("fix model.buckets.json out", "There is no image"),
    ],
)
def test_bad_arguments(corner_model, capsys, command, message):
    turned_pages(corner_model.parent / "old", ["a.png"])
    assert main(["rotation", *command.split()]) == 2 and message in capsys.readouterr().err


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_output_is_a_whole_folder(tmp_path, corner_model):
    source = turned_pages(tmp_path / "in", ["a.png", ".hidden.png", "no ending"])
    (source / "empty").mkdir()
    (source / "notes").mkdir()
    for name in ("notes/read me.txt", "labels.csv", "pages.zip", "nothing.txt"):
        (source / name).write_text(name.replace("nothing.txt", ""))
    np.save(source / "0 embedding.npy", np.ones((4, 4, 7), np.float32))
    (source / "notes" / "circle").symlink_to(source)
    os.mkfifo(source / "pipe")
    table = kb.rotation.fix(source, "out", corner_model)
    assert dict(zip(table["filename"], table["action"], strict=True)) == {
        "a.png": "turned",
        "no ending": "turned",
        "pipe": "failed",
    }
    before, after = files_in(source), files_in(tmp_path / "out")
    assert {name for name in before if before[name] != after[name]} == {"a.png", "no ending"}
    assert (tmp_path / "out" / "empty").is_dir()

    # Fixing the output again passes over its reports and its journal.
    assert kb.rotation.fix("out", "again", corner_model)["action"].tolist() == ["upright", "upright"]


def test_only_its_own_copies_are_replaced(tmp_path, corner_model):
    source, out = turned_pages(tmp_path / "in", ["a.png", "edited.png", "link.png", "theirs.png"]), tmp_path / "out"
    (source / "theirs.txt").write_text("new")
    out.mkdir()
    for name in ("theirs.png", "theirs.txt", "unrelated.png"):
        (out / name).write_text("another file")
    (out / "link.png").symlink_to(out / "unrelated.png")
    assert fix("in", "out") == 1
    (out / "edited.png").write_text("edited by hand")
    before = files_in(out)

    assert fix("in", "out", "--threshold", "1") == 1
    done = pd.read_csv(out / "rotation.csv", index_col="filename")
    assert done.index[done["action"] == "failed"].tolist() == ["edited.png", "link.png", "theirs.png", "theirs.txt"]
    assert "is another file" in done["error"]["theirs.png"]

    (other := tmp_path / "other").mkdir()
    PAGE.rotate(180).point(lambda value: value + 1).save(other / "a.png")
    first = (out / "a.png").read_bytes()
    assert fix("other", "out") == 1 and (out / "a.png").read_bytes() == first
    assert pd.read_csv(out / "rotation.csv")["filename"].tolist() == ["a.png"]  # The reports are of the latest run.
    after = files_in(out)
    assert all(after[name] == before[name] for name in ("edited.png", "link.png", "theirs.png", "theirs.txt"))


def test_a_new_scan_with_an_old_name_does_not_destroy_the_old_copy(tmp_path, corner_model):
    source = turned_pages(tmp_path / "in", ["scan.png"])
    kb.rotation.fix(source, "out", corner_model)
    first = (tmp_path / "out" / "scan.png").read_bytes()
    PAGE.rotate(180).point(lambda value: value + 1).save(source / "scan.png")
    (note,) = kb.rotation.fix(source, "out", corner_model)["note"]
    (kept,) = (tmp_path / "out" / ".rotation.earlier").rglob("scan.png")
    assert kept.read_bytes() == first and kept.parent.name in note and Image.open("out/scan.png").getpixel((0, 0)) == 1


def test_a_report_takes_the_place_of_no_other_file(tmp_path, corner_model):
    (turned_pages(tmp_path / "in", ["a.png"]) / "rotation.csv").write_text("filename,rotation\na.png,90\n")
    assert kb.rotation.fix("in", "out", corner_model)["action"].tolist() == ["turned", "failed"]
    (tmp_path / "out" / "rotation.csv").write_text("filename,rotation\na.png,90\n")
    with pytest.raises(kb.InputError, match="Rename that file"):
        kb.rotation.fix("in", "out", corner_model)


def test_copies_keep_their_permissions_and_times_and_open_nothing(tmp_path, corner_model):
    def mode(name):
        return stat.S_IMODE((tmp_path / name).stat().st_mode)

    source = turned_pages(tmp_path / "in", ["open.png", "private.png", "read only.png"])
    turned_pages(source / "closed", ["a.png"])
    modes = {".": 0o755, "open.png": 0o664, "private.png": 0o600, "read only.png": 0o440, "closed": 0o700}
    for name, each in {**modes, "closed/a.png": 0o644}.items():
        (source / name).chmod(each)
    os.utime(source / "open.png", (1e9, 1e9))
    assert fix("in", "out") == 0
    assert {name: mode(f"out/{name}") for name in modes} == modes and mode("out/closed/a.png") == 0o644
    assert mode("out/rotation.csv") == mode("out/rotation.html") == mode("out/.rotation.journal") == 0o600
    assert (tmp_path / "out" / "open.png").stat().st_mtime == 1e9
    (source / "private.png").chmod(0o400)
    assert fix("in", "out") == 0 and mode("out/private.png") == 0o400

    (tmp_path / "public").mkdir()
    (tmp_path / "public").chmod(0o755)
    assert fix("in/open.png", "public") == 0 and mode("public/rotation.html") & 0o044
    assert fix("in/closed", "public") == 0 and mode("public/a.png") == mode("public/rotation.html") == 0o600


@pytest.mark.parametrize("suffix", ["png", "jpg", "pdf"])
def test_a_copy_that_shows_something_else_never_gets_its_name(tmp_path, corner_model, monkeypatch, suffix):
    (tmp_path / "in").mkdir()
    PAGE.rotate(90, expand=True).save(page := tmp_path / "in" / f"a.{suffix}")
    right = turning.turned
    monkeypatch.setattr(turning, "turned", lambda data, angles: right(data, [270]))
    (row,) = kb.rotation.fix("in", "out", corner_model).itertuples()
    assert row.action == "failed" and "same picture" in row.error
    assert (tmp_path / "out" / page.name).read_bytes() == page.read_bytes()


def test_a_full_disk_ends_the_run(tmp_path, corner_model, monkeypatch, capsys):
    def full(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").count("a.png"):
            raise OSError(28, "No space left on device")

    turned_pages(tmp_path / "in", ["a.png"])
    monkeypatch.setattr(os, "fsync", full)
    assert fix("in", "out") == 2 and "No space left" in capsys.readouterr().err
    assert not list((tmp_path / "out").glob("*a.png*"))


def test_pages_that_training_would_refuse_do_not_end_the_run(tmp_path):
    Image.fromarray(np.asarray(PAGE).astype(np.uint16) * 4).save(tmp_path / "dark.png")
    PAGE.save(tmp_path / "plain.png")
    dark, plain = kb.rotation.detect(tmp_path).to_dict("records")
    assert dark["action"] == "failed" and "shades" in dark["error"] and plain["action"] != "failed"
