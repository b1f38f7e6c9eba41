"""One policy for the index and the loader, on files made here."""

import io
import os
import struct
import sys
import zlib

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import load, noise, noisy, painted, python, script, sequence
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import keras_buckets as kb


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_orientation_is_applied_or_ignored_alike_by_index_and_loader(tmp_path, suffix, mode):
    stored = Image.new(mode, (100, 40), "white")
    stored.paste(0, (0, 0, 24, 16))
    paths, shown = [tmp_path / f"{tag}{suffix}" for tag in range(1, 9)], []
    for tag, path in enumerate(paths, 1):
        stored.save(path, exif=exif(tag))
        twin = stored.copy()
        twin.getexif()[274] = tag
        shown.append(ImageOps.exif_transpose(twin))
    for policy, expected in (("apply", shown), ("ignore", [stored] * 8)):
        kb.write_index(kb.build_index(paths, exif=policy), tmp_path / "index.csv")
        assert kb.read_index(tmp_path / "index.csv")["wxh"].tolist() == [
            "{}x{}".format(*image.size) for image in expected
        ]
        for found, image in zip(load(tmp_path / "index.csv", color_mode="grayscale"), expected, strict=True):
            np.testing.assert_array_equal(found[:, :, 0] > 127, np.asarray(image.convert("L")) > 127)


@pytest.mark.parametrize("where", ["after the pixels", "xmp", "raw profile"])
def test_orientation_in_a_pngs_odd_places(tmp_path, where):
    out, text, block = io.BytesIO(), PngImagePlugin.PngInfo(), exif(6).tobytes()
    if where == "xmp":
        text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    if where == "raw profile":
        text.add_text("Raw profile type exif", f"\nexif\n{len(block)}\n{block.hex()}", zip=True)
    Image.fromarray(noise(400, 500, 3)).save(out, "PNG", pnginfo=text)
    extra = chunk(b"eXIf", block[6:]) if where == "after the pixels" else b""
    (tmp_path / "a.png").write_bytes(out.getvalue()[:-12] + extra + out.getvalue()[-12:])
    np.testing.assert_array_equal(load([tmp_path / "a.png"])[0], np.rot90(noise(400, 500, 3), -1))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bits_are_scaled_or_kept(tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"deep{suffix}"), np.array([[0, 32768, 65535]], np.uint16))
    Image.fromarray(np.array([[0, 128, 255]], np.uint8)).save(tmp_path / "eight.png")
    Image.fromarray(np.array([[False, True, True]])).save(tmp_path / "one.tif", compression="group4")
    for mode in ("grayscale", "rgb"):
        assert [image[0, :, -1].tolist() for image in load(tmp_path, color_mode=mode)] == [[0, 128, 255]] * 2 + [
            [0, 255, 255]
        ]
    assert [image[0, 1, 0] for image in load(tmp_path, dtype="uint16")] == [32768, 128 * 257, 65535]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bit_colour_keeps_every_bit(tmp_path, suffix):
    pixels = noise(5, 7, 3, dtype=np.uint16)
    cv2.imwrite(str(tmp_path / f"deep{suffix}"), pixels[:, :, ::-1])
    np.testing.assert_array_equal(load(tmp_path, dtype="uint16")[0], pixels)
    assert load(tmp_path, dtype="uint16", max_side=3)[0].shape == (2, 3, 3)


def test_transparency_palettes_and_cmyk_stack_as_black_on_white(tmp_path):
    ink = np.array([[255, 0]], np.uint8)
    Image.fromarray(np.dstack([0 * ink] * 3 + [ink])).save(tmp_path / "rgba.png")
    Image.fromarray(np.dstack([0 * ink, ink])).save(tmp_path / "la.png")
    Image.fromarray(np.array([[0, 9]], np.uint8)).save(tmp_path / "keyed.png", transparency=9)
    palette = Image.fromarray(np.array([[1, 0]], np.uint8))
    palette.putpalette([0] * 6)
    palette.save(tmp_path / "palette.png", transparency=0)
    Image.fromarray(255 - ink).convert("CMYK").save(tmp_path / "cmyk.png", "TIFF")  # Told by content.
    for mode in ("grayscale", "rgb"):
        assert kb.BucketSequence(tmp_path, label_mode=None, color_mode=mode)[0][:, 0, :, -1].tolist() == [[0, 255]] * 5
    assert [image[0, 1, 3] for image in load(tmp_path, color_mode="rgba")] == [255, 0, 0, 0, 0]


