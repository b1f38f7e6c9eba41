from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import noise, noisy, painted, sequence
from PIL import Image

import keras_buckets as kb

pytestmark = pytest.mark.backend
LAYERS = [(kb.layers.MaskedGlobalAveragePooling2D, np.mean), (kb.layers.MaskedGlobalMaxPooling2D, np.max)]


@pytest.mark.parametrize(("layer", "reduce"), LAYERS)
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_pooling_sees_only_the_cells_of_the_image(layer, reduce, stride):
    mask = np.zeros((2, 16, 24, 1), bool)
    mask[0, 4:12, 8:24] = mask[1, 5:6, 9:10] = True
    features = np.random.default_rng(0).normal(-5, 1, (2, 16 // stride, 24 // stride, 3)).astype("float32")
    result = keras.ops.convert_to_numpy(layer()([features, mask]))
    inside = features[0, 4 // stride : 12 // stride, 8 // stride :]
    np.testing.assert_allclose(result, [reduce(inside, axis=(0, 1)), features[1, 5 // stride, 9 // stride]], rtol=1e-5)


@pytest.mark.parametrize("layer", [layer for layer, _ in LAYERS])
def test_a_masked_model_trains_saves_and_ignores_padding(tmp_path, layer):
    images, mask = keras.Input((None, None, 1)), keras.Input((None, None, 1))
    features = keras.layers.Conv2D(1, 1, use_bias=False, kernel_initializer="ones")(images)
    odd = layer()(keras.layers.Conv2D(1, 3, 3)(images), mask)  # A stride that does not divide the size.
    model = keras.Model([images, mask], layer()([features, mask]) + 0 * odd)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    seq = sequence(painted(tmp_path), max_shapes=2, pad_value=200, return_mask=True, batch_size=4, remainder="fill")
    assert model.fit(seq, verbose=0).history["loss"][0] == pytest.approx(0, abs=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(seq.predict(loaded)[:, 0], range(11), atol=1e-4)


def test_segmentation_trains_with_no_weight_on_padding(tmp_path):
    table = painted(tmp_path, [(8, 8), (8, 12), (12, 8)])
    for row in table.itertuples():
        Image.new("L", (row.width, row.height), 1).save(tmp_path / f"mask{row.Index}.png")
    table["mask"] = [f"mask{row}.png" for row in range(3)]
    seq = sequence(table, y_col="mask", label_mode="segmentation", directory=tmp_path, max_shapes=1)
    images = keras.Input((None, None, 1))
    always_one = keras.layers.Dense(
        2, activation="softmax", kernel_initializer="zeros", bias_initializer=keras.initializers.Constant([0.0, 5.0])
    )
    model = keras.Model(images, always_one(images))

    def loss(y_true, y_pred):  # On PyTorch, Keras 3.16 cannot differentiate its own sparse loss over pixels.
        return keras.losses.categorical_crossentropy(keras.ops.one_hot(keras.ops.cast(y_true, "int32"), 2), y_pred)

    model.compile("sgd", loss, metrics=["accuracy"])
    assert model.fit(seq, verbose=0).history["accuracy"] == [1]
    assert [output.shape for output in seq.predict(model)] == [(8, 8, 2), (8, 12, 2), (12, 8, 2)]


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize(("layer", "reduce"), LAYERS)
def test_batches_and_layers_follow_keras_data_format(tmp_path, channels_first, layer, reduce):
    table = noisy(tmp_path, [(6, 9), (8, 7)])
    seq = kb.BucketSequence(table, max_shapes=1, pad_value=255, return_mask=True, shuffle=False)
    (x, flags), _ = seq[0]
    assert (x.shape, flags.shape) == ((2, 3, 8, 9), (2, 1, 8, 9))
    images, mask = keras.Input((3, None, None)), keras.Input((1, None, None))
    model = keras.Model([images, mask], [layer()([images, mask]), layer(keepdims=True)(images, mask), images * 1])
    model.save(tmp_path / "model.keras")
    keras.config.set_image_data_format("channels_last")
    pooled, kept, same = seq.like(table).predict(keras.saving.load_model(tmp_path / "model.keras"))
    originals = [noise(6, 9, 3), noise(8, 7, 3, seed=1)]
    np.testing.assert_allclose(pooled, [reduce(image, axis=(0, 1)) for image in originals], rtol=1e-5)
    assert kept.shape == (2, 3, 1, 1)
    assert all(np.array_equal(found, image.transpose(2, 0, 1)) for found, image in zip(same, originals, strict=True))


def test_a_layer_that_was_saved_without_a_data_format_has_its_channels_last(channels_first):
    assert kb.layers.MaskedGlobalMaxPooling2D.from_config({"keepdims": False}).data_format == "channels_last"


def test_a_packed_transformer_trains_saves_and_ignores_an_images_neighbours(tmp_path):
    table = noisy(tmp_path, [(8, 8), (4, 20), (13, 7), (16, 16), (3, 3), (9, 18), (12, 4)]).assign(
        label=[0, 1] * 3 + [0]
    )
    seq = kb.BucketSequence(table, patch_size=4, tokens_per_row=32, batch_size=3, rescale=1 / 255, workers=0)
    x = {name: keras.Input(part.shape[1:], dtype=part.dtype.name, name=name) for name, part in seq[0][0].items()}
    tokens = keras.layers.Dense(8)(x["patches"]) + kb.layers.GridPositions(8)(x["positions"])
    mask = kb.layers.SegmentAttentionMask()(x["segments"])
    tokens = keras.layers.MultiHeadAttention(2, 4)(tokens, tokens, attention_mask=mask)
    pooled = kb.layers.SegmentPooling(seq.summary().images_per_row)([tokens, x["segments"]])
    model = keras.Model(x, keras.layers.Dense(2, "softmax")(pooled))
    model.compile("adam", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    model.fit(seq, verbose=0)
    model.save(tmp_path / "model.keras")
    together, prepare = seq.predict(model), kb.Preprocessor(seq.get_config())
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    alone = [loaded.predict_on_batch(prepare(Path(name)))[0, 0] for name in table["filename"]]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert np.ptp(together[:, 0]) > 1e-3
    loss, accuracy = model.evaluate(seq.like(table), verbose=0)
    assert loss == pytest.approx(-np.log(together[range(7), table["label"]]).mean(), rel=1e-4)
    assert accuracy == pytest.approx((together.argmax(axis=1) == table["label"]).mean())


def test_positions_tell_apart_all_places_of_a_large_grid():
    places = np.argwhere(np.ones((3, 700))).astype("int32")[None]
    features = keras.ops.convert_to_numpy(
        keras.ops.cast(kb.layers.GridPositions(16, dtype="mixed_bfloat16")(places), "float32")
    )
    assert features.shape == (1, 2100, 16) and len(np.unique(features[0], axis=0)) == 2100
