"""`height`, `min_side`, `area`, `scales`, `crop` and `align`, and aspect buckets."""

import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import epoch_bytes, load, noisy, painted, psnr, sequence
from PIL import Image

import keras_buckets as kb

SDXL = [(1024, 1024), (896, 1152), (832, 1216), (768, 1344), (640, 1536)]
SDXL += [shape[::-1] for shape in SDXL[1:]]


def of_sizes(sizes):
    """An index of files that need not exist, since only the plan is asked."""
    heights, widths = np.transpose(sizes)
    wxh = [f"{width}x{height}" for height, width in sizes]
    return pd.DataFrame({"filename": "none.png", "height": heights, "width": widths, "wxh": wxh, "label": 0})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"height": 20}, [(20, 40), (20, 10), (20, 20)]),
        ({"min_side": 20}, [(20, 40), (40, 20), (20, 20)]),
        ({"area": 800}, [(20, 40), (40, 20), (28, 28)]),
        ({"min_side": 20, "max_side": 30}, [(15, 30), (30, 15), (20, 20)]),
        ({"height": 20, "max_side": 30}, [(15, 30), (20, 10), (20, 20)]),
    ],
)
def test_a_rule_keeps_the_aspect_and_may_enlarge(tmp_path, options, expected):
    table = noisy(tmp_path, [(40, 80), (100, 50), (5, 5)])
    images = load(table, interpolation="bilinear", **options)
    assert [image.shape[:2] for image in images] == expected
    for image, name in zip(images, table["filename"], strict=True):
        twice = "height" in options and image.shape[0] > image.shape[1]  # It is stored wide enough to be turned.
        assert psnr(image, Image.open(name).resize(image.shape[1::-1], Image.BILINEAR)) > (33 if twice else 99)


def test_height_is_that_of_the_turned_image(tmp_path):
    images = load(kb.add_rotations(noisy(tmp_path, [(40, 80)])), height=20)
    assert [image.shape[:2] for image in images] == [(20, 40), (20, 10)] * 2


@pytest.mark.parametrize("rule", [{"height": 24}, {"min_side": 24}, {"area": 900, "max_side": 40}])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_files_cache_and_pack_agree(tmp_path, rule, suffix):
    table = kb.add_rotations(noisy(tmp_path, [(140, 200), (90, 50), (10, 12)], suffix))
    kb.build_pack(table, tmp_path / "a.pack", **rule)
    options = {"label_mode": None, "max_shapes": 2, "workers": 0, **rule}
    expected = epoch_bytes(kb.BucketLoader(table, **options))
    cached = kb.BucketLoader(table, cache="1MB", **options)
    assert epoch_bytes(cached) == epoch_bytes(cached) == expected
    assert epoch_bytes(kb.BucketLoader(table, pack=tmp_path / "a.pack", **options)) == expected
    with pytest.raises(kb.PackError, match=next(iter(rule))):
        kb.BucketLoader(table, pack=tmp_path / "a.pack", max_side=rule.get("max_side"))


def test_scales_are_the_same_on_all_ranks_and_share_an_epoch(tmp_path):
    table = painted(tmp_path, [(16, 32)] * 24)
    ranks = [sequence(table, batch_size=2, scales=(0.5, 0.75, 1), rank=rank, world_size=2) for rank in (0, 1)]
    epochs = []
    for epoch in range(3):
        for seq in ranks:
            seq.set_epoch(epoch)
        first, second = ([batch[0].shape[1:3] for batch in seq] for seq in ranks)
        assert first == second and sorted(first) == [(8, 16)] * 2 + [(12, 24)] * 2 + [(16, 32)] * 2
        epochs.append(tuple(first))
    assert len(set(epochs)) > 1 and ranks[0].summary().compiled_shapes == 3


def test_the_pixel_budget_holds_at_the_largest_scale(tmp_path):
    seq = sequence(painted(tmp_path, [(10, 10)] * 12), height=20, scales=(0.5, 2), pixels_per_batch=3200)
    assert {batch[0].shape[:3] for batch in seq} == {(2, 10, 10), (2, 40, 40)}


def test_a_crop_is_a_window_that_is_new_in_each_epoch(tmp_path):
    rows, columns = np.indices((20, 30), np.uint8)
    Image.fromarray(np.dstack([rows, columns, rows])).save(tmp_path / "a.png")
    loader = kb.BucketLoader([tmp_path / "a.png"], label_mode=None, crop=(18, 27), workers=0)
    corners = set()
    for _ in range(120):
        (x,) = loader
        top, left = x[0, 0, 0, :2].tolist()
        np.testing.assert_array_equal(x[0, :, :, 1], columns[top : top + 18, left : left + 27])
        corners.add((top, left))
    assert corners == {(top, left) for top in range(3) for left in range(4)}
    assert loader.summary().cropped == pytest.approx(1 - 18 * 27 / 600)


def test_a_crop_pads_a_smaller_image(tmp_path):
    seq = sequence(painted(tmp_path, [(4, 20)]), crop=(8, 8), pad_value=9, return_mask=True, align="top_left")
    (x, inside), _ = seq[0]
    assert x[0, :, 0, 0].tolist() == [0] * 4 + [9] * 4 and inside[0, :, :, 0].sum(axis=0).tolist() == [4] * 8
    assert (seq.summary().padding, seq.summary().cropped) == pytest.approx((32 / 80, 48 / 80))


