"""`inputs` and `map_batch`."""

import numpy as np
import pytest
from helpers import epoch_bytes, painted, sequence

import keras_buckets as kb


@pytest.fixture
def table(tmp_path):
    return painted(tmp_path).assign(age=np.arange(11) + 0.5, caption=[f"row {row}" for row in range(11)])


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
def test_inputs_stay_with_their_images(table, framework):
    options = {"inputs": ["age", "caption"], "remainder": "fill", "batch_size": 4, "return_mask": True, "workers": 0}
    for x, y, _ in kb.BucketLoader(table, framework=framework, **options):
        assert set(x) == {"image", "padding_mask", "age", "caption"}
        assert x["image"][:, 0, 0, 0].tolist() == y.tolist() == (x["age"] - 0.5).tolist()
        assert x["caption"].tolist() == [f"row {row}" for row in y.tolist()]


def test_like_keeps_inputs_and_predict_gives_them(table):
    seq = sequence(table, inputs=["age"]).like(table.drop(columns="label").iloc[::-1])
    assert seq.predict(lambda x: x["age"]).tolist() == table["age"].tolist()[::-1]


def test_info_tells_where_each_image_lies(tmp_path):
    seen = []

    def note(x, y, info):
        seen.append(info)
        return {"image": x, "size": info.original_size}, y

    table = painted(tmp_path, [(20, 40), (8, 4)])
    x, _ = sequence(table, height=10, shapes=[(12, 20)], shuffle=False, map_batch=note)[0]
    assert x["size"].tolist() == [[20, 40], [8, 4]] and seen[0]["rows"].tolist() == [0, 1]
    assert (seen[0].scale.tolist(), seen[0].offset.tolist()) == ([[0.5, 0.5], [1.25, 1.25]], [[0, 1], [7, 1]])


def mix_up(x, y, info):
    share, other = info.rng.beta(1, 1), info.rng.permutation(len(x))
    return share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]


def test_its_randomness_depends_on_the_place_alone(table):
    seq, again = (sequence(table, map_batch=mix_up, shuffle=False, workers=workers) for workers in (0, 2))
    with again:
        assert epoch_bytes(seq, 1) == epoch_bytes(again, 1) != epoch_bytes(seq, 0)
    for x, y in seq:
        np.testing.assert_allclose(x[:, 0, 0, 0], y)


def test_its_weights_do_not_revive_filler(tmp_path):
    seq = sequence(
        painted(tmp_path, [(4, 4)] * 2), batch_size=4, remainder="fill", map_batch=lambda x, y, _: (x, y, y + 3)
    )
    _, y, weights = seq[0]
    assert weights.tolist() == [*(2 * (y[:2] + 3)).tolist(), 0, 0]


def test_like_asks_whether_it_applies(table):
    seq = sequence(table, map_batch=mix_up)
    with pytest.raises(kb.InputError, match="map_batch=None"):
        seq.like(table)
    assert seq.like(table, map_batch=None)[0][0].dtype == np.uint8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["weight"]}, "weight"),
        ({"inputs": ["image"]}, "Rename that column"),
        ({"map_batch": "mixup"}, r"function of \(x, y, info\)"),
        ({"map_batch": lambda x, y, info: x}, r"must return \(x, y\)"),
        ({"map_batch": lambda x, y, info: (x[:1], y[:1])}, "one entry for each row"),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises(kb.InputError, match=message):
        sequence(table, shuffle=False, **options)[0]


@pytest.mark.parametrize("column", ["age", "caption"])
def test_an_empty_input_is_an_error(table, column):
    table.loc[3, column] = None
    with pytest.raises(kb.InputError, match=rf"row 3.*{column}"):
        sequence(table, inputs=[column])
