"""The other kinds of targets and inputs, inside Keras's own loops."""

import itertools

import keras
import numpy as np
import pytest
from helpers import painted, sequence
from keras import layers, ops
from models import brightest, tally
from PIL import Image

import keras_buckets as kb

pytestmark = pytest.mark.backend


def chance_of(text, chances):
    """By trying every path. `chances` is (steps, classes), and class 0 is the blank."""
    total = 0
    for path in itertools.product(range(chances.shape[1]), repeat=len(chances)):
        if [code for code, _ in itertools.groupby(path) if code] == text:
            total += chances[np.arange(len(path)), path].prod()
    return total


def test_ctc_reads_the_blank_and_the_lengths_as_they_are_meant(tmp_path):
    texts = ["abba", "b", "aa", "ab"]
    seq = sequence(painted(tmp_path, [(4, 6)] * 4).assign(label=texts), label_mode="text", shuffle=False)
    logits = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)
    chances = np.exp(logits) / np.exp(logits).sum(axis=2, keepdims=True)
    expected = [
        -np.log(chance_of([" ab".index(c) for c in text], each)) for text, each in zip(texts, chances, strict=True)
    ]
    found = keras.losses.CTC(reduction=None)(seq[0][1], logits)
    np.testing.assert_allclose(ops.convert_to_numpy(found), expected, rtol=1e-4)


def test_a_model_learns_to_read(tmp_path):
    texts = ["a", "ab", "ba", "bb", "aab", "bab"]
    for text in texts:
        columns = [column for letter in text for column in ([255 * (letter == "a"), 255 * (letter == "b")], [0, 0])]
        Image.fromarray(np.array(columns, np.uint8).T).save(tmp_path / f"{text}.png")
    table = kb.build_index([tmp_path / f"{text}.png" for text in texts]).assign(text=texts)
    seq = sequence(table, label_mode="text", rescale=1 / 255, max_shapes=1, text_stride=1)
    lines = keras.Input((2, None, 1))
    model = keras.Model(lines, ops.squeeze(layers.Conv2D(3, (2, 1), kernel_initializer="zeros")(lines), 1))
    model.compile(keras.optimizers.Adam(0.3), keras.losses.CTC())
    model.fit(seq, epochs=25, verbose=0)
    assert seq.predict_table(model)["predicted"].tolist() == texts


@pytest.mark.parametrize("options", [{"scales": (0.5, 1, 2)}, {"crop": (6, 6)}, {"height": 4, "scales": (1, 2)}])
def test_fit_sees_each_row_once_at_any_size(tmp_path, options):
    seq = sequence(painted(tmp_path, [(8, 8)] * 6), batch_size=2, **options)
    logs = brightest().fit(seq, epochs=2, verbose=0).history
    assert tally(logs, 6, epoch=0) == tally(logs, 6, epoch=1) == [1] * 6


def test_an_image_and_a_column(tmp_path):
    table = painted(tmp_path).assign(age=np.arange(11.0), label=np.arange(11.0) * 2)
    inputs = {"image": keras.Input((None, None, 1), name="image"), "age": keras.Input((), name="age")}
    model = keras.Model(inputs, layers.GlobalMaxPooling2D()(inputs["image"])[:, 0] + inputs["age"])
    model.compile(loss="mae")
    seq = sequence(table, inputs=["age"], max_shapes=1)
    assert model.evaluate(seq, verbose=0) == 0 and seq.predict(model).tolist() == table["label"].tolist()


def test_a_caption_reaches_tensorflow_and_is_refused_elsewhere(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4).assign(caption=list("abca"), label=[1.0, 3.0, 5.0, 4.0])
    seq = sequence(table, inputs=["caption"], batch_size=2)
    if keras.backend.backend() != "tensorflow":
        with pytest.raises(kb.InputError, match=r"caption.*only on TensorFlow"):
            brightest().evaluate(seq, verbose=0)
        return
    inputs = {
        "image": keras.Input((None, None, 1), name="image"),
        "caption": keras.Input((), dtype="string", name="caption"),
    }
    codes = ops.cast(layers.StringLookup(vocabulary=list("abc"))(inputs["caption"]), "float32")
    model = keras.Model(inputs, layers.GlobalMaxPooling2D()(inputs["image"])[:, 0] + codes)
    model.compile(loss="mae", jit_compile=False)
    assert model.evaluate(seq, verbose=0) == model.evaluate(seq.to_tf_dataset(), verbose=0) == 0
    assert seq.predict(model).tolist() == table["label"].tolist()


def test_padding_adds_nothing_to_the_loss_of_pairs(tmp_path):
    table = painted(tmp_path, [(4, 8), (8, 4)])
    seq = sequence(table, y_col="filename", label_mode="image", max_shapes=1, pad_value=100)
    images = keras.Input((None, None, 1))
    model = keras.Model(images, ops.minimum(images, 50))  # It is wrong on the padding alone.
    model.compile(loss="mae")
    assert model.evaluate(seq, verbose=0) == 0


def test_boxes_reach_a_loss(tmp_path):
    table = painted(tmp_path, [(8, 8), (8, 12)]).assign(boxes=[[[0, 0, 4, 4]], [[1, 1, 5, 5]]], label=[["a"], ["b"]])
    images = keras.Input((None, None, 1))
    row = layers.GlobalMaxPooling2D()(images)
    model = keras.Model(images, {"boxes": row[:, :, None] + np.float32([0, 0, 4, 4]), "labels": row})
    model.compile(loss={"boxes": "mae", "labels": "mae"})
    assert model.evaluate(sequence(table, label_mode="boxes"), verbose=0, return_dict=True)["loss"] == 0


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in ("MixUp", "CutMix") if hasattr(layers, kind)])
def test_mixing_mixes_the_labels_too(tmp_path, kind, wrapped):
    layer = getattr(layers, kind)(seed=1, **({"alpha": 2.0} if kind == "MixUp" else {}))
    layer = layers.Pipeline([layers.RandomFlip(), layer]) if wrapped else layer
    table = painted(tmp_path, [(64, 64)] * 8)
    x, y = sequence(table, label_mode="categorical", batch_transform=layer)[0]
    assert (y.max(axis=1) < 0.95).any()
    np.testing.assert_allclose(y @ np.arange(8), x.mean(axis=(1, 2, 3)), atol=0.3)
    with pytest.raises(kb.InputError, match='label_mode="categorical"'):
        sequence(table, label_mode="int", batch_transform=layer)


def test_other_layers_and_functions_get_the_images_alone(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4)
    for transform in (layers.Rescaling(2.0), layers.Lambda(lambda x: x * 2), lambda x: x * 2):
        x, y = sequence(table, label_mode="int", batch_transform=transform)[0]
        assert x[:, 0, 0, 0].tolist() == (2 * y).tolist() and y.dtype == np.int32
