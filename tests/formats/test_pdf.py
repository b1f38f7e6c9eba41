"""PDF pages: the short cut for scans must show what pdfium shows, and documents stay open without harm."""

import io
import itertools
import os
import tarfile
import zlib

import fsspec
import numpy as np
import pikepdf
import psutil
import pypdfium2
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from helpers import load, noise, print_like, psnr
from PIL import Image, ImageOps

import keras_buckets as kb
from keras_buckets.formats import pdf

PAGE = Image.fromarray(print_like(600, 400))
Name = pikepdf.Name


def scanned(path, mode="1", change=None):
    """Two pages at 200 dpi. `change(document, page, image)` edits the second."""
    out = io.BytesIO()
    second = (
        ImageOps.colorize(PAGE.convert("L"), (90, 40, 10), (250, 200, 170)) if mode == "RGB" else PAGE.convert(mode)
    )
    Image.new("1", (400, 600)).save(out, "PDF", resolution=200, save_all=True, append_images=[second])
    with pikepdf.open(out) as document:
        page = document.pages[1]
        if change:
            change(document, page, page.Resources.XObject.image)
        document.save(path)
    return path


def content(text):
    def change(document, page, image):
        page.Resources.Font = {"/F": {"/Type": Name.Font, "/Subtype": Name.Type1, "/BaseFont": Name.Helvetica}}
        page.Resources.ExtGState = {"/Half": {"/ca": 0.5}}
        page.Contents = document.make_stream(text.replace("IMAGE", "q 144 0 0 216 0 0 cm /image Do Q").encode())

    return change


def entry(key, value):
    return lambda document, page, image: image.__setitem__(key, value)


def bare(mode):
    def change(document, page, image):
        image.write(zlib.compress(PAGE.convert(mode).tobytes()), filter=Name.FlateDecode)
        image.BitsPerComponent = 1 if mode == "1" else 8

    return change


def black_is_zero(document, page, image):
    image.DecodeParms[0].BlackIs1 = False


def soft_mask(document, page, image):
    grey = {"Type": Name.XObject, "Subtype": Name.Image, "ColorSpace": Name.DeviceGray, "BitsPerComponent": 8}
    image.SMask = document.make_stream(b"\0\xff", Width=2, Height=1, **grey)


def annotation(document, page, image):
    page.Annots = [{"/Subtype": Name.Square, "/Rect": [20, 20, 120, 120], "/IC": [0, 0, 0], "/C": [0, 0, 0]}]


def layer_off(document, page, image):
    image.OC = document.make_indirect({"/Type": Name.OCG, "/Name": "layer"})
    document.Root.OCProperties = {"/OCGs": [image.OC], "/D": {"/OFF": [image.OC]}}


SCANS = {
    "group 4": ("1", None),
    "grey jpeg": ("L", None),
    "colour jpeg": ("RGB", None),
    "bits": ("1", bare("1")),
    "bytes": ("1", bare("L")),
    "decode array": ("1", entry("/Decode", [1, 0])),
    "polarity": ("1", black_is_zero),
    "ocr": ("1", content("IMAGE BT 3 Tr /F 60 Tf 9 99 Td (Text) Tj ET")),
    "mirrored": ("1", content("-144 0 0 216 144 0 cm /image Do")),
    **{f"turned {angle}": ("1", lambda d, page, i, a=angle: setattr(page, "Rotate", a)) for angle in (90, 180, 270)},
}
OTHERS = {
    "text": ("1", content("IMAGE BT /F 60 Tf 9 99 Td (Text) Tj ET")),
    "redaction": ("1", content("IMAGE 14.4 21.6 100.8 108 re f")),
    "clip": ("1", content("20 20 100 100 re W n IMAGE")),
    "faint": ("1", content("/Half gs IMAGE")),
    "margin": ("1", content("130 0 0 216 0 0 cm /image Do")),
    "cropped": ("1", lambda d, page, i: setattr(page, "CropBox", [0, 0, 144, 150])),
    "soft mask": ("1", soft_mask),
    "colour key": ("1", entry("/Mask", [0, 0])),
    "negative": ("L", entry("/Decode", [1, 0])),
    "annotation": ("1", annotation),
    "layer": ("1", layer_off),
}


@pytest.mark.parametrize("name", [*SCANS, *OTHERS])
@pytest.mark.parametrize("mode", ["grayscale", "rgb"])
def test_a_shrunk_page_is_what_pdfium_shows(tmp_path, monkeypatch, name, mode):
    path = scanned(tmp_path / "a.pdf", *{**SCANS, **OTHERS}[name])
    rendered, render = [], pdf.Document.render
    monkeypatch.setattr(pdf.Document, "render", lambda *given, **more: rendered.append(1) or render(*given, **more))
    found = load([path], color_mode=mode, max_side=150)[1]
    assert bool(rendered) == (name in OTHERS)
    with pypdfium2.PdfDocument(path) as document:
        shown = document[1].render(scale=200 / 72 - 1e-6).to_pil().convert("RGB" if mode == "rgb" else "L")
    if name in SCANS:  # A JPEG is shrunk by its decoder, which is sharper than bilinear.
        assert psnr(found, shown.resize(found.shape[1::-1], Image.BILINEAR)) > (21 if "jpeg" in name else 29)
    coarse = [np.asarray(image.resize((10, 10), Image.BOX), int) for image in (Image.fromarray(found.squeeze()), shown)]
    assert np.abs(coarse[0] - coarse[1]).max() < 16


