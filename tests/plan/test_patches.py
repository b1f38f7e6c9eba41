"""Patch packing: every image once, whole, with its own label, in batches of one shape."""

import json
import warnings
from pathlib import Path

import albumentations as A
import numpy as np
import pandas as pd
import pytest
from helpers import epoch_bytes, load, noisy, painted
from hypothesis import given
from hypothesis import strategies as st

import keras_buckets as kb
from keras_buckets.cli import main

SIZES = [(8, 8), (4, 20), (13, 7), (16, 16), (3, 3), (9, 18), (8, 8), (12, 4), (20, 10), (5, 5), (16, 12), (4, 4)]
PACKED = {"patch_size": 4, "tokens_per_row": 32, "batch_size": 2, "label_mode": "raw", "workers": 0}


def sizes_only(sizes):
    heights, widths = np.asarray(sizes).T
    names = [f"/none/{row}.png" for row in range(len(heights))]
    return pd.DataFrame({"filename": names, "width": widths, "height": heights, "wxh": "", "label": heights % 3})


def image_in(x, row, slot, patch=4):
    """An image put together again from its tokens, by their positions."""
    own = x["segments"][row] == slot + 1
    positions, patches = x["positions"][row][own], x["patches"][row][own].reshape(own.sum(), patch, patch, -1)
    image = np.zeros((*(positions.max(axis=0) + 1) * patch, patches.shape[-1]), patches.dtype)
    for (down, across), pixels in zip(positions * patch, patches, strict=True):
        image[down : down + patch, across : across + patch] = pixels
    return image


