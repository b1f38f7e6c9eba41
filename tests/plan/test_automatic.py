"""`max_shapes="auto"`, the default."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_buckets as kb

MANY = [(40 + 3 * row, 30 + 5 * (row % 7)) for row in range(40)]


def listed(sizes):
    """An index whose files are never read."""
    heights, widths = np.array(sizes).T
    names = [f"{row}.png" for row in range(len(sizes))]
    table = pd.DataFrame({"filename": names, "height": heights, "width": widths, "label": np.arange(len(sizes)) % 2})
    return kb.assign_batches(table.assign(text="a", boxes=[[[1, 1, 5, 5]]] * len(sizes)), batch_size=4)


def shapes_of(source):
    return source.get_config()["options"]["shapes"]


@pytest.mark.parametrize(
    ("sizes", "exact"),
    [(MANY[:8], True), (MANY[:9], False), (MANY[:32] * 7, True), (MANY[:32] * 5, False), (MANY[:33] * 4, False)],
)
def test_sizes_stay_exact_if_they_are_few_or_fill_their_batches(sizes, exact):
    table = listed(sizes)
    loader = kb.BucketLoader(table)
    assert (shapes_of(loader) is None) == exact == (loader.summary().padding == 0)
    assert not exact or len(loader) == table["batch_idx"].nunique()


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": False},
        {"max_shapes": None},
        {"label_mode": None},
        {"label_mode": "raw"},
        {"y_col": {"a": "label", "b": "width"}, "label_mode": {"a": "int", "b": "raw"}},
        {"y_col": "filename", "label_mode": "segmentation"},
        {"y_col": "filename", "label_mode": "image"},
    ],
)
def test_sizes_stay_exact_where_padding_could_do_harm(options):
    loader = kb.BucketLoader(listed(MANY), **options)
    assert (loader.summary().shapes, loader.summary().padding) == (40, 0)
    assert loader.like(loader.table, shuffle=True).summary().shapes == 40


def test_the_preset_follows_batch_idx_also_if_it_shuffles():
    table = listed(MANY * 2).assign(rotation=0)
    assert len(kb.TrainingDataGenerator(table, shuffle=True)) == table["batch_idx"].nunique() == 40


@pytest.mark.parametrize("options", [{}, {"label_mode": "text", "y_col": "text"}, {"label_mode": "multi"}])
def test_like_and_the_config_keep_the_shapes(options):
    seq = kb.BucketSequence(listed(MANY), **options)
    shapes, config = shapes_of(seq), json.loads(json.dumps(seq.get_config()))
    assert len(shapes) == seq.summary().shapes <= 16
    for other in (kb.BucketLoader(listed(MANY), **options), seq.like(listed(MANY[:3]))):
        assert shapes_of(other) == shapes
    assert shapes_of(kb.BucketLoader.from_config(config, listed(MANY[:3]))) == shapes


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(20, 90), st.integers(20, 90)), min_size=33, max_size=50, unique=True))
def test_they_are_the_fewest_shapes_that_pad_a_tenth(sizes):
    """Below a thousand rows the search is quick, and may take a shape or two more."""
    table, quick = listed(sizes * 31), kb.BucketLoader(listed(sizes)).summary()
    found = kb.BucketLoader(table).summary()
    assert all(each.shapes == 16 or (each.shapes < 16 and each.padding <= 0.1) for each in (found, quick))
    assert found.shapes == 1 or kb.BucketLoader(table, max_shapes=found.shapes - 1).summary().padding > 0.1
    assert quick.shapes <= found.shapes + 2


@pytest.mark.parametrize("shape_mode", ["crop", "resize"])
def test_other_modes_cut_at_most_a_tenth(shape_mode):
    found = kb.BucketLoader(listed(MANY), shape_mode=shape_mode).summary()
    assert found.shapes <= 16 and 0 < found.cropped <= 0.1


@pytest.mark.parametrize("turned", [False, True])
def test_the_scans_get_full_batches_with_little_padding(data, turned):
    table = kb.build_index(data / "scans", labels=data / "scans" / "pages.csv")
    table, column = (kb.add_rotations(table), "rotation") if turned else (table, "source")
    found = kb.BucketLoader(table, y_col=column, max_side=900, batch_size=16).summary()
    assert found.fill >= 0.85 and found.shapes <= 16 and found.padding <= 0.1


def test_another_word_is_refused():
    with pytest.raises(kb.InputError, match='"auto", None or a whole number'):
        kb.BucketLoader(listed(MANY), max_shapes="few")
