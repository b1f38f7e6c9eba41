"""Files as scanners and cameras write them: unusual JPEG, deep colour, oblong pixels and broken metadata."""

import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from helpers import load, noise, print_like
from PIL import Image

import keras_buckets as kb

PICTURE = cv2.resize(noise(4, 6, 3), (48, 32))
POOLS = [{"workers": 0}, {"workers": 1, "use_multiprocessing": False}]  # They take different PNG decoders.


def encoded(kind, mode="RGB", **options):
    out = io.BytesIO()
    Image.fromarray(PICTURE).convert(mode).save(out, kind, **options)
    return out.getvalue()


def loaded(folder, data, **options):
    (folder / "image").write_bytes(data)
    return load([folder / "image"], **options)[0]


def chunk(name, data, checksum=None):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", checksum or zlib.crc32(name + data))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("width", [1, 7, 8, 9, 203])
def test_one_bit_png(tmp_path, width, pool):
    page = noise(37, width) > 127
    Image.fromarray(page).save(tmp_path / "a.png")
    np.testing.assert_array_equal(load(tmp_path, color_mode="grayscale", **pool)[0][:, :, 0], page * 255)


@pytest.mark.parametrize("stated", [0, 65535])
def test_a_jpeg_whose_height_follows_its_pixels(tmp_path, stated):
    plain = encoded("JPEG")
    data = bytearray(plain[:-2] + b"\xff\xdc\0\4\0\x20\xff\xd9")
    struct.pack_into(">H", data, data.index(b"\xff\xc0") + 5, stated)
    np.testing.assert_array_equal(loaded(tmp_path, data), Image.open(io.BytesIO(plain)))
    np.testing.assert_array_equal(loaded(tmp_path, data, max_side=20), loaded(tmp_path, plain, max_side=20))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, mode, progressive):
    data = encoded("JPEG", mode, progressive=progressive)
    np.testing.assert_array_equal(loaded(tmp_path, data[:-2]), Image.open(io.BytesIO(data)).convert("RGB"))
    for end in (len(data) - 12, data.rindex(b"\xff\xda"), data.rindex(b"\xff\xc4")):
        with pytest.raises(kb.ImageError):
            loaded(tmp_path, data[:end])


@pytest.mark.parametrize("interpolation", ["fast", "bilinear"])
@pytest.mark.parametrize(("bits", "lossless"), [(8, True), (12, True), (16, True), (12, False)])
@pytest.mark.parametrize("channels", [1, 3])
def test_lossless_and_deep_jpeg(tmp_path, bits, lossless, channels, interpolation):
    values = np.rint(PICTURE[:, :, :channels] / 255 * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)
    quality = {"lossless": True} if lossless else {"level": 100, "subsampling": "444"}
    data = imagecodecs.jpeg8_encode(values, bitspersample=bits, **quality)
    error = loaded(tmp_path, data, dtype="uint16") / 65535 - values / (2**bits - 1)
    assert np.abs(error).max() < (1 / 65535 if lossless else 0.002)
    small = loaded(tmp_path, data, max_side=12, interpolation=interpolation)
    assert small.shape == (8, 12, 3) and small.mean() == pytest.approx(PICTURE[:, :, :channels].mean(), abs=2)


def test_hierarchical_jpeg_is_refused_by_name(tmp_path):
    with pytest.raises(kb.ImageError, match="hierarchical JPEG"):
        loaded(tmp_path, encoded("JPEG").replace(b"\xff\xc0", b"\xff\xc5"))


def test_real_jpeg_variants(data):
    for image in load(data / "failing" / "jpeg-variants") + load(data / "failing" / "jpeg-variants", max_side=32):
        assert image.mean() == pytest.approx(127.5, abs=1)
    assert load([data / "failing" / "adf_bytes_scan.jpg"])[0].shape == (2322, 1654, 3)


def heif(values, bits):
    out = io.BytesIO()
    image = pillow_heif.from_bytes(f"RGB;{bits}", values.shape[1::-1], values.tobytes())
    image.save(out, quality=-1, chroma=444, matrix_coefficients=0)
    return out.getvalue()


