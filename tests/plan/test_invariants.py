"""The invariants, over random size distributions and all options."""

import collections
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import epoch_bytes, painted, sequence
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import keras_buckets as kb

SIZES = [(height, width) for height in (4, 5, 9) for width in (4, 7, 8)]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return painted(tmp_path_factory.mktemp("pool"), SIZES * 12)


def sizes_only(counts):
    """An index that needs no files, with so many rows of each of some sizes."""
    sides = np.repeat(np.arange(10, 10 + len(counts)), counts)
    names = [f"none/{row}.png" for row in range(len(sides))]
    return kb.assign_batches(pd.DataFrame({"filename": names, "label": 0, "width": sides, "height": sides}))


OPTIONS = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 7), "shuffle": st.booleans(), "seed": st.integers(0, 3)},
    optional={
        "max_shapes": st.integers(1, 4),
        "shape_mode": st.sampled_from(["pad", "crop", "resize"]),
        "multiple_of": st.sampled_from([2, 4]),
        "pixels_per_batch": st.integers(30, 300),
        "remainder": st.sampled_from(["fill", "drop"]),
        "balance": st.just("kind"),
        "max_side": st.just(6),
        "cache": st.just(200),
        "on_error": st.just("skip"),
        "world_size": st.integers(2, 4),
    },
)


@settings(max_examples=150)
@given(rows=st.lists(st.integers(0, 107), min_size=1, max_size=40, unique=True), options=OPTIONS)
def test_invariants(pool, rows, options):
    table = pool.iloc[rows].assign(kind=lambda table: table["label"] % 5 // 2)
    labels, world = table["label"].to_numpy(), options.get("world_size")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kb.BucketsWarning)
        try:
            ranks = [sequence(table, **options, rank=rank if world else None) for rank in range(world or 1)]
        except kb.InputError as error:
            assume("leaves no batch" not in str(error))
            raise
        threaded = sequence(table, **options, rank=0 if world else None, workers=3)
    summary = ranks[0].summary()
    for epoch in range(2):
        assert epoch_bytes(threaded, epoch) == epoch_bytes(ranks[0], epoch)
        seen, shapes = collections.Counter(), []
        for seq in ranks:
            seq.set_epoch(epoch)
            batches = list(seq)
            seq.set_epoch(epoch)
            assert len(batches) == summary.batches
            assert len({tuple(part.dtype for part in batch) for batch in batches}) == 1
            shapes.append([batch[0].shape for batch in batches])
            for index, (x, y, *weights) in enumerate(batches):
                positions = seq.rows(index)
                real = positions >= 0
                assert len(x) <= options["batch_size"]
                assert x.max(axis=(1, 2, 3)).tolist() == y.tolist()
                assert y[real].tolist() == labels[positions[real]].tolist()
                assert (weights[0] > 0).tolist() == real.tolist() if weights else real.all()
                assert x.size <= options.get("pixels_per_batch", x.size) or len(x) == 1
                assert not any(side % options.get("multiple_of", 1) for side in x.shape[1:3])
                seen.update(positions[real].tolist())
        assert all(each == shapes[0] for each in shapes)
        assert len(set(shapes[0])) == summary.compiled_shapes
        assert summary.shapes <= options.get("max_shapes", len(SIZES))
        for axis in (1, 2):
            assert len({shape[axis] for shape in shapes[0]}) == 1 or shapes[0][0][axis] != shapes[0][1][axis]
        assert seen.total() == len(table) + summary.repeated_rows - summary.dropped_rows
        if "balance" not in options:
            assert set(seen.values()) == {1}
        if options.get("remainder") != "drop":
            assert set(seen) == set(range(len(table)))
            drawn = table["kind"].iloc[list(seen.elements())].value_counts()
            assert "balance" not in options or drawn.nunique() == 1
    threaded.close()


@given(rows=st.lists(st.integers(0, 107), min_size=1, max_size=40, unique=True), batch_size=st.integers(1, 5))
def test_unshuffled_batches_follow_batch_idx_but_for_two_swaps(pool, rows, batch_size):
    table = kb.assign_batches(pool.iloc[rows], batch_size=batch_size)
    seq = sequence(table, shuffle=False)
    numbers = [set(table["batch_idx"].iloc[seq.rows(index)]) for index in range(len(seq))]
    order = [number for (number,) in numbers]
    assert sorted(order) == list(range(table["batch_idx"].max() + 1))
    moved = [place for place, number in enumerate(order) if place != number]
    assert len(moved) <= 4 and all(place < 2 or order[place] < 2 for place in moved)


def test_the_shuffle_of_a_seed_does_not_drift():
    sampler = kb.BucketBatchSampler(sizes_only([6, 3]), batch_size=3, seed=1)
    first = list(sampler)
    sampler.set_epoch(1)
    assert (first, list(sampler)) == ([[3, 2, 0], [8, 6, 7], [4, 5, 1]], [[4, 1, 3], [7, 6, 8], [5, 0, 2]])


def test_thin_batches_are_reported():
    with pytest.warns(kb.BucketsWarning, match="14% full.*max_shapes") as caught:
        seq = sequence(sizes_only([1, 1, 9, 1, 2, 2, 2]), batch_size=18)
    assert len(caught) == 1 and caught[0].filename.endswith("helpers.py")
    assert len(seq) == 7 and "14.3%" in str(seq.summary())
    filled = sequence(sizes_only([13]), batch_size=4, remainder="fill")
    assert (len(filled), filled.summary().filler_rows) == (4, 3)


@pytest.mark.parametrize("shuffle", [True, False])
def test_dropping_is_reported_and_varies(shuffle):
    with pytest.warns(kb.BucketsWarning, match="8 rows in each epoch, and 2 shapes will never be seen"):
        seq = sequence(sizes_only([100, 3, 1]), batch_size=8, remainder="drop", shuffle=shuffle)
    lost = []
    for epoch in range(2):
        seq.set_epoch(epoch)
        lost.append(set(range(100)) - {row for index in range(len(seq)) for row in seq.rows(index)})
    assert len(lost[0]) == len(lost[1]) == 4 and lost[0] != lost[1]


def test_an_image_over_the_pixel_budget_goes_alone():
    with pytest.warns(kb.BucketsWarning, match="row 4: height 11"):
        seq = sequence(sizes_only([4, 2]), pixels_per_batch=110, shuffle=False)
    assert [len(seq.rows(index)) for index in range(len(seq))] == [1] * 6
    roomy = sequence(sizes_only([4, 4]), pixels_per_batch=400, shuffle=False)
    assert [len(roomy.rows(index)) for index in range(3)] == [4, 3, 1]


def test_the_summary_tells_padding_and_what_shape_gives_away():
    table = sizes_only([3, 1]).assign(label=["a", "a", "b", "b"])
    exact, padded = (sequence(table, label_mode="int", max_shapes=count).summary() for count in (None, 1))
    assert (exact.shape_accuracy, padded.shape_accuracy, exact.padding) == (0.75, 0.5, 0)
    assert padded.padding == pytest.approx(63 / 421)
    assert padded.largest_batch_bytes == 4 * 121


def test_the_batch_limit_is_refused_before_loading(monkeypatch):
    huge = sizes_only([32]).assign(width=20_000, height=20_000)
    with pytest.raises(kb.InputError, match="KERAS_BUCKETS_MAX_BATCH_BYTES"):
        sequence(huge)
    monkeypatch.setenv("KERAS_BUCKETS_MAX_BATCH_BYTES", "2e10")
    assert len(sequence(huge)) == 1
