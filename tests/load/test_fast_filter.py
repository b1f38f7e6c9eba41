"""The default filter: close to Pillow's bilinear, without a shift, and the same from files, cache and pack."""

import json
import tracemalloc

import numpy as np
import pytest
from helpers import epoch_bytes, load, noise, noisy, print_like, psnr, sequence
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb

RATIOS = [1.02, 1.2, 1.5, 1.81, 2, 2.1, 2.5, 2.99, 3.02, 3.22, 4, 5, 6.1, 8, 12.3, 25, 70]


def worst(paths, ratios):
    found = []
    for path in paths:
        page, table = Image.open(path).convert("L"), kb.build_index([path])
        for ratio in ratios:
            (small,) = load(table, color_mode="grayscale", max_side=round(max(page.size) / ratio))
            found.append((psnr(small, page.resize(small.shape[1::-1], Image.BILINEAR)), ratio, path.name))
    return min(found)


def test_drawn_pages_are_close_to_bilinear_at_every_ratio(tmp_path):
    Image.fromarray(print_like(1101, 853)).save(tmp_path / "a.png")
    Image.fromarray(print_like(700, 1210, seed=1)).save(tmp_path / "b.tif", compression="group4")
    assert worst(sorted(tmp_path.iterdir()), RATIOS)[0] >= 29


def test_real_pages_are_close_to_bilinear_at_every_ratio(data):
    hardest = [
        data / "scans" / "leptonica" / name for name in ("tribune-page-4x.png", "words.44.tif", "scots-frag.tif")
    ]
    assert worst([*hardest, *sorted((data / "scans" / "unlv").iterdir())[::70]], RATIOS)[0] >= 29


@given(
    size=st.tuples(st.integers(200, 700), st.integers(200, 700)),
    ratio=st.floats(1.01, 9),
    suffix=st.sampled_from([".png", ".jpg"]),
    orientation=st.integers(1, 8),
    dtype=st.sampled_from(["uint8", "uint16"]),
)
def test_the_picture_does_not_shift(tmp_path_factory, size, ratio, suffix, orientation, dtype):
    def centre(image):
        weights, places = image[:, :, 0].astype(float), np.indices(image.shape[:2]) + 0.5
        return (places * weights).sum(axis=(1, 2)) / weights.sum() / image.shape[:2]

    rows, columns = np.indices(size)
    spot = 255 * np.exp(-((rows - 0.7 * size[0]) ** 2 + (columns - 0.72 * size[1]) ** 2) / 400)
    path, tags = tmp_path_factory.getbasetemp() / f"spot{suffix}", Image.Exif()
    tags[274] = orientation
    Image.fromarray(np.rint(spot).astype(np.uint8)).save(path, exif=tags, quality=100)
    (full,), (small,) = load([path]), load([path], max_side=round(max(size) / ratio), dtype=dtype)
    assert np.abs((centre(small) - centre(full)) * small.shape[:2]).max() < 0.06


def test_colours_hidden_by_alpha_do_not_bleed(tmp_path):
    pixels = np.zeros((90, 90, 4), np.uint8)
    pixels[:, :44], pixels[:, 44:] = (255, 0, 0, 255), (0, 255, 0, 0)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (small,) = load(tmp_path, color_mode="rgba", max_side=25)
    assert not small[small[:, :, 3] > 0][:, 1].any()


@pytest.mark.parametrize("mode", ["grayscale", "rgb", "rgba"])
def test_files_cache_and_pack_agree(tmp_path, mode):
    page = Image.fromarray(print_like(333, 250))
    for name in ("a.png", "b.pdf", "c.tif"):
        page.save(tmp_path / name, resolution=200, compression="group4")
    Image.fromarray(noise(301, 203, 3)).save(tmp_path / "d.jpg")
    table, options = kb.build_index(tmp_path).assign(label=range(4)), {"color_mode": mode, "max_side": 70}
    kb.build_pack(table, tmp_path / "a.pack", **options)
    expected = epoch_bytes(sequence(table, **options), 1)
    for how in (
        {"pack": tmp_path / "a.pack"},
        {"cache": "1MB"},
        {"workers": 1, "use_multiprocessing": True},
        {"workers": 2},
    ):
        with sequence(table, **options, **how) as seq:
            epoch_bytes(seq)
            assert epoch_bytes(seq, 1) == expected


def test_the_filter_is_resolved_once_and_carried(tmp_path):
    table = noisy(tmp_path / "images", [(60, 80)] * 2)
    kb.build_pack(table, tmp_path / "a.pack", color_mode="grayscale", max_side=30, interpolation="lanczos")
    plain, packed = sequence(table, max_side=30), sequence(table, max_side=30, pack=tmp_path / "a.pack")
    assert [seq.get_config()["options"]["interpolation"] for seq in (plain, packed)] == ["fast", "lanczos"]
    config = json.loads(json.dumps(packed.get_config()))
    expected = epoch_bytes(sequence(table, max_side=30, interpolation="lanczos", shuffle=False))
    for twin in (
        packed.like(table),
        packed.like(table, interpolation=None),
        kb.BucketSequence.from_config(config, table),
    ):
        assert epoch_bytes(twin) == expected != epoch_bytes(plain.like(table))
    dataset = kb.ImageDataset(table, color_mode="grayscale", max_side=30, interpolation="lanczos")
    assert dataset[1][0].tobytes() == packed.like(table)[0][0][1].tobytes()
    with pytest.raises(kb.PackError, match="interpolation='lanczos', not interpolation='fast'"):
        plain.like(table, pack=tmp_path / "a.pack")


@pytest.mark.parametrize("interpolation", ["fast", "nearest", "bilinear"])
def test_a_thin_strip_is_cut_before_it_is_enlarged(tmp_path, interpolation):
    strip = np.zeros((2, 1500, 3), np.uint8)
    strip[:, 750:] = 200
    Image.fromarray(strip).save(tmp_path / "a.png")
    tracemalloc.start()
    (found,) = load(tmp_path, shapes=[(384, 384)], shape_mode="resize", interpolation=interpolation)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and not found[:, :90].any() and (found[:, -90:] == 200).all()
    assert found.mean() == pytest.approx(100, abs=1)