def test_pages_are_found_in_a_nested_tree(tmp_path):
    pages = [Image.new("L", (80, 120), 40 * number) for number in range(5)]
    out = io.BytesIO()
    pages[0].save(out, "PDF", save_all=True, append_images=pages[1:])
    with pikepdf.open(out) as document:
        root = document.Root.Pages
        kids = list(root.Kids)
        kids[3].Resources.XObject.image.Decode = [1, 0]
        branch = document.make_indirect({"/Type": Name.Pages, "/Parent": root, "/Kids": kids[1:4], "/Count": 3})
        root.Kids = [kids[0], branch, kids[4]]
        document.save(tmp_path / "a.pdf")
    assert [round(image.mean()) for image in load(tmp_path, max_side=30)] == [0, 40, 80, 135, 160]


def test_real_pages_shrink_as_they_render(data):
    paths = [*(data / "formats" / "pdf").iterdir(), *(data / "tasks" / "large" / "scans").glob("*.pdf")]
    table = kb.build_index([*paths, data / "failing" / "issue-848.pdf"], dpi=40)
    for fast, full in zip(load(table, max_side=64), load(table, max_side=64, interpolation="bilinear"), strict=True):
        assert np.abs(fast.astype(int) - full).mean() < 12


def test_a_document_is_opened_once_holds_no_file_and_notices_a_change(tmp_path, monkeypatch):
    def write(shade):
        pages = [Image.new("L", (20, 30), shade)] * 12
        pages[0].save(tmp_path / "a.pdf", save_all=True, append_images=pages[1:])
        os.utime(tmp_path / "a.pdf", (shade, shade))
        return kb.build_index(tmp_path)

    table, opened, document = write(100), [], pypdfium2.PdfDocument
    monkeypatch.setattr(pypdfium2, "PdfDocument", lambda file: opened.append(1) or document(file))
    assert {image[9, 9, 0] for image in load(table)} == {100} and len(opened) == 1
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("a.pdf")]
    assert {image[9, 9, 0] for image in load(write(104))} == {104}


@pytest.mark.parametrize("max_side", [None, 100])
def test_a_network_fault_is_retried_and_never_gives_a_blank_page(tmp_path, monkeypatch, max_side):
    out = io.BytesIO()
    first, *others = (Image.fromarray(noise(300, 200, seed=seed)) for seed in range(3))
    first.save(out, "PDF", save_all=True, append_images=others, resolution=200)
    content, faults, requests, versions = out.getvalue(), set(), [], itertools.count()

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            requests.append(start)
            if len(requests) in faults:
                raise ConnectionResetError("the connection was reset")
            return content[start:end]

    class Flaky(AbstractFileSystem):
        def info(self, path, **_):
            return {"name": path, "size": len(content), "type": "file", "mtime": next(versions)}

        def _open(self, path, mode="rb", block_size=None, **_):
            return File(self, path, mode, block_size)

    fsspec.register_implementation(f"flaky{max_side}", Flaky, clobber=True)
    monkeypatch.setattr("keras_buckets.sources.remote._RETRY_PAUSES", (0, 0))
    table = kb.build_index([f"flaky{max_side}://bucket/a.pdf"]).iloc[[1]]

    def read(*failing):
        requests.clear()
        faults.clear()
        faults.update(failing)
        return load(table, max_side=max_side)[0]

    expected = read()
    for request in range(1, len(requests) + 1):
        np.testing.assert_array_equal(read(request), expected)
    with pytest.raises(kb.ImageError, match="the connection was reset"):
        read(*range(3, 1000))


def test_bytes_before_the_header(tmp_path):
    data = scanned(tmp_path / "a.pdf").read_bytes()
    (tmp_path / "b.pdf").write_bytes(b"\xef\xbb\xbf" + data)
    (tmp_path / "c.pdf").write_bytes(b"A banner\n" * 100 + data)
    (tmp_path / "notes.txt").write_text("A PDF begins with %PDF-1.7 and a comment.")
    with tarfile.open(tmp_path / "all.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(tmp_path / "a.pdf", "a.pdf")
    with pytest.warns(kb.BucketsWarning, match=r"Passed over 1 file.*\n.*all\.tar"):
        table = kb.build_index(tmp_path)
    pages = load(table)
    assert len(pages) == 6 and np.array_equal(pages[1], pages[3]) and np.array_equal(pages[1], pages[5])
