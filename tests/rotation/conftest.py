import json

import keras
import numpy as np
import pytest

import keras_buckets as kb


def save_model(model, path):
    model.save(path)
    sample = kb.build_index([np.zeros((8, 8), np.uint8)]).assign(label=0)
    config = kb.BucketLoader(sample, color_mode="grayscale", class_names=[0, 90, 180, 270]).get_config()
    path.with_suffix(".buckets.json").write_text(json.dumps(config))
    return path


@pytest.fixture
def corner_model(tmp_path, monkeypatch):
    """Finds the dark corner of a page, which is the top left one when it is upright."""
    monkeypatch.chdir(tmp_path)
    images = keras.Input((None, None, 1))
    corners = keras.layers.Flatten()(keras.layers.AveragePooling2D(20)(keras.layers.Resizing(40, 40)(images)))
    model = keras.Model(images, keras.layers.Dense(4, "softmax", use_bias=False)(corners))
    model.set_weights([-0.1 * np.eye(4)[:, [0, 2, 3, 1]]])
    return save_model(model, tmp_path / "model.keras")


@pytest.fixture
def always(tmp_path):
    """Makes a model that gives one angle for every page."""

    def model_for(angle):
        pooling = keras.layers.GlobalAveragePooling2D()
        model = keras.Sequential([keras.Input((None, None, 1)), pooling, keras.layers.Dense(4, "softmax")])
        model.set_weights([np.zeros((1, 4)), 20 * np.eye(4)[angle // 90]])
        return save_model(model, tmp_path / f"always_{angle}.keras")

    return model_for
