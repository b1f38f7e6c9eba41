"""TIFF layouts, against the pixels that were written and against readers that the package does not use for them."""

import itertools
import struct

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import load, noise, print_like
from PIL import Image

import keras_buckets as kb

CONTAINERS = [
    {"byteorder": order, "bigtiff": big, "compression": compression, **tiles}
    for order, big, (compression, tiles) in itertools.product(
        "<>", (False, True), [(None, {}), ("lzw", {"rowsperstrip": 5}), ("zstd", {"tile": (16, 16)})]
    )
]


def write(path, samples, photometric, *, planar=False, **options):
    if samples.shape[2] == 1:
        samples, planar = samples[:, :, 0], None
    layout = {None: None, False: "contig", True: "separate"}[planar]
    data = np.moveaxis(samples, 2, 0) if planar else samples
    tifffile.imwrite(path, data, photometric=photometric, planarconfig=layout, metadata=None, **options)
    return path


def patch_tag(path, tag, value):
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags[tag].overwrite(value)


@pytest.mark.parametrize("model", ["minisblack", "miniswhite", "rgb", "separated"])
@pytest.mark.parametrize("alpha", [None, "unassalpha", "assocalpha"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_model_alpha_and_container(tmp_path, model, alpha, dtype):
    white = np.iinfo(dtype).max
    values = noise(19, 21, {"rgb": 3, "separated": 4}.get(model, 1), dtype=dtype) / white
    opacity = np.ones((19, 21, 1)) if alpha is None else 0.5 + noise(19, 21, 1, seed=1) / 510
    stored = values * opacity if alpha == "assocalpha" else values
    samples = np.rint((stored if alpha is None else np.dstack([stored, opacity])) * white).astype(dtype)
    if model == "separated":
        values = (1 - values[:, :, :3]) * (1 - values[:, :, 3:])
    expected = np.dstack([np.broadcast_to(1 - values if model == "miniswhite" else values, (19, 21, 3)), opacity])
    extra = {} if alpha is None else {"extrasamples": [alpha]}
    paths = [
        write(tmp_path / f"{number}{planar}.tif", samples, model, planar=planar, **extra, **container)
        for number, container in enumerate(CONTAINERS)
        for planar in (False, True)
    ]
    for found in load(paths, color_mode="rgba", dtype="uint16"):
        assert np.abs(found / 65535 - expected).max() < (5 if alpha == "assocalpha" else 1.01) / white
    on_white = expected[:, :, :3] * opacity + 1 - opacity
    assert max(np.abs(found - on_white * 255).max() for found in load(paths)) < 4


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 10, 12, 14, 20, 24, 28, 32])
@pytest.mark.parametrize(("model", "channels"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("order", "<>")
def test_any_depth_fills_the_scale(tmp_path, bits, model, channels, order):
    values = np.random.default_rng(0).integers(2**bits, size=(5, 7, channels))
    flags = values.reshape(5, -1, 1) >> np.arange(bits)[::-1] & 1
    body = np.packbits(flags.reshape(5, -1).astype(np.uint8), axis=1).tobytes()
    if order == "<" and bits in (24, 32):
        body = np.frombuffer(body, np.uint8).reshape(-1, bits // 8)[:, ::-1].tobytes()
    tags = {256: 7, 257: 5, 258: bits, 259: 1, 262: model, 273: 8, 277: channels, 278: 5, 279: len(body)}
    entries = b"".join(struct.pack(order + "HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(body))
    (tmp_path / "a.tif").write_bytes(start + body + struct.pack(order + "H", len(tags)) + entries + bytes(4))
    (found,) = load(tmp_path, dtype="uint16")
    assert np.abs(found / 65535 - values / (2**bits - 1)).max() < (1 / 500 if bits < 8 else 1 / 65535)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_a_colour_map_of_8_or_16_bits(tmp_path, scale):
    colours, indices = noise(256, 3), noise(9, 11, 1, seed=1)
    write(tmp_path / "a.tif", indices, "palette", colormap=colours.T.astype(np.uint16) * scale)
    np.testing.assert_array_equal(load(tmp_path)[0], colours[indices[:, :, 0]])
    np.testing.assert_array_equal(load(tmp_path, dtype="uint16")[0], colours[indices[:, :, 0]] * np.uint16(257))


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt", "packbits", None])
@pytest.mark.parametrize("tags", [{}, {266: 2}, {292: 1}, {278: 7}, {262: 0}])
def test_black_and_white_codings(tmp_path, compression, tags):
    pages = [Image.fromarray(print_like(61, 83 + page, seed=page)) for page in range(3)]
    pages[0].save(tmp_path / "a.tif", compression=compression, tiffinfo=tags, save_all=True, append_images=pages[1:])
    _, expected = cv2.imreadmulti(str(tmp_path / "a.tif"), flags=cv2.IMREAD_GRAYSCALE)
    for found, page in zip(load(tmp_path, color_mode="grayscale"), expected, strict=True):
        np.testing.assert_array_equal(found[:, :, 0], page)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["YCbCr", "LAB", "CMYK", "PA"])
def test_what_pillow_writes_reads_as_in_pillow(tmp_path, mode, compression):
    image = Image.fromarray(cv2.resize(noise(4, 5, 3), (50, 40))).convert(mode)
    for tag in range(1, 9):
        packing = "tiff_lzw" if (mode, compression) == ("PA", "jpeg") else compression
        image.save(tmp_path / f"{tag}.tif", compression=packing, tiffinfo={274: tag})
    for found, path in zip(load(tmp_path), sorted(tmp_path.iterdir()), strict=True):
        with open(path, "rb") as file:
            np.testing.assert_array_equal(found, Image.open(file).convert("RGB"))


def test_log_luminance_goes_through_libtiff(tmp_path):
    light = np.broadcast_to(np.linspace(0.05, 0.9, 20, dtype=np.float32)[None, :, None], (8, 20, 3)).copy()
    cv2.imwrite(str(tmp_path / "a.tif"), light, [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_SGILOG])
    (found,) = load(tmp_path, color_mode="grayscale")
    assert np.abs(found[4, :, 0] - 256 * np.sqrt(light[4, :, 1])).max() < 8


@pytest.mark.parametrize(
    ("samples", "options", "tag", "words"),
    [
        (np.ones((4, 4, 1), np.complex64), {}, None, "complex"),
        (noise(4, 4, 1), {}, (259, 60001), "compression, number 60001"),
        (noise(4, 4, 1), {}, (262, 10), "colour model, ITULAB"),
    ],
)
def test_what_stays_unread_is_refused_by_name(tmp_path, samples, options, tag, words):
    write(tmp_path / "a.tif", samples, "minisblack", **options)
    if tag:
        patch_tag(tmp_path / "a.tif", *tag)
    with pytest.raises(kb.ImageError, match=rf"a\.tif.*{words}") as caught:
        load(tmp_path)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("fault", ["cut", "strip missing"])
def test_missing_strips_are_never_filled_in(tmp_path, compression, fault):
    path = write(tmp_path / "a.tif", noise(40, 30, 1), "minisblack", compression=compression, rowsperstrip=8)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        with tifffile.TiffFile(path) as file:
            patch_tag(path, 273, (*file.pages.first.dataoffsets[:2], 0, *file.pages.first.dataoffsets[3:]))
    with pytest.raises(kb.ImageError, match=r"a\.tif"):
        load(tmp_path)


def test_a_raw_photo_gives_no_row_for_its_preview(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.dng") as writer:
        writer.write(noise(12, 16, 3), subfiletype=1, subifds=1)
        writer.write(noise(120, 160, dtype=np.uint16), photometric="cfa")
    Image.new("RGB", (160, 120)).save(tmp_path / "a.jpg")
    with pytest.warns(kb.BucketsWarning, match=r"a\.dng: a camera's raw file"):
        assert kb.build_index(tmp_path)["wxh"].tolist() == ["160x120"]


def test_a_mask_may_have_any_layout(tmp_path):
    Image.new("L", (7, 5)).save(tmp_path / "a.png")
    classes = noise(5, 7, 1, dtype=np.uint16)
    write(tmp_path / "mask.tif", classes, "minisblack", byteorder=">", bigtiff=True, compression="zstd")
    table = kb.build_index([tmp_path / "a.png"]).assign(label=str(tmp_path / "mask.tif"))
    np.testing.assert_array_equal(kb.BucketSequence(table, label_mode="segmentation")[0][1][0], classes[:, :, 0])


def test_real_files_that_other_readers_get_wrong(data):
    def first(name, page=0, **options):
        return load([data / "failing" / name], **options)[page]

    for name in ("BigTIFFMotorola", "flower-palette-16", "webp_lossless_rgba_alpha_fully_opaque"):
        expected = imagecodecs.tiff_decode((data / "failing" / f"{name}.tif").read_bytes(), asrgb=name[0] != "f")
        if name[0] == "f":
            expected = tifffile.TiffFile(data / "failing" / f"{name}.tif").pages.first.asrgb() >> 8
        np.testing.assert_array_equal(first(f"{name}.tif"), expected[:, :, :3])
    scan = data / "failing" / "scan-lzw-8bit-colormap.tiff"
    np.testing.assert_array_equal(first(scan.name), cv2.imread(str(scan), cv2.IMREAD_COLOR_RGB))
    deep = cv2.imread(str(data / "failing" / "flower-minisblack-12.tif"), cv2.IMREAD_UNCHANGED)
    assert np.abs(first("flower-minisblack-12.tif", dtype="uint16")[:, :, 0].astype(int) - deep).max() < 16
    assert np.abs(first("shapes_multi_color.tif", 3).astype(int) - first("shapes_multi_color.tif", 0)).mean() < 3
    old = first("grayscale-old-style-jpeg.tiff")
    assert old.shape == (600, 600, 3) and old.std() > 20
