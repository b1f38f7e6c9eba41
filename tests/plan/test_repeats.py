"""`repeat_col`, shares for `balance`, and epochs that end on other ranks than they began on."""

import collections
import json

import numpy as np
import pytest
from helpers import MIXED, painted
from hypothesis import given
from hypothesis import strategies as st

import keras_buckets as kb

SIZES = [(4, 4), (4, 8), (8, 4)]
pytestmark = pytest.mark.filterwarnings("ignore:(Each shape|Batches of one|remainder|Only |.*will repeat)")


def numbered(sizes):
    images = [np.full((*size, 3), row, np.uint8) for row, size in enumerate(sizes)]
    return kb.build_index(images).assign(label=range(len(sizes)))


def make(table, kind=kb.BucketLoader, **options):
    return kind(table, **{"class_names": list(range(len(table))), "workers": 0, **options})


def rows_in(batch):
    """The rows that count, by the batch's own labels and weights."""
    if isinstance(batch, dict):
        return [row for row in batch["labels"].tolist() if row >= 0]
    return (batch[1] if len(batch) == 2 else batch[1][batch[2] > 0]).ravel().tolist()


def epoch_of(loader):
    return collections.Counter(row for batch in loader for row in rows_in(batch))


def test_whole_repeats_are_exact_and_fractions_take_turns():
    table = numbered([(4, 4)] * 20 + [(4, 8)] * 8).assign(times=[0.1] * 20 + [3, 0, 1, 1, 2.5, 2.5, 2.5, 2.5])
    loader = make(table, repeat_col="times", batch_size=4)
    lengths, epochs = {len(loader)}, []
    for _ in range(10):
        epochs.append(epoch_of(loader))
        lengths.add(len(loader))
    assert lengths == {5} and {epoch.total() for epoch in epochs} == {17}
    assert all([epoch[row] for row in range(20, 24)] == [3, 0, 1, 1] for epoch in epochs)
    assert [sum(epoch[row] for epoch in epochs) for row in range(20)] == [1] * 20
    assert all(sorted((epochs[at][row], epochs[at + 1][row])) == [2, 3] for row in range(24, 28) for at in range(9))
    summary = loader.summary()
    assert (summary.repeated_rows, summary.dropped_rows) == (8, 19)
    assert epoch_of(loader.like(table)) == dict.fromkeys(range(28), 1)
    assert loader.predict(lambda x: x[:, 0, 0, 0]).tolist() == list(range(28))


@given(
    st.lists(st.floats(0.03, 3), min_size=3, max_size=12),
    st.integers(0, 9),
    st.sampled_from([{}, {"patch_size": 4, "tokens_per_row": 4}]),
)
def test_any_fractions_are_met_on_average(times, seed, packing):
    times = [*times, 1 - sum(times) % 1]  # So the one shape asks for a whole number.
    loader = make(numbered([(4, 4)] * len(times)).assign(times=times), repeat_col="times", seed=seed, **packing)
    seen = np.zeros(len(times))
    for epoch in range(100):
        loader.set_epoch(epoch)
        rows = np.concatenate([loader.rows(index).ravel() for index in range(len(loader))])
        counts = np.bincount(rows[rows >= 0], minlength=len(times))
        assert counts.sum() == round(sum(times))
        assert (np.abs(counts - times) < 2).all()
        seen += counts
    np.testing.assert_allclose(seen / 100, times, atol=0.04)


def test_each_repeat_has_its_own_augmentation():
    table = numbered([(4, 4)]).assign(times=6)
    loader = make(table, repeat_col="times", transform=lambda image, rng: {"image": rng.random(image.shape)})
    assert len({image.tobytes() for image in loader[0][0]}) == 6


def test_rare_shapes_are_never_lost_and_say_that_they_come_too_often():
    table = numbered([(4, side) for side in range(4, 10)]).assign(times=0.1)
    with pytest.warns(kb.BucketsWarning, match="an epoch has 6, where repeat_col asks for 1"):
        assert len(epoch_of(make(table, repeat_col="times"))) == 6