def test_floats_among_pictures_are_refused(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("L", (2, 2)).save(tmp_path / name)
    Image.fromarray(np.ones((2, 2), np.float32)).save(tmp_path / "floats.tif")
    with pytest.raises(kb.ImageError, match=r"floats\.tif.*float32, among pictures"):
        load(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("column", range(800, 808))
def test_thin_strokes_survive_max_side(tmp_path, suffix, column):
    page = np.full((400, 1603), 255, np.uint8)
    page[:, column] = 0
    Image.fromarray(page).save(tmp_path / f"page{suffix}")
    (small,) = load(tmp_path, max_side=200, color_mode="grayscale")
    assert small.shape == (50, 200, 1) and (255.0 - small[25]).sum() == pytest.approx(255 / 8, rel=0.25)
    assert load(tmp_path, max_side=5000)[0].shape == (400, 1603, 3)


@pytest.mark.parametrize("pool", [{"workers": 0}, {"workers": 2, "use_multiprocessing": False}])
@pytest.mark.parametrize("fault", ["cut.jpg", "cut and closed.jpg", "cut.png", "cut.bmp", "cut.gif"])
def test_a_truncated_file_is_named_and_never_trained_on(tmp_path, fault, pool):
    table = noisy(tmp_path, [(64, 64)] * 4, fault[-4:])
    path = tmp_path / f"002{fault[-4:]}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3] + b"\xff\xd9" * ("closed" in fault))
    table = kb.build_index(table[["filename", "label"]])
    with pytest.raises(kb.ImageError, match=r"row 2, .*002\."):
        list(sequence(table, **pool))
    seq = sequence(table, on_error="skip", shuffle=False, **pool)
    with pytest.warns(kb.BucketsWarning, match="row 2"):
        x, y, weights = seq[0]
    assert (y.tolist(), weights.tolist(), seq.rows(0).tolist()) == ([0, 1, 0, 3], [1, 1, 0, 1], [0, 1, -1, 3])
    assert (x[2] == x[0]).all() and seq.summary().skipped_rows == (2,)


def test_a_batch_of_nothing_but_skipped_rows_and_a_fault_that_passes(tmp_path):
    table = painted(tmp_path, [(8, 8)])
    os.rename(table["filename"][0], tmp_path / "aside")
    seq = sequence(table, on_error="skip", remainder="fill", batch_size=2)
    with pytest.warns(kb.BucketsWarning):
        assert seq[0][2].tolist() == [0, 0]
    os.rename(tmp_path / "aside", table["filename"][0])
    assert seq[0][2].tolist() == [2, 0] and seq.rows(0).tolist() == [0, -1]


def test_skipping_keeps_the_positions_of_a_table_that_has_no_sizes(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 3)[["filename", "label"]]
    os.remove(table["filename"][0])
    with pytest.warns(kb.BucketsWarning, match="000.png"):
        seq = sequence(table, on_error="skip", shuffle=False)
        assert seq[0][2].tolist() == [0, 1, 1]
    assert seq.rows(0).tolist() == [-1, 1, 2]


def test_a_changed_file_is_an_error(tmp_path):
    table = noisy(tmp_path, [(8, 12)] * 2, ".bmp")
    Image.fromarray(noise(12, 8, 3)).save(table["filename"][1])
    with pytest.raises(kb.ImageChangedError, match=r"row 1, .*001\.bmp is 8x12, but the index says 12x8.\n.*--update"):
        load(table, max_side=4)
    with open(table["filename"][0], "ab") as file:
        file.write(b"!")
    with pytest.raises(kb.ImageChangedError, match=r"row 0, .* bytes"):
        load(table)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_a_tiff_gives_a_row_for_each_page(tmp_path, options):
    pages = [noise(5 + page % 3, 9, seed=page) for page in range(12)]
    Image.fromarray(pages[0]).save(
        tmp_path / "a.tif", save_all=True, append_images=map(Image.fromarray, pages[1:]), **options
    )
    Image.new("L", (3, 3)).save(tmp_path / "b.png")
    table = kb.build_index(tmp_path, labels=pd.DataFrame({"filename": ["a.tif", "b.png"], "label": ["x", "y"]}))
    assert table["page"].tolist() == [*range(12), 0] and table["label"].tolist() == ["x"] * 12 + ["y"]
    kb.build_pack(table, tmp_path / "a.pack", color_mode="grayscale")
    for how in ({"workers": 3}, {"pack": tmp_path / "a.pack"}):
        for found, page in zip(load(table, color_mode="grayscale", **how), pages, strict=False):
            np.testing.assert_array_equal(found[:, :, 0], page)
    per_page = pd.DataFrame({"filename": "a.tif", "page": [11, 1], "label": ["x", "y"]})
    np.testing.assert_array_equal(
        load(kb.build_index(per_page, directory=tmp_path, page_col="page"))[0][:, :, 0], pages[11]
    )
    with pytest.raises(kb.InputError, match=r"holds 12, but the file has 12 pages. Pages count from 0"):
        kb.build_index(per_page.assign(page=[12, 2]), directory=tmp_path, page_col="page")


def test_pdf_pages_render_at_the_indexed_dpi_from_many_threads(tmp_path):
    colours = [(255, 0, 0), (0, 0, 255), (0, 0, 0)] * 8
    pages = [Image.new("RGB", (72 + 36 * (page % 2), 144), colour) for page, colour in enumerate(colours)]
    pages[0].save(tmp_path / "a.pdf", save_all=True, append_images=pages[1:])
    table = kb.build_index(tmp_path, dpi=100)
    assert table["wxh"].tolist() == ["100x200", "150x200"] * 12
    found = [image[100, 50] for image in load(table, workers=4, batch_size=2, use_multiprocessing=False)]
    np.testing.assert_allclose(found, colours, atol=3)


def test_limits_are_refused_and_can_be_raised(tmp_path, monkeypatch):
    page = Image.new("L", (20, 20))
    for name in ("a.tif", "a.pdf"):
        page.save(tmp_path / name, save_all=True, append_images=[page] * 4)
    for variable, value in (("KERAS_BUCKETS_MAX_PAGES", "4"), ("KERAS_BUCKETS_MAX_PIXELS", "399")):
        monkeypatch.setenv(variable, value)
        with pytest.raises(kb.ImageError, match=f"(?s)2 of 2 files.*{variable}"):
            kb.build_index(tmp_path)
        monkeypatch.setenv(variable, "5000")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)  # Pillow's own limit plays no part, and is left alone.
    assert len(load(tmp_path)) == 10 and Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.skipif(sys.platform != "linux", reason="needs a memory cap")
def test_declared_sizes_are_judged_under_a_memory_cap(tmp_path):
    for name, size in (("a0.png", (19866, 28087)), ("bomb.png", (10**6, 10**6))):
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 0, 0, 0, 0))
        (tmp_path / name).write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    Image.new("L", (9, 9)).save(tmp_path / "bomb.pdf", resolution=0.01)
    program = """
        import resource, pandas as pd, psutil, keras_buckets as kb
        kb.BucketSequence, kb.build_pack
        cap = psutil.Process().memory_info().vms + 300 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        a0 = kb.build_index(["a0.png"])
        claim = a0.assign(filename="bomb.pdf", width=40_000, height=40_000).drop(columns="file_size")
        for action in (
            lambda: kb.build_index(["bomb.png"]),
            lambda: kb.build_index(["bomb.pdf"]),
            lambda: kb.BucketSequence(a0.iloc[[0] * 32], label_mode=None, batch_size=32),
            lambda: kb.build_pack(claim, "a.pack", workers=0),
        ):
            try:
                action()
            except kb.InputError as error:
                print(str(error).split("KERAS_BUCKETS_")[1].split(".")[0])
    """
    done = python(script(tmp_path, program), cwd=tmp_path, KERAS_BACKEND="jax")
    assert done.stdout.split() == ["MAX_PIXELS", "MAX_PIXELS", "MAX_BATCH_BYTES", "MAX_PIXELS"]


@settings(max_examples=300)
@given(kind=st.sampled_from(["PNG", "JPEG", "TIFF"]), data=st.data())
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_mangled_file_is_refused_or_loads_at_its_indexed_size(tmp_path_factory, kind, data):
    out, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "mangled"
    Image.fromarray(noise(6, 9)).save(out, kind, exif=exif(6))
    content = bytearray(out.getvalue())
    for position, value in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=3)
    ):
        content[position] = value
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        table = kb.build_index([path])
        shapes = [image.shape[:2] for image in load(table)] if (table["width"] * table["height"]).max() < 1e6 else None
    except kb.ImageError as error:
        assert "mangled" in str(error)
    else:
        assert shapes in (None, list(zip(table["height"], table["width"], strict=True)))
