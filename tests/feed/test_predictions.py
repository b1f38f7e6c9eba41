"""Outputs without their padding, and as columns of the table."""

import numpy as np
import pytest
from helpers import noisy, painted

import keras_buckets as kb


def loader(table, **options):
    return kb.BucketLoader(table, **{"color_mode": "grayscale", "workers": 0, **options})


def by_row(outputs):
    """A model that gives `outputs[row]` for the image of that row."""
    return lambda x: np.asarray(outputs)[x[:, 0, 0, 0]]


@pytest.fixture
def table(tmp_path):
    return painted(tmp_path, [(8, 8), (8, 12), (8, 8)]).assign(label=list("abc"), age=[1.0, 2.0, 3.0], cost=0.0)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("align", ["center", "top_left"])
@pytest.mark.parametrize("scale", [1, 3, 1 / 2, 1 / 4])
def test_padding_is_cut_at_any_whole_scale(tmp_path, scale, align, data_format):
    table, down = noisy(tmp_path, [(16, 24), (24, 16), (8, 8)]), 1 + (data_format == "channels_first")

    def rescale(x):
        for axis in (down, down + 1):
            x = x.take((np.arange(x.shape[axis] * scale) / scale + 1e-6).astype(int), axis)
        return x

    exact = loader(table, data_format=data_format).predict(rescale)
    padded = loader(table, max_shapes=1, align=align, data_format=data_format).predict(rescale)
    assert [each.tolist() for each in padded] == [each.tolist() for each in exact]


def test_class_numbers_are_not_blended_on_the_way_back(tmp_path):
    table = noisy(tmp_path, [(30, 50), (50, 30)])
    found = loader(table, max_side=20, max_shapes=1).predict(lambda x: (x[..., 0] > 127) * 7, original_size=True)
    assert [(each.shape, np.unique(each).tolist()) for each in found] == [((30, 50), [0, 7]), ((50, 30), [0, 7])]


def test_original_size_needs_something_that_lies_on_the_pixels(table):
    with pytest.raises(kb.InputError, match="needs an output on the pixels"):
        loader(table).predict(by_row(np.eye(3)), original_size=True)


def test_the_best_classes(table):
    result = loader(table).predict_table(
        by_row([[0.7, 0.1, 0.2], [0.1, 0.3, 0.6], [0, 0, 1]]), top_k=2, from_logits=False
    )
    assert (result["predicted"].tolist(), result["predicted_2"].tolist()) == (list("acc"), list("cba"))
    assert result["confidence_2"].tolist() == [0.2, 0.3, 0] and "predicted_3" not in result


def test_numbers(table):
    result = loader(table, y_col="age", label_mode="raw").predict_table(by_row([[5.0], [6.0], [7.0]]))
    assert result["predicted"].tolist() == [5, 6, 7] and "confidence" not in result
    result = loader(table, y_col=["age", "cost"], label_mode="raw").predict_table(by_row(np.arange(6).reshape(3, 2)))
    assert result[["predicted_age", "predicted_cost"]].to_numpy().tolist() == [[0, 1], [2, 3], [4, 5]]


def test_several_classes(table):
    multi, model = loader(table, label_mode="multi"), by_row([[0.6, 0.1, 0.9], [0.1, 0.3, 0.2], [0, 0, 1]])
    result = multi.predict_table(model, from_logits=False)
    assert (result["predicted"].tolist(), result["confidence"][0]) == ([["c", "a"], [], ["c"]], [0.9, 0.6])
    assert multi.predict_table(model, top_k=2)["predicted"].tolist() == [["c", "a"], ["b", "c"], ["c", "a"]]


def test_text(table):
    scores = np.eye(4)[[[1, 1, 0, 1], [0, 0, 0, 0], [3, 2, 2, 0]]]
    assert loader(table, label_mode="text").predict_table(by_row(scores))["predicted"].tolist() == ["aa", "", "cb"]


@pytest.mark.parametrize("as_dict", [True, False])
def test_several_outputs(table, as_dict):
    def model(x):
        outputs = {"kind": by_row(np.eye(3)[::-1])(x), "years": by_row([[4.0], [5.0], [6.0]])(x)}
        return outputs if as_dict else list(outputs.values())

    both = loader(table, y_col={"kind": "label", "years": "age"}, label_mode={"kind": "int", "years": "raw"})
    result = both.predict_table(model, from_logits=False).drop(columns=table.columns).to_dict("list")
    assert result == {"predicted_kind": list("cba"), "confidence_kind": [1] * 3, "predicted_years": [4, 5, 6]}


def test_outputs_that_fit_no_table(table):
    with pytest.raises(kb.InputError, match=r"each of the 3 classes, but the model gave \(3, 2\)"):
        loader(table).predict_table(by_row(np.zeros((3, 2))))
    with pytest.raises(kb.InputError, match="do not fit a table"):
        loader(table, y_col="filename", label_mode="image").predict_table(lambda x: x)
    with pytest.raises(kb.InputError, match="top_k"):
        loader(table).predict_table(by_row(np.eye(3)), top_k=0)


def test_outputs_are_matched_by_key_and_one_that_is_no_picture_stays_whole(tmp_path):
    def model(x):
        outputs = {"tokens": np.ones((len(x), 32, 64)), "zeros": np.zeros(len(x))}
        return outputs if x[0, 0, 0, 0] else dict(reversed(outputs.items()))

    found = loader(painted(tmp_path, [(16, 32), (12, 20)]), max_shapes=1, batch_size=1).predict(model)
    assert found["tokens"].shape == (2, 32, 64) and found["tokens"].all() and found["zeros"].tolist() == [0, 0]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_list_of_detections_for_each_image_stays_whole(table, batch_size):
    def detector(x):
        return [{"boxes": np.full((row, 4), 2.0), "scores": np.ones(row)} for row in x[:, 0, 0, 0].tolist()]

    found = loader(table, batch_size=batch_size, height=4).predict(detector, original_size=True)
    assert [(each["boxes"].tolist(), len(each["scores"])) for each in found] == [([[4] * 4] * n, n) for n in range(3)]