@pytest.mark.parametrize(
    ("bits", "encode"),
    [
        (16, lambda values, _: b"P6\n# a comment 255\n48 32\n65535\n" + values.astype(">u2").tobytes()),
        (10, lambda values, _: b"P6 48 32 1023\n" + values.astype(">u2").tobytes()),
        (12, lambda values, _: b"P3 48 32 4095\n" + " ".join(map(str, values.ravel())).encode() + b"\n"),
        (16, lambda values, _: imagecodecs.jpeg2k_encode(values, reversible=True)),
        (12, lambda values, bits: imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=bits)),
        (10, lambda values, bits: imagecodecs.avif_encode(values, level=100, bitspersample=bits)),
        (12, lambda values, bits: imagecodecs.avif_encode(values, level=100, bitspersample=bits)),
        (10, heif),
    ],
)
def test_deep_colour_keeps_every_bit(tmp_path, bits, encode):
    values = noise(32, 48, 3, dtype=np.uint16) >> 16 - bits
    data = encode(values, bits)
    np.testing.assert_array_equal(np.rint(loaded(tmp_path, data, dtype="uint16") / 65535 * (2**bits - 1)), values)
    assert np.abs(loaded(tmp_path, data) - values / (2**bits - 1) * 255).max() < 1.5


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg", ".bmp"])
def test_only_a_tiff_is_stretched_by_its_resolution_as_in_a_viewer(tmp_path, suffix):
    page = Image.fromarray(print_like(55, 86)).convert("L")
    page.save(tmp_path / f"fine{suffix}", dpi=(204, 196))
    page.save(tmp_path / f"fax{suffix}", dpi=(204, 98))
    assert kb.build_index(tmp_path)["wxh"].tolist() == ["86x114" if suffix == ".tif" else "86x55", "86x55"]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("mode", ["1", "RGB", "RGBA", "P"])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(3_000_000))),
        chunk(b"zTXt", b"note\0\7not deflate"),
        chunk(b"tEXt", b"note\0wrong checksum", checksum=1),
        chunk(b"eXIf", b"II*\0\xff\xff\xff\x7f"),
        chunk(b"pHYs", b"\0"),
    ],
    ids=range(5),
)
def test_a_fault_in_png_metadata_does_no_harm(tmp_path, mode, extra, pool):
    data = encoded("PNG", mode)
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    np.testing.assert_array_equal(loaded(tmp_path, data[:33] + extra + data[33:], **pool), expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE1, b"Exif\0\0MM\0*\0"), (0xE2, b"ICC_PROFILE\0\7"), (0xE2, b"MPF\0II"), (0xED, b"Photoshop 3.0\08BIM")],
)
def test_a_fault_in_jpeg_metadata_does_no_harm(tmp_path, mode, marker, body):
    data = encoded("JPEG", mode)
    broken = data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]
    np.testing.assert_array_equal(loaded(tmp_path, broken), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_broken_exif_is_passed_over(tmp_path, kind):
    tags = Image.Exif()
    tags[271] = "maker"
    data = encoded(kind, exif=tags)
    at = data.index(b"MM\0*") + 4
    broken = data[:at] + b"\x7f\xff\xff\xff" + data[at + 4 :]
    np.testing.assert_array_equal(loaded(tmp_path, broken), loaded(tmp_path, data))


def test_a_stale_xmp_orientation_does_not_turn_an_avif(tmp_path):
    assert loaded(tmp_path, encoded("AVIF", xmp=b'<x tiff:Orientation="6"/>')).shape == (32, 48, 3)


def test_a_broken_tiff_tag_does_no_harm(tmp_path):
    data = encoded("TIFF", description="a long description", dpi=(300, 300))
    for tag in (struct.pack("<HH", 270, 2), struct.pack("<HH", 282, 5)):
        at = data.index(tag) + 8
        data = data[:at] + b"\xff\xff\xff\x7f" + data[at + 4 :]
    np.testing.assert_array_equal(loaded(tmp_path, data), PICTURE)
