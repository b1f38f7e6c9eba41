"""Models that report what they were given."""

import keras
import numpy as np
from keras import ops

ROWS = 64


class Tally(keras.metrics.Metric):
    """Sums each label's weight. An image whose pixels are not its label counts a thousand times."""

    def __init__(self):
        super().__init__(name="tally")
        self.seen = self.add_variable((ROWS,), "zeros", name="seen")

    def update_state(self, y_true, y_pred, sample_weight=None):
        labels, pixels = ops.cast(ops.reshape(y_true, (-1,)), "float32"), ops.reshape(y_pred, (-1,))
        weight = 1 + 999 * ops.cast(ops.abs(labels - pixels) > 0.1, "float32")
        if sample_weight is not None:
            weight = weight * ops.reshape(sample_weight, (-1,))
        self.seen.assign_add(ops.sum(ops.one_hot(ops.cast(labels, "int32"), ROWS) * weight[:, None], axis=0))

    def result(self):
        seen = self.seen + 0  # A copy: on PyTorch, validation would write through a view into the training logs.
        return {f"row{row}": weight for row, weight in enumerate(ops.unstack(seen))}


def tally(logs, rows, prefix="", epoch=None):
    values = [logs[f"{prefix}row{row}"] for row in range(rows)]
    return np.round([float(value if epoch is None else value[epoch]) for value in values], 3).tolist()


def brightest(metrics=True):
    """A new model whose output is an image's brightest pixel, and stays so."""
    images = keras.Input((None, None, 1))
    output = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(keras.layers.GlobalMaxPooling2D()(images))
    model = keras.Model(images, output)
    model.compile(keras.optimizers.SGD(0.0), "mse", weighted_metrics=[Tally()] if metrics else None)
    return model


def identity():
    images = keras.Input((None, None, 1))
    return keras.Model(images, keras.layers.Rescaling(1.0)(images))
