"""A copy differs from its input in the turn alone. Other libraries than the package's decoders read it back."""

import io
import shutil
import struct

import imagecodecs
import numpy as np
import pikepdf
import pillow_heif
import pytest
import tifffile
from helpers import noise
from PIL import ExifTags, Image, ImageOps, ImageSequence, PngImagePlugin

import keras_buckets as kb

NOTE, PROFILE = "Case 4711", bytes(3144)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/" tiff:XResolution="200/1" tiff:YResolution="100/1">Case 4711</x:xmpmeta>'
TURNED_XMP = XMP.replace(b"XRes", b"ZRes").replace(b"YRes", b"XRes").replace(b"ZRes", b"YRes")
COLOUR = Image.fromarray(noise(6, 10, 3)).resize((80, 48), Image.BICUBIC)
DEEP = noise(37, 53, 3).astype(np.uint16) * 251


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def fixed(source, always):
    def run(angle=90):
        out = source.parent / f"out_{angle}"
        return out, kb.rotation.fix(source, out, always(angle)).set_index("filename")

    return run


def exif(orientation=1):
    tags = Image.Exif()
    tags.update({270: NOTE, 274: orientation, 282: 200, 283: 100})
    tags.get_ifd(ExifTags.IFD.Exif).update({40962: 80, 40963: 48, 36867: "2020:01:02 03:04:05"})
    return tags.tobytes()


