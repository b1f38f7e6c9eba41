import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_buckets as kb


def pixels_after(sizes, shapes, mode):
    """Pixels after padding; or, negated, after cropping. Infinite if an image fits no shape."""
    sign = 1 if mode == "pad" else -1
    fits = (sign * sizes[:, None] <= sign * np.array(shapes)[None]).all(axis=2)
    return np.where(fits, sign * np.prod(shapes, axis=1), np.inf).min(axis=1)


@settings(max_examples=80)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=7),
    count=st.integers(1, 3),
    mode=st.sampled_from(["pad", "crop"]),
)
def test_small_cases_reach_the_exact_optimum(sizes, count, mode):
    sizes = np.array(sizes)
    corners = sorted(set(itertools.product(*sizes.T.tolist())))
    choices = itertools.combinations(corners, min(count, len(corners)))
    best = min(pixels_after(sizes, choice, mode).sum() for choice in choices)
    shapes = kb.choose_shapes(*sizes.T, max_shapes=count, shape_mode=mode)
    assert len(shapes) <= count and pixels_after(sizes, shapes, mode).sum() == best


@pytest.mark.parametrize("mode", ["pad", "crop", "resize"])
def test_many_sizes_give_the_same_shapes_in_any_order(mode):
    sizes = np.random.default_rng(0).integers(64, 3000, (20_000, 2))
    shapes = kb.choose_shapes(*sizes.T, max_shapes=6, multiple_of=2, shape_mode=mode)
    assert shapes.shape == (6, 2) and not (shapes % 2).any()
    assert shapes.tolist() == kb.choose_shapes(*sizes[::-1].T, max_shapes=6, multiple_of=2, shape_mode=mode).tolist()
    assert mode == "resize" or np.isfinite(pixels_after(sizes, shapes, mode)).all()


def test_resizing_chooses_the_middle_of_each_cluster():
    heights, widths = [90, 100, 111, 380, 400, 421], [180, 200, 222, 95, 100, 105]
    assert kb.choose_shapes(heights, widths, max_shapes=2, shape_mode="resize").tolist() == [[100, 200], [400, 100]]


@pytest.mark.parametrize(("heights", "widths"), [([], []), ([1], [1, 2]), ([0], [1]), ([1.5], [1]), ([np.nan], [1])])
def test_bad_sizes(heights, widths):
    with pytest.raises(kb.InputError, match="heights"):
        kb.choose_shapes(heights, widths)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("coco2014_trainvalno5k", (2.1, 1.1)),
        ("cub200_2011", (3.3, 1.9)),
        ("ade20k_train", (7.7, 4.1)),
        ("imagenet2012_val", (17.7, 9.3)),
    ],
)
def test_padding_on_real_sizes(data, name, most):
    table = pd.read_csv(data / "sizes" / f"{name}.csv")
    sizes = np.repeat(table[["height", "width"]].to_numpy(), table["count"], axis=0)
    for count, percent in zip((16, 32), most, strict=True):
        padded = pixels_after(sizes, kb.choose_shapes(*sizes.T, max_shapes=count), "pad").sum()
        assert padded / sizes.prod(axis=1).sum() <= 1 + percent / 100