@pytest.mark.parametrize("shares", [{"b": 0.75, "a": 0.25}, {"source": {"web": 1, np.int64(7): 3}}])
def test_balance_takes_shares_and_leaves_no_row_out(shares):
    table = numbered(SIZES * 4).assign(label=list("a" * 9 + "b" * 3), source=["web"] * 9 + ["7"] * 3)
    loader = kb.BucketLoader(table, balance=shares, batch_size=4, workers=0)
    counts = collections.Counter(row for x, _ in loader for row in x[:, 0, 0, 0].tolist())
    assert [counts[row] for row in range(12)] == [1] * 9 + [9] * 3
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"balance": {"a": 1}}, r"a share for each of \['a', 'b'\]"),
        ({"balance": {"a": 1, "c": 1}}, "a share for each"),
        ({"balance": {"a": 1, "b": 0}}, "above 0"),
        ({"balance": {"a": 1, "b": "much"}}, r"balance\['b'\]"),
        ({"balance": {"a": 1, "b": 1e12}}, "MAX_REPEATS"),
        ({"balance": {"a": 1, "b": 1}, "y_col": None}, "needs the column"),
        ({"balance": "label", "repeat_col": "zero"}, "only one"),
        ({"repeat_col": "zero"}, "leaves no row"),
        ({"repeat_col": "negative"}, "row 1.*negative"),
        ({"repeat_col": "label"}, "row 0.*not a finite number"),
        ({"repeat_col": "huge"}, "MAX_REPEATS"),
        ({"repeat_col": "absent"}, "repeat_col="),
    ],
)
def test_bad_repeats(options, words):
    table = numbered(SIZES).assign(label=list("aab"), zero=0, negative=[1, -1, 1], huge=1e30)
    with pytest.raises(kb.InputError, match=words):
        kb.BucketLoader(table, **options)


FORMAT = {"batch_format": "transformers", "rescale": 1}
KINDS = [{}, {"remainder": "fill"}, {"repeat_col": "times"}, {"balance": "kind"}, {"scales": (1, 2)}, FORMAT]
KINDS += [{"patch_size": 4, "tokens_per_row": 4}, FORMAT | {"remainder": "fill"}, {"kind": kb.BucketSequence}]


@given(st.lists(st.sampled_from(SIZES), min_size=4, max_size=40), st.sampled_from(KINDS), st.data())
def test_an_epoch_ends_on_any_other_ranks_with_no_row_lost_or_repeated(sizes, options, data):
    table = numbered(sizes)
    table = table.assign(times=1 + table["label"] % 3, kind=table["label"] % 3 == 0)
    state, seen, size = None, collections.Counter(), 0
    worlds = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    for number, world in enumerate(worlds):
        size = size if number and world == worlds[number - 1] else data.draw(st.integers(1, 4))
        ranks = [make(table, batch_size=size, rank=rank, world_size=world, **options) for rank in range(world)]
        for loader in ranks:
            loader.set_epoch(2) if state is None else loader.load_state_dict(state)
        if state is None:
            expected = sum(map(epoch_of, ranks), collections.Counter())
            for loader in ranks:
                loader.set_epoch(2)
        left = len(ranks[0]) - ranks[0].state_dict()["batch"]
        steps = left if number == len(worlds) - 1 else data.draw(st.integers(0, left))
        for loader, batches in zip(ranks, map(iter, ranks), strict=True):
            for _ in range(steps):
                index = loader.state_dict()["batch"]
                listed, rows = loader.rows(index), rows_in(next(batches))
                assert listed[listed >= 0].tolist() == rows
                seen.update(rows)
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    assert seen == expected
    fresh = make(table, batch_size=size, rank=0, world_size=world, **options)
    for epoch in (3, 2):  # The next epoch, and that one afresh, are as if nothing had happened.
        fresh.set_epoch(epoch), ranks[0].set_epoch(epoch)
        assert list(map(rows_in, fresh)) == list(map(rows_in, ranks[0]))


def test_the_sampler_resumes_on_other_ranks_too(tmp_path):
    table = painted(tmp_path)
    first = kb.BucketBatchSampler(table, batch_size=2)
    seen = next(iter(first))
    for rank in range(2):
        other = kb.BucketBatchSampler(table, batch_size=2, rank=rank, world_size=2)
        other.load_state_dict(first.state_dict())
        for step, rows in enumerate(other, other.state_dict()["batch"]):
            seen += [row for row, weight in zip(rows, other.weights(step), strict=True) if weight]
    assert sorted(seen) == list(range(len(MIXED)))


def test_other_ranks_excuse_no_other_change():
    state = make(numbered(SIZES * 3), batch_size=2).state_dict()
    for table, options in ((numbered(SIZES * 2), {}), (numbered(SIZES * 3), {"seed": 1})):
        with pytest.raises(kb.InputError, match="another table"):
            make(table, batch_size=2, rank=0, world_size=2, **options).load_state_dict(state)


@given(st.lists(st.sampled_from(SIZES), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 4))
def test_a_format_gives_each_row_once_without_filler_wherever_batches_can_be_halved(sizes, world, size):
    ranks = [make(numbered(sizes), batch_size=size, rank=rank, world_size=world, **FORMAT) for rank in range(world)]
    labels = [row for loader in ranks for batch in loader for row in batch["labels"].tolist()]
    assert sorted(row for row in labels if row >= 0) == list(range(len(sizes))) and len(set(map(len, ranks))) == 1
    assert labels.count(-100) == max(len(ranks[0]) * world - len(sizes), 0) == ranks[0].summary().filler_rows