def clockwise(image, angle=90):
    return np.rot90(np.asarray(image), -angle // 90)


def test_metadata_is_kept_and_what_describes_the_layout_is_turned(source, fixed):
    text, common = PngImagePlugin.PngInfo(), {"exif": exif(), "icc_profile": PROFILE}
    text.add_text("Comment", NOTE, zip=True)
    text.add_itxt("XML:com.adobe.xmp", XMP)
    text.add(b"prIv", b"an unknown chunk")
    COLOUR.save(source / "a.png", pnginfo=text, dpi=(200, 100), **common)
    COLOUR.save(source / "whole.jpg", xmp=XMP, comment=NOTE, dpi=(200, 100), progressive=True, **common)
    COLOUR.crop((0, 0, 77, 45)).save(source / "odd.jpg", xmp=XMP, comment=NOTE, dpi=(200, 100), quality=91, **common)
    COLOUR.save(source / "lossless.webp", xmp=XMP, lossless=True, **common)
    COLOUR.save(source / "lossy.webp", xmp=XMP, **common)
    COLOUR.save(
        source / "a.tif",
        tiffinfo={
            **Image.open(source / "a.png").getexif(),
            700: XMP,
            34665: {40962: 80, 40963: 48, 36867: "2020:01:02 03:04:05"},
        },
        icc_profile=PROFILE,
    )
    for name in ("a.png", "whole.jpg", "odd.jpg"):
        with (source / name).open("ab") as file:
            file.write(b"bytes after the end")
    out, table = fixed()
    assert set(table["action"]) == {"turned"}
    for name in table.index:
        before, after = Image.open(source / name), Image.open(out / name)
        tags, more = after.getexif(), after.getexif().get_ifd(ExifTags.IFD.Exif)
        assert (tags[270], tags[282], tags[283], more[40962], more[40963]) == (NOTE, 100, 200, 48, 80), name
        assert after.info["icc_profile"] == PROFILE and after.info["xmp"] == TURNED_XMP and 36867 in more
        assert all(after.info.get(key) == before.info.get(key) for key in ("comment", "Comment", "progressive"))
        assert after.info.get("dpi", ()) == before.info.get("dpi", ())[::-1]
        assert np.abs(clockwise(before) - np.asarray(after, int)).max() <= {"whole.jpg": 4, "odd.jpg": 40}.get(name, 0)
        assert (out / name).read_bytes().endswith(b"the end") == (source / name).read_bytes().endswith(b"the end")
    assert b"an unknown chunk" in (out / "a.png").read_bytes()
    assert Image.open(out / "odd.jpg").quantization == Image.open(source / "odd.jpg").quantization
    assert "encoded again" in table["note"]["odd.jpg"] and "without loss" in table["note"]["lossy.webp"]
    assert "without loss" not in table["note"]["lossless.webp"]


def test_four_lossless_turns_give_the_same_jpeg_pixels(source, always):
    pytest.importorskip("turbojpeg")
    COLOUR.save(source / "a.jpg", quality=40)
    folder, model = source, always(90)
    for number in range(4):
        table = kb.rotation.fix(folder, folder := source.parent / str(number), model)
        assert table["action"].tolist() == ["turned"] and "encoded again" not in table["note"][0]
    assert np.array_equal(Image.open(folder / "a.jpg"), Image.open(source / "a.jpg"))


def test_the_thumbnail_of_a_jpeg_is_turned_too(source, fixed):
    COLOUR.resize((40, 24)).save(thumbnail := io.BytesIO(), "JPEG", quality=10)
    entries = [(513, 4, 1, 56), (514, 4, 1, thumbnail.tell())]
    block = b"II*\0" + struct.pack("<IHHHIIIH", 8, 1, 274, 3, 1, 1, 26, 2)
    block += b"".join(struct.pack("<HHII", *entry) for entry in entries) + bytes(4) + thumbnail.getvalue()
    COLOUR.save(source / "a.jpg", exif=b"Exif\0\0" + block)
    image = Image.open(fixed()[0] / "a.jpg")
    start, length = map(image.getexif().get_ifd(ExifTags.IFD.IFD1).get, (513, 514))
    assert np.asarray(Image.open(io.BytesIO(image.info["exif"][6 + start :][:length]))).shape == (40, 24, 3)


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_a_page_that_relies_on_its_orientation_tag_only_gets_another(source, fixed, angle):
    for orientation in range(2, 9):
        for suffix in ("jpg", "png", "webp", "tif"):
            COLOUR.crop((0, 0, 77, 45)).save(source / f"{orientation}.{suffix}", exif=exif(orientation))
    COLOUR.save(source / "two.jpg", "MPO", save_all=True, append_images=[COLOUR], exif=exif())
    out, table = fixed(angle)
    for name in table.index:
        before, after = ((folder / name).read_bytes() for folder in (source, out))
        shown = [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in (before, after)]
        assert np.array_equal(clockwise(shown[0], angle), shown[1]) and "orientation tag" in table["note"][name]
        assert sum(one != other for one, other in zip(before, after, strict=True)) <= 5  # With a PNG's checksum.


TIFFS = {
    "white is zero": (DEEP[..., 0], {"photometric": "miniswhite"}),
    "planes": (DEEP.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
    "big-endian": (DEEP, {"byteorder": ">", "compression": "lzw", "predictor": True}),
    "tiles": (DEEP, {"tile": (16, 32), "compression": "zlib", "predictor": True, "bigtiff": True}),
    "packbits": (noise(37, 53) > 128, {"compression": "packbits"}),
    "twelve bits": (DEEP[..., 0] >> 4, {"bitspersample": 12}),
    "palette": (noise(37, 53), {"colormap": noise(3, 256).astype(np.uint16) * 257, "compression": "zstd"}),
    "cmyk": (noise(37, 53, 4), {"photometric": "separated"}),
    "opacity": (noise(37, 53, 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
}


@pytest.mark.parametrize("angle", [90, 180])
def test_tiff_keeps_its_samples_and_all_its_tags(source, fixed, angle):
    for name, (values, settings) in TIFFS.items():
        private = [(65000, "s", 0, NOTE, True)]
        tifffile.imwrite(source / f"{name}.tif", values, description=NOTE, metadata=None, extratags=private, **settings)
    out, _ = fixed(angle)
    for name, (values, _) in TIFFS.items():
        with tifffile.TiffFile(source / f"{name}.tif") as before, tifffile.TiffFile(out / f"{name}.tif") as after:
            wanted = np.rot90(values, -angle // 90, (1, 2) if name == "planes" else (0, 1))
            assert np.array_equal(after.asarray(), wanted) and after.filehandle.size < 1.2 * before.filehandle.size + 99
            old, new = ({tag.code: str(tag.value) for tag in each.pages.first.tags} for each in (before, after))
            assert old.keys() == new.keys()
            assert {code for code in old if old[code] != new[code]} <= {256, 257, 273, 278, 279, 324, 325}, name
        if name not in ("twelve bits", "cmyk"):  # libtiff reads it too.
            assert np.array_equal(imagecodecs.imread(out / f"{name}.tif", codec="tiff"), wanted), name


def test_the_other_pages_of_a_tiff_keep_their_bytes(source, corner_model):
    page = Image.fromarray(noise(120, 80) // 8 + 220)
    page.paste(0, (0, 0, 40, 56))
    pages = [page, page.rotate(90, expand=True), page]
    kinds = {"jpeg": "RGB", "jpeg ycbcr": "YCbCr", "jpeg grey": "L", "group3": "1", "group4": "1", "tiff_ccitt": "1"}
    for name, mode in kinds.items():
        first, *others = (each.convert(mode) for each in pages)
        tags = {"group3": {292: 1, 266: 2}}.get(name, {})
        first.save(
            source / f"{name}.tif", compression=name.split()[0], save_all=True, append_images=others, tiffinfo=tags
        )
    table = kb.rotation.fix(source, "out", corner_model)
    assert table["action"].tolist() == ["upright", "turned", "upright"] * len(kinds)
    assert table["note"].str.contains("encoded again").tolist() == [False] * 6 + [False, True, False] * 3 + [False] * 3
    for path in source.iterdir():
        files = path, source.parent / "out" / path.name
        before, after = (
            [np.asarray(each.convert("L"), int) for each in ImageSequence.Iterator(Image.open(file))] for file in files
        )
        assert np.abs(clockwise(before[1]) - after[1]).mean() <= (6 if "jpeg" in path.name else 0), path.name
        with tifffile.TiffFile(path) as opened:
            for each in opened.pages[::2]:
                place = slice(each.dataoffsets[0], each.dataoffsets[-1] + each.databytecounts[-1])
                assert files[0].read_bytes()[place] == files[1].read_bytes()[place]
        assert np.array_equal(before[0], after[0]) and np.array_equal(before[2], after[2])


@pytest.mark.parametrize("compression", ["group4", "tiff_lzw"])
def test_tiff_pixels_that_need_more_room_and_more_strips_than_before(source, fixed, compression):
    page = Image.fromarray(np.tile(noise(400, 1) > 128, 900))  # Its rows compress far better than its columns.
    page.save(source / "rows.tif", compression=compression, strip_size=9000)
    page.rotate(90, expand=True).save(source / "columns.tif", compression=compression, strip_size=9000)
    out, table = fixed()
    assert all(np.array_equal(Image.open(out / name), clockwise(Image.open(source / name))) for name in table.index)


def test_previews_in_a_tiff_are_turned_with_their_page(source, fixed):
    with tifffile.TiffWriter(source / "a.tif") as file:
        file.write(noise(40, 60), subifds=1, metadata=None)
        file.write(noise(20, 30), subfiletype=1, metadata=None)
        file.write(noise(10, 15), subfiletype=1, metadata=None)
    with tifffile.TiffFile(fixed()[0] / "a.tif") as file:
        shapes = [each.asarray().shape for each in (file.pages[0], file.pages[0].pages[0], file.pages[1])]
    assert shapes == [(60, 40), (30, 20), (15, 10)]


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_the_other_formats_keep_their_values(source, fixed, angle):
    odd = Image.fromarray(noise(37, 53, 3))
    for mode in ("1", "L", "P", "RGB", "RGBA"):
        odd.convert(mode).save(source / f"{mode}.bmp", dpi=(200, 100))
    odd.quantize(9).save(source / "a.gif", comment=NOTE, transparency=3)
    odd.quantize(9).save(source / "four bits.png", bits=4, transparency=3)
    odd.convert("1").save(source / "a.pbm")
    odd.save(source / "a.jp2", comment=NOTE)
    odd.save(source / "a.j2k")
    odd.convert("RGBA").rotate(9).save(source / "opacity.webp", lossless=True, exact=True)
    COLOUR.convert("RGBA").rotate(9).save(source / "a.avif", xmp=XMP, subsampling="4:4:4")
    COLOUR.save(source / "mirrored.avif", exif=exif(2), subsampling="4:4:4")
    (source / "text.pgm").write_text(f"P2\n# {NOTE}\n3 2\n15\n0 1 2\n13 14 15\n")
    (source / "deep.ppm").write_bytes(b"P6 53 37 65535\n" + DEEP.astype(">u2").tobytes())
    (source / "deep.jp2").write_bytes(imagecodecs.jpeg2k_encode(DEEP, codecformat="jp2"))
    (source / "deep.png").write_bytes(imagecodecs.png_encode(DEEP))
    pillow_heif.from_pillow(COLOUR).save(source / "a.heic", chroma=444, xmp=XMP)
    np.save(source / "a.npy", np.asarray(odd))
    out, table = fixed(angle)
    assert set(table["action"]) == {"turned"}

    def values(path):
        if path.stem == "deep":
            return (
                np.frombuffer(path.read_bytes()[-DEEP.nbytes :], ">u2")
                if path.suffix == ".ppm"
                else imagecodecs.imread(path)
            )
        return {".npy": np.load, ".heic": pillow_heif.open_heif}.get(
            path.suffix, lambda path: ImageOps.exif_transpose(Image.open(path))
        )(path)

    for name in table.index:
        before, after = values(source / name), values(out / name)
        wanted = clockwise(DEEP if name.startswith("deep") else before, angle)
        assert np.array_equal(np.ravel(after), wanted.ravel()) and getattr(after, "mode", 0) == getattr(
            before, "mode", 0
        ), name
        assert (NOTE.encode() in (out / name).read_bytes()) == (NOTE.encode() in (source / name).read_bytes())
    assert Image.open(out / "a.gif").info["transparency"] == Image.open(source / "a.gif").info["transparency"]
    assert np.round(Image.open(out / "L.bmp").info["dpi"]).tolist() == ([200, 100] if angle == 180 else [100, 200])


def signed_pdf(path, *, certified=False, **settings):
    COLOUR.save(path, save_all=True, append_images=[COLOUR])
    with pikepdf.open(path, allow_overwriting_input=True) as document:
        signature = document.make_indirect(pikepdf.Dictionary(ByteRange=[0, 10, 20, 10], Contents=b"0" * 64))
        field = document.make_indirect(pikepdf.Dictionary(FT=pikepdf.Name.Sig, T="Signature", V=signature))
        document.Root.AcroForm = pikepdf.Dictionary(Fields=[field], SigFlags=3)
        if certified:
            document.Root.Perms = pikepdf.Dictionary(DocMDP=signature)
        document.save(**settings)


def test_a_pdf_gets_a_short_appended_update(source, fixed):
    signed_pdf(source / "signed.pdf")
    signed_pdf(source / "streams.pdf", object_stream_mode=pikepdf.ObjectStreamMode.generate, linearize=True)
    for name, encryption in (("inherited.pdf", None), ("encrypted.pdf", pikepdf.Encryption(owner="clerk", user=""))):
        document = pikepdf.new()
        document.add_blank_page(page_size=(40, 60))
        document.Root.Pages.Rotate = 270
        with document.open_metadata() as metadata:
            metadata["dc:title"] = NOTE
        document.save(source / name, encryption=encryption)
    out, table = fixed(180)
    assert set(table["action"]) == {"turned"}
    for name in ("signed.pdf", "streams.pdf", "inherited.pdf", "encrypted.pdf"):
        with pikepdf.open(source / name) as before, pikepdf.open(out / name, attempt_recovery=False) as after:
            assert {page.obj.Rotate for page in after.pages} == {180 if name.startswith("s") else 90}
            assert not after.check_pdf_syntax()
            assert dict(after.docinfo) == dict(before.docinfo) and after.is_encrypted == before.is_encrypted
            assert name.startswith("s") or after.Root.Metadata.read_bytes() == before.Root.Metadata.read_bytes()
        old, new = (source / name).read_bytes(), (out / name).read_bytes()
        assert name == "encrypted.pdf" or (new.startswith(old) and len(new) < len(old) + 1200)


def test_what_cannot_be_turned_without_harm_is_copied_with_the_reason(source, fixed):
    for suffix in ("gif", "png", "webp", "avif"):
        COLOUR.save(source / f"animation.{suffix}", save_all=True, append_images=[COLOUR.rotate(180)])
    signed_pdf(source / "certified.pdf", certified=True)
    signed_pdf(source / "signed.pdf", encryption=pikepdf.Encryption(owner="clerk", user=""))
    tifffile.imwrite(source / "map.tif", noise(9, 9), extratags=[(33550, "d", 3, (1, 1, 0), True)])
    tifffile.imwrite(source / "compression.tif", noise(16, 16, 3), compression="webp")
    (source / "lossless.jpg").write_bytes(imagecodecs.jpeg8_encode(noise(9, 9), lossless=True))
    COLOUR.save(source / "further pictures.jpg", "MPO", save_all=True, append_images=[COLOUR])
    out, table = fixed()
    assert set(table["action"]) == {"failed"}
    for name, error in table["error"].items():
        assert name.partition(".")[0] in error and (out / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.filterwarnings("ignore")
def test_the_sample_files_of_every_format(data, source, fixed):
    for folder in (data / "formats").iterdir():
        shutil.copytree(folder, source / folder.name)
    out, table = fixed(270)
    failed = set(table.index[table["action"] == "failed"])
    assert {name.partition("/")[2] for name in failed} == {
        *("pal4rle.bmp", "pal8rle.bmp", "pal8os2.bmp", "rgb32bf.bmp", "chi.gif", "iss634.webp", "sugarshack.mpo"),
        "old-style-jpeg-compression.tif",
    }
    for name in sorted(set(table.index) - failed):
        if name.split("/")[0] in ("pngsuite", "bmp", "gif") or ("g4" in name and "multi" not in name):
            before, after = (
                ImageOps.exif_transpose(Image.open(io.BytesIO((each / name).read_bytes()))) for each in (source, out)
            )
            assert np.array_equal(clockwise(before, 270), after) and before.getpalette() == after.getpalette(), name
