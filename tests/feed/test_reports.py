"""What Keras reports is what it would report without filler, padding and empty slots."""

import os

import keras
import numpy as np
import pytest
from helpers import noise, painted, sequence
from keras import layers, ops
from PIL import Image

import keras_buckets as kb

pytestmark = pytest.mark.backend
mixes_metrics = pytest.mark.skipif(
    keras.backend.backend() == "torch" and keras.__version__.startswith("3.8."),
    reason="On PyTorch, this Keras fails on an AUC or an IoU that follows another metric, whatever the data.",
)


def brighter_than(shade, **compiling):
    """A model of two classes that answers 1 for the images above this shade, and learns nothing."""
    model = keras.Sequential([keras.Input((None, None, 1)), layers.GlobalMaxPooling2D(), layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((1, 1)), np.array([-shade])])
    model.compile(keras.optimizers.SGD(0.0), **{"loss": "binary_crossentropy", **compiling})
    return model


@pytest.fixture
def table(tmp_path):
    return painted(tmp_path).assign(label=[0, 1, 0, 0, 1, 1, 1, 0, 1, 1, 0], w=[0, 0, 1, 2, 3, 0, 1, 1, 5, 1, 1.0])


def reported(model, seq):
    return model.evaluate(seq, verbose=0, return_dict=True)


@mixes_metrics
@pytest.mark.parametrize("weights", [{}, {"weight_col": "w", "class_weight": {0: 3}}])
def test_filler_changes_no_figure(table, weights):
    def metrics():
        return ["accuracy", keras.metrics.TruePositives(name="hits"), keras.metrics.AUC(name="auc")]

    model = brighter_than(4.5, metrics=metrics(), weighted_metrics=metrics())
    kept, filled = (
        sequence(table, label_mode="binary", batch_size=4, remainder=r, **weights) for r in ("keep", "fill")
    )
    expected = reported(model, kept)
    assert expected["accuracy"] == pytest.approx(7 / 11) and expected["hits"] == 4
    assert reported(model, filled) == pytest.approx(expected, rel=1e-5)
    logs = model.fit(filled, validation_data=filled.like(table, remainder="fill", batch_size=8, **weights), verbose=0)
    for prefix in ("", "val_"):
        assert {name: logs.history[prefix + name][0] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert reported(model, kept) == pytest.approx(expected)  # Other data get Keras's own step again.


def test_a_loss_that_is_normalised_by_its_weights(table):
    model = brighter_than(4.5, loss=keras.losses.BinaryCrossentropy(reduction="mean_with_sample_weight"))
    kept, filled = (sequence(table, label_mode="binary", batch_size=4, remainder=r) for r in ("keep", "fill"))
    assert reported(model, filled) == pytest.approx(reported(model, kept), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipped_rows_dilute_no_loss_of_several_outputs(table):
    images = keras.Input((None, None, 1))
    pooled = layers.Dense(1)(layers.GlobalMaxPooling2D()(images))
    model = keras.Model(images, {name: layers.Identity(name=name)(pooled) for name in "ab"})
    model.compile("sgd", {"a": "mse", "b": "mae"}, metrics={"a": ["mae"]})
    options = {"y_col": {"a": "label", "b": "w"}, "batch_size": 2}
    expected = reported(model, sequence(table.drop(index=[0, 3, 8]), **{**options, "batch_size": 1}))
    for row in (0, 3, 8):  # The last two are a whole batch.
        os.remove(table["filename"][row])
    assert reported(model, sequence(table, on_error="skip", remainder="fill", **options)) == pytest.approx(
        expected, rel=1e-5
    )


def pixel_loss(y, scores):
    return keras.losses.categorical_crossentropy(ops.one_hot(ops.cast(y, "int32"), 2), scores)


@pytest.fixture
def masks(tmp_path):
    table = painted(tmp_path, [(4, 4), (8, 6), (3, 9), (4, 4), (8, 6)]).assign(w=[0, 1, 2, 3, 1.0])
    table["mask"] = [name.replace(".png", "_mask.png") for name in table["filename"]]
    for row in table.itertuples():
        Image.fromarray(noise(row.height, row.width, seed=row.Index) % 3).save(row.mask)
    return table


def segmenter(**compiling):
    model = keras.Sequential([keras.Input((None, None, 1)), layers.Conv2D(2, 1, activation="softmax")])
    model.set_weights([np.array([[[[0.0, 1.0]]]]), np.array([1.5, 0.0])])
    model.compile("sgd", pixel_loss, **compiling)
    return model


@mixes_metrics
def test_padding_changes_no_figure_of_masks(masks):
    def metrics():
        return ["accuracy", keras.metrics.MeanIoU(2, sparse_y_pred=False, name="iou")]

    model = segmenter(metrics=metrics(), weighted_metrics=metrics())
    options = {"y_col": "mask", "label_mode": "segmentation", "ignore_class": 2, "weight_col": "w", "batch_size": 4}
    expected = reported(model, sequence(masks, **options))
    truths = [np.asarray(Image.open(name)) for name in masks["mask"]]
    right, known = np.sum([[(t == (row > 1)).mean(), (t < 2).mean()] for row, t in enumerate(truths)], axis=0)
    assert expected["accuracy"] == pytest.approx(right / known)
    assert reported(model, sequence(masks, max_shapes=1, remainder="fill", **options)) == pytest.approx(
        expected, rel=1e-5
    )


def test_padding_changes_no_figure_of_pairs(tmp_path):
    table, images = painted(tmp_path), keras.Input((None, None, 1))
    model = keras.Model(images, images * 2)
    model.compile(loss="mse", metrics=["mae"])
    found = reported(model, sequence(table, y_col="filename", label_mode="image", max_shapes=1, pad_value=99))
    assert found == pytest.approx({"loss": np.mean(np.arange(11) ** 2), "mae": 5})


def test_a_metric_that_cannot_leave_out_the_padding_is_refused(masks):
    def dice(y, scores):
        return ops.sum(ops.cast(y, "float32") * scores[..., 1]) / ops.sum(scores)

    seq = sequence(masks, y_col="mask", label_mode="segmentation", ignore_class=2, max_shapes=1)
    with pytest.raises(kb.InputError, match=r"'dice'.*weighted_metrics"):
        reported(segmenter(metrics=[dice]), seq)


def test_empty_slots_of_packed_rows_do_not_count(table):
    seq = sequence(table, label_mode="binary", patch_size=4, tokens_per_row=16, batch_size=3)
    x = {name: keras.Input(part.shape[1:], name=name) for name, part in seq[0][0].items()}
    shades = kb.layers.SegmentPooling(seq.summary().images_per_row)([x["patches"][:, :, :1], x["segments"]])
    model = keras.Model(x, ops.sigmoid(shades - 4.5) + 0 * ops.sum(x["positions"]))
    model.compile(loss="binary_crossentropy", metrics=["accuracy"])
    expected = reported(brighter_than(4.5, metrics=["accuracy"]), sequence(table, label_mode="binary"))
    assert seq.summary().filler_rows and reported(model, seq) == pytest.approx(expected, rel=1e-5)
