"""The model says whether its scores are logits, and the values never do."""

import keras
import numpy as np
import pytest
import torch
from helpers import painted, sequence
from keras import layers

import keras_buckets as kb

SIGMOID = 1 / (1 + np.exp(-0.3))


@pytest.fixture
def table(tmp_path):
    return painted(tmp_path, [(8, 8)] * 2).assign(label=["no", "yes"])


def constant(*head, loss=None, activation=None):
    """A model whose only Dense layer gives 0.3, which could be a logit or a probability."""
    dense = layers.Dense(1, activation, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(0.3))
    model = keras.Sequential([keras.Input((None, None, 1)), layers.GlobalMaxPooling2D(), dense, *head])
    if loss is not None:
        model.compile(loss=loss)
    return model


@pytest.mark.parametrize(
    ("make", "predicted", "confidence"),
    [
        (constant, "yes", SIGMOID),
        (lambda: constant(activation="sigmoid"), "yes", SIGMOID),
        (lambda: constant(keras.Sequential([layers.Activation("sigmoid")]), layers.Flatten()), "yes", SIGMOID),
        (lambda: constant(layers.ReLU(), loss=keras.losses.BinaryCrossentropy(from_logits=True)), "yes", SIGMOID),
        (lambda: constant(layers.ReLU(), loss="binary_crossentropy"), "no", 0.7),
    ],
)
def test_a_keras_model_tells_by_its_last_layer_or_its_loss(table, make, predicted, confidence):
    result = sequence(table, label_mode="binary").predict_table(make())
    assert result["predicted"].tolist() == [predicted] * 2 and result["confidence"][0] == pytest.approx(confidence)


def test_each_output_has_its_own_kind(table):
    images = keras.Input((None, None, 1))
    logit = constant()(images)
    model = keras.Model(images, {"z": logit, "a": keras.ops.sigmoid(logit)})
    result = sequence(table, y_col={"z": "label", "a": "label"}, label_mode="binary").predict_table(model)
    assert result[["confidence_z", "confidence_a"]].to_numpy() == pytest.approx(np.full((2, 2), SIGMOID))


@pytest.mark.parametrize("ending", ["linear", "layer", "function"])
def test_a_pytorch_module_tells_by_the_layer_that_made_its_output(table, ending):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.squash, self.head = torch.nn.Sigmoid(), torch.nn.Linear(1, 1)
            self.head.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([0.3])})

        def forward(self, x):
            logits = self.head(x[:, :1, 0, 0].float()).squeeze(1)
            return {"linear": logits, "layer": self.squash(logits), "function": logits.sigmoid()}[ending]

    loader, net = kb.BucketLoader(table, framework="torch", label_mode="binary", workers=0), Net()
    if ending == "function":
        with pytest.raises(kb.InputError, match="from_logits"):
            loader.predict_table(net)
    result = loader.predict_table(net, **({"from_logits": False} if ending == "function" else {}))
    assert result["confidence"][0] == pytest.approx(SIGMOID) and not net.head._forward_hooks


@pytest.mark.parametrize("mode", ["binary", "multi"])
def test_a_threshold_needs_an_answer(table, mode):
    seq, scores = sequence(table, label_mode=mode), np.full((2, 1 + (mode == "multi")), 0.3)
    with pytest.raises(kb.InputError, match="from_logits=True or False"):
        seq.predict_table(lambda x: scores)
    found = [seq.predict_table(lambda x: scores, from_logits=each)["predicted"][0] for each in (True, False)]
    assert found == (["yes", "no"] if mode == "binary" else [["no", "yes"], []])
    with pytest.raises(kb.InputError, match="should be probabilities"):
        seq.predict_table(lambda x: scores - 1, from_logits=False)


def test_the_likeliest_class_needs_no_answer(table):
    result = sequence(table, label_mode="int").predict_table(lambda x: np.array([[0.2, 0.8], [9, -3]]), top_k=2)
    assert result["predicted"].tolist() == ["yes", "no"] == result["predicted_2"].tolist()[::-1]
    assert result["confidence"].isna().all()