@pytest.mark.parametrize("options", [{}, {"rescale": 1 / 255, "data_format": "channels_first"}, {"area": 100}])
def test_the_layout(tmp_path, options):
    table = kb.add_rotations(noisy(tmp_path, SIZES)).assign(label=range(48), age=np.arange(48) + 0.5)
    expected = load(table, multiple_of=4, pad_value=9, **{**options, "data_format": None})
    loader, seen = kb.BucketLoader(table, pad_value=9, inputs="age", **PACKED, **options), []
    slots = loader.summary().images_per_row
    for index in range(len(loader)):
        (x, y, weights), rows = loader[index], loader.rows(index)
        assert [part.shape for part in x.values()] == [(2, 32, 48), (2, 32, 2), (2, 32), (2, slots)]
        assert y.shape == weights.shape == rows.shape == (2, slots) and ((weights > 0) == (rows >= 0)).all()
        assert (
            not x["patches"][x["segments"] == 0].any() and (x["segments"].max(axis=1) == (rows >= 0).sum(axis=1)).all()
        )
        for row, slot in np.argwhere(rows >= 0):
            seen.append(y[row, slot])
            assert y[row, slot] == rows[row, slot] == x["age"][row, slot] - 0.5
            np.testing.assert_array_equal(image_in(x, row, slot), expected[y[row, slot]])
    assert sorted(seen) == list(range(48)) and np.mean([weights for *_, weights in loader]) == pytest.approx(1)


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=80),
    st.integers(25, 120),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
)
def test_every_row_once_over_all_ranks_and_no_row_of_tokens_overflows(sizes, room, length, world, most, shuffle):
    tokens = (-(-np.array(sizes) // 4)).prod(axis=1)
    options = {"tokens_per_row": room, "batch_size": length, "images_per_row": most, "shuffle": shuffle}
    with warnings.catch_warnings(action="ignore"):
        ranks = [
            kb.BucketLoader(sizes_only(sizes), patch_size=4, rank=n, world_size=world, **options) for n in range(world)
        ]
    for epoch in (0, 5):
        for loader in ranks:
            loader.set_epoch(epoch)
        rows = np.array([[loader.rows(index) for index in range(len(loader))] for loader in ranks])
        assert rows.shape[2:] == (length, most or ranks[0].summary().images_per_row)
        assert sorted(rows[rows >= 0]) == list(range(len(sizes)))
        assert np.where(rows < 0, 0, tokens[rows]).sum(axis=-1).max() <= room


@pytest.mark.parametrize("sizes", [[(4, 4 * n) for n in range(1, 31)], SIZES * 200], ids=["all unlike", "many"])
def test_neighbours_change_with_the_epoch(sizes):
    loader, epochs = kb.BucketLoader(sizes_only(sizes), **{**PACKED, "tokens_per_row": 100}), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append({frozenset(row) for index in range(len(loader)) for row in loader.rows(index).tolist()})
    assert len(epochs[0] & epochs[1]) <= 1


def test_imagenet_fills_98_percent_with_rows_that_mix_sizes(data):
    counted = pd.read_csv(data / "sizes" / "imagenet2012_val.csv")
    table = sizes_only(np.repeat(counted[["height", "width"]].to_numpy(), counted["count"], axis=0))
    loader = kb.BucketLoader(table, max_side=384, patch_size=16, tokens_per_row=4096)
    rows = loader.rows(0)
    assert loader.summary().fill >= 0.98
    assert np.mean([len(table.iloc[row[row >= 0]].drop_duplicates()) for row in rows]) > 4


def test_processes_cache_pack_transforms_and_resuming_agree(tmp_path):
    table = noisy(tmp_path, SIZES * 2)
    kb.build_pack(table, tmp_path / "a.pack", workers=0)
    options, found = {**PACKED, "transform": A.Compose([A.GaussNoise(p=1)]), "crop": (12, 12), "align": "random"}, []
    for how in (
        {},
        {"cache": "1MB", "workers": 2},
        {"pack": tmp_path / "a.pack", "workers": 2, "use_multiprocessing": True},
    ):
        with kb.BucketLoader(table, **{**options, **how}) as loader:
            found.append([epoch_bytes(loader, epoch) for epoch in (0, 1)])
    assert found[0] == found[1] == found[2] and found[0][0] != found[0][1]
    loader, other = kb.BucketLoader(table, **options), kb.BucketLoader(table, **options)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    assert epoch_bytes(other) == found[0][0][1:]
    with pytest.raises(kb.InputError, match="another table"):
        kb.BucketLoader(table, **{**options, "tokens_per_row": 33}).load_state_dict(loader.state_dict())


def test_predictions_like_and_serving(tmp_path):
    table = painted(tmp_path, SIZES)
    loader = kb.BucketLoader(table, color_mode="grayscale", **PACKED)
    slots = loader.summary().images_per_row

    def brightest(x):
        return np.where(
            x["segments"][:, None] == np.arange(1, slots + 1)[:, None], x["patches"].max(axis=2)[:, None], 0
        ).max(axis=2)

    assert (
        loader.predict(brightest).tolist()
        == loader.like(table[["filename"]]).predict(brightest).tolist()
        == list(range(12))
    )
    grids = loader.predict(lambda x: x["patches"].max(axis=2, keepdims=True), original_size=True)
    assert [(grid.shape[:2], grid.min()) for grid in grids] == list(zip(SIZES, range(12), strict=True))
    served, alone = (
        kb.Preprocessor(loader.get_config())(Path(table["filename"][2])),
        loader.like(table[["filename"]][2:3])[0],
    )
    assert served["patches"].shape == (1, 32, 16) and all(np.array_equal(served[key], alone[key]) for key in alone)
    assert loader.like(table, patch_size=None, batch_size=9, shuffle=False)[0][0].shape == (2, 8, 8, 1)
    with pytest.raises(kb.InputError, match=rf"SegmentPooling\({slots}\)"):
        loader.predict(lambda x: x["patches"][:, 0])


def test_skipped_rows_balance_drop_empty_ranks_and_map_batch(tmp_path):
    table = painted(tmp_path, SIZES).assign(kind=["rare", *["usual"] * 11])

    def rows_of(**options):
        loader = kb.BucketLoader(table, map_batch=lambda x, y, info: (x, info.rows), **{**PACKED, **options})
        return sorted(row for _, y, weights in loader for row in y[weights > 0].tolist())

    assert rows_of(balance="kind") == [0] * 11 + list(range(1, 12))
    assert 6 < len(set(rows_of(remainder="drop", batch_size=3, tokens_per_row=24))) < 12
    assert rows_of(rank=7, world_size=8) == []
    (tmp_path / "003.png").write_bytes(b"damaged")
    with pytest.warns(kb.BucketsWarning, match="Skipped"):
        assert rows_of(on_error="skip") == [row for row in range(12) if row != 3]


def test_the_command_shows_the_fill(tmp_path, capsys):
    painted(tmp_path, [(8, 8)] * 7)
    assert (
        main(["plan", str(tmp_path), "--patch-size", "4", "--tokens-per-row", "8", "--batch-size", "2", "--json"]) == 0
    )
    (plan,) = json.loads(capsys.readouterr().out)["plans"]
    assert (plan["batches"], plan["images_per_row"], plan["compiled_shapes"], plan["fill"]) == (2, 2, 1, 7 / 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens_per_row": 15}, r"row 3: 16 patches\n.*area=120"),
        ({"tokens_per_row": None}, "tokens_per_row is missing"),
        ({"max_shapes": 2}, "max_shapes does not apply"),
        ({"return_mask": True}, "segments"),
        ({"batch_transform": abs}, "transform= or map_batch="),
        ({"label_mode": "image", "y_col": "filename"}, "targets on the pixels"),
    ],
)
def test_what_cannot_be_packed(tmp_path, options, message):
    with pytest.raises(kb.InputError, match=message):
        kb.BucketLoader(painted(tmp_path, SIZES), **{**PACKED, **options})


def test_the_summary_counts_the_rows_that_each_epoch_leaves_out():
    images = [np.zeros(size, np.uint8) for size in np.random.default_rng(0).integers(1, 5, (60, 2)) * 4]
    loader = kb.BucketLoader(images, patch_size=4, tokens_per_row=32, batch_size=8, remainder="drop", label_mode=None)
    for epoch in range(8):
        loader.set_epoch(epoch)
        seen = sum((loader.rows(index) >= 0).sum() for index in range(len(loader)))
        assert loader.summary().dropped_rows == 60 - seen > 0