def test_align(tmp_path):
    table = painted(tmp_path, [(2, 2)])

    def corners(align):
        loader = kb.BucketLoader(table, shapes=[(4, 6)], align=align, pad_value=9, workers=0)
        return {tuple(np.argwhere(x[0, :, :, 0] == 0)[0].tolist()) for _ in range(150) for x, _ in loader}

    assert (corners("center"), corners("top_left")) == ({(1, 2)}, {(0, 0)})
    assert corners("random") == {(top, left) for top in range(3) for left in range(5)}


def test_like_and_the_config_keep_the_rule_and_drop_what_is_random(tmp_path):
    table = noisy(tmp_path, [(30, 40), (60, 40)])
    steady = {"min_side": 20, "shapes": [(32, 32)]}
    seq = sequence(table, scales=(0.5, 1), crop=(8, 8), align="random", **steady)
    expected = epoch_bytes(sequence(table, shuffle=False, **steady))
    config = json.loads(json.dumps(seq.get_config()))
    assert epoch_bytes(seq.like(table)) == epoch_bytes(kb.BucketSequence.from_config(config, table)) == expected
    assert seq.like(table, crop=(8, 8))[0][0].shape == (2, 8, 8, 1)
    assert seq.like(table, height=10, shapes=None)[0][0].shape[1] == 10


@pytest.mark.parametrize("change", [{"height": 9}, {"scales": (0.5, 1)}, {"crop": (4, 4)}, {"align": "top_left"}])
def test_a_state_is_refused_under_other_sizing(tmp_path, change):
    table = painted(tmp_path)
    with pytest.raises(kb.InputError, match="another table"):
        sequence(table, max_shapes=1, **change).load_state_dict(sequence(table, max_shapes=1).state_dict())


def test_a_small_square_goes_to_the_square_bucket(tmp_path):
    table = noisy(tmp_path, [(256, 256)])
    (image,) = load(table, area=1024**2, shapes=SDXL, shape_mode="resize")
    assert psnr(image, Image.open(table["filename"][0]).resize((1024, 1024), Image.BILINEAR)) > 40
    assert load(table, shapes=SDXL, shape_mode="resize")[0].shape[:2] == (1024, 1024)


@pytest.mark.parametrize("rule", [{"area": 1024**2}, {"height": 1024}])
def test_each_size_of_coco_gets_its_nearest_aspect(data, rule):
    sizes = pd.read_csv(data / "sizes" / "coco2014_trainvalno5k.csv")[["height", "width"]].drop_duplicates().to_numpy()
    loader = kb.BucketLoader(of_sizes(sizes.tolist()), shapes=SDXL, shape_mode="resize", **rule)
    # The share of an image that is kept is the ratio of its aspect to its shape's.
    ratios = (sizes[:, 0] / sizes[:, 1])[:, None] / [height / width for height, width in SDXL]
    kept, areas = np.minimum(ratios, 1 / ratios).max(axis=1), sizes[:, 1] / sizes[:, 0] if "height" in rule else None
    assert loader.summary().cropped == pytest.approx(1 - np.average(kept, weights=areas), abs=2e-4)
    for number in range(len(loader)):
        assert len(set(np.abs(np.log(ratios[loader.rows(number)])).argmin(axis=1).tolist())) == 1


def test_the_commentary_lines_need_little_padding(data):
    table = kb.build_index(data / "tasks" / "lines" / "commentaries" / "labels.csv", text_cols=["text"])
    summary = kb.BucketLoader(table, label_mode="text", height=32, max_shapes=8).summary()
    assert summary.shapes == 8 and summary.padding <= 0.11


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 8, "area": 64}, "one of"),
        ({"min_side": 0}, "min_side"),
        ({"area": 2.5}, "area"),
        ({"height": 10**9}, "MAX_ENLARGED_PIXELS"),
        ({"scales": 0.5}, "list of factors"),
        ({"scales": (0, 1)}, "scales"),
        ({"scales": (512, 640)}, "scales"),
        ({"crop": 8}, r"crop.*\(height, width\)"),
        ({"crop": (8, 6), "multiple_of": 4}, "multiple"),
        ({"align": "left"}, "top_left"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(kb.InputError, match=message):
        sequence(painted(tmp_path), **options)


@pytest.mark.parametrize("options", [{"scales": (2,)}, {"shapes": [(128, 96)], "shape_mode": "resize"}])
@pytest.mark.parametrize("store", ["none", "cache", "pack", "server"])
def test_an_image_is_not_shrunk_below_its_final_size(tmp_path, options, store):
    table, pixels = noisy(tmp_path, [(128, 96)]), {"max_side": 64}
    kb.build_pack(table, tmp_path / "a.pack", **pixels)
    how = {"cache": {"cache": "1MB"}, "pack": {"pack": tmp_path / "a.pack"}}.get(store, {})
    with pytest.warns(kb.BucketsWarning, match="read from their files") if store == "pack" else nullcontext():
        loader = kb.BucketLoader(table, label_mode=None, workers=0, **pixels, **options, **how)
    found = [loader[0].copy(), loader[0]]
    if store == "server" and "shapes" in options:
        found = [kb.Preprocessor(loader.get_config())(tmp_path / "000.png")]
    assert all((each[0] == np.asarray(Image.open(table["filename"][0]))).all() for each in found)
