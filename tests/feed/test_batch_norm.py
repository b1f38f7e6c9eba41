"""A model with BatchNormalization is as good as its log says, however `fit` ends."""

import keras
import numpy as np
import pytest
from helpers import painted, sequence
from keras import layers

import keras_buckets as kb
from keras_buckets.feed import keras_internals

pytestmark = pytest.mark.backend
NOTICE = "would mislead BatchNormalization"


def papers(rows=512, batch_size=32, **options):
    """Tall pages are on darker paper than wide ones. On either paper, the brighter pages are of class 1."""
    rng, labels = np.random.default_rng(0), np.arange(rows) // 2 % 2
    kinds = [(60, (6, 4)), (180, (4, 6))] * (rows // 2)
    images = [np.full(s, p + 40 * n + rng.integers(-5, 6), np.uint8) for (p, s), n in zip(kinds, labels, strict=True)]
    table = kb.build_index(images).assign(label=labels)
    return kb.BucketSequence(table, color_mode="grayscale", batch_size=batch_size, workers=0, **options)


def classifier():
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(64, "relu", bias_initializer=keras.initializers.RandomNormal(stddev=0.2))
    nested = keras.Sequential([layers.BatchNormalization(momentum=0.9), layers.GlobalAveragePooling2D()])
    model = keras.Sequential([keras.Input((None, None, 1)), nested, hidden, layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def accuracy(model, seq):
    return (seq.predict(model).argmax(axis=1) == seq.table["label"]).mean()


def normaliser(**options):
    """A model that learns nothing but its statistics, and its layer."""
    norm = layers.BatchNormalization(**options)
    model = keras.Sequential([keras.Input((None, None, 1)), norm, layers.GlobalAveragePooling2D()])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model, norm


def statistics(norm):
    return [float(each.numpy()[0]) for each in (norm.moving_mean, norm.moving_variance)]


def test_the_model_is_as_good_as_its_log_and_says_why(capsys):
    seq, model = papers(), classifier()
    log = model.fit(seq, epochs=15, verbose=0).history["accuracy"][-1]
    assert accuracy(model, seq) >= log - 0.05 >= 0.65
    assert [NOTICE in line for line in capsys.readouterr().err.splitlines()].count(True) == 1


def test_as_is_shows_the_fault(capsys):
    seq, model = papers(batch_norm="as_is"), classifier()
    log = model.fit(seq, epochs=4, verbose=0).history["accuracy"][-1]
    assert accuracy(model, seq) < log - 0.2
    assert NOTICE not in capsys.readouterr().err


def test_a_single_epoch():
    seq, model = papers(3000, 16), classifier()
    log = model.fit(seq, verbose=0).history["accuracy"][-1]
    assert accuracy(model, seq) >= max(log - 0.05, 0.7)


def test_early_stopping_and_checkpoints_keep_a_good_model(tmp_path):
    seq, model, path = papers(), classifier(), tmp_path / "best.keras"
    stop = keras.callbacks.EarlyStopping("val_accuracy", patience=7, restore_best_weights=True)
    callbacks = [stop, keras.callbacks.ModelCheckpoint(path, "val_accuracy", save_best_only=True)]
    logs = model.fit(seq, validation_data=seq.like(seq.table), epochs=100, callbacks=callbacks, verbose=0).history
    assert len(logs["loss"]) < 50 and len(callbacks) == 2
    assert accuracy(model, seq) == accuracy(keras.saving.load_model(path), seq) == max(logs["val_accuracy"])
    assert accuracy(model, seq) >= max(logs["accuracy"][stop.best_epoch] - 0.05, 0.7)


@pytest.mark.parametrize("explicit", [False, True])
def test_after_ctrl_c_the_layer_is_as_keras_made_it(tmp_path, explicit):
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    seq, (model, norm) = sequence(painted(tmp_path)), normaliser(momentum=0.5)
    before = norm.get_config()
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        model.fit(seq, verbose=0, callbacks=[*callbacks, *[seq.batch_norm_callback(after=0)] * explicit])
    assert norm.get_config() == before and "call" not in vars(norm)
    x = np.full((2, 4, 4, 1), 100, "float32")
    for step in (lambda: model.train_on_batch(x, x[:, 0, 0]), lambda: model.fit(x, x[:, 0, 0], verbose=0)):
        getattr(model, "jax_state_sync", lambda: None)()
        mean = statistics(norm)[0]
        step()
        assert statistics(norm)[0] == pytest.approx((mean + 100) / 2)


def test_the_statistics_are_those_of_all_shapes(tmp_path):
    """Each shape has greys of its own, so that no batch has the statistics of all."""
    seq, (model, norm) = sequence(painted(tmp_path, [(4, 4)] * 32 + [(4, 6)] * 32), batch_size=2), normaliser()
    model.fit(seq, epochs=10, verbose=0)
    assert statistics(norm) == pytest.approx([np.mean(range(64)), np.var(range(64))], rel=0.1)


@pytest.mark.parametrize("options", [{}, {"center": False, "scale": False}, {"dtype": "mixed_bfloat16"}, {"axis": 1}])
def test_training_gives_the_loss_of_inference(tmp_path, options):
    seq = sequence(painted(tmp_path, [(4, 4)] * 4 + [(4, 6)] * 4), batch_size=4, rescale=0.1, shuffle=False)
    norm = layers.BatchNormalization(**options)
    model = keras.Sequential([keras.Input((4, None, 1)), norm, layers.GlobalAveragePooling2D(dtype="float32")])
    norm.moving_variance.assign(norm.moving_variance * 0.05)
    norm.moving_mean.assign(norm.moving_mean + 0.3)
    model.compile(keras.optimizers.SGD(0.0), "mae")
    expected = model.test_on_batch(*seq[0])
    logs = model.fit(seq, steps_per_epoch=1, shuffle=False, verbose=0).history
    assert logs["loss"][0] == pytest.approx(expected, rel=0.02)


def test_the_statistics_come_to_rest_with_the_learning_rate(tmp_path):
    seq, (model, norm), seen = sequence(painted(tmp_path), batch_size=2), normaliser(), []
    rates = keras.optimizers.schedules.CosineDecay(0.0, len(seq), warmup_target=1e-3, warmup_steps=len(seq))
    model.compile(keras.optimizers.SGD(rates), "mae")
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(statistics(norm)))
    model.fit(seq, epochs=3, verbose=0, callbacks=[look])
    assert seen[0][1] > 3 and seen[0] != seen[1] == pytest.approx(seen[2])


def test_a_layer_that_a_callback_unfreezes_is_cured_from_then_on(tmp_path):
    (model, norm), seq = normaliser(trainable=False), sequence(painted(tmp_path))
    model.add(layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.0), "mae", jit_compile=keras.backend.backend() != "torch")

    def unfreeze(epoch, logs):
        norm.trainable = True
        norm.gamma.trainable = norm.beta.trainable = False
        model.make_train_function(force=True)

    model.fit(seq, epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=unfreeze)])
    assert statistics(norm)[0] > 1  # With its own momentum, the layer would still be near 0.


def test_random_samples_and_frozen_layers_are_left_alone(tmp_path, capsys):
    model, norm = normaliser(momentum=0.5)
    model.fit(sequence(painted(tmp_path, [(4, 4)] * 4)), verbose=0)
    assert statistics(norm)[0] == pytest.approx(1.5 / 2)
    model, norm = normaliser(trainable=False)
    model.add(layers.Dense(1))
    model.compile("sgd", "mae")
    model.fit(sequence(painted(tmp_path)), verbose=0)
    assert statistics(norm) == [0, 1] and NOTICE not in capsys.readouterr().err


def test_a_subclass_of_the_layer_keeps_its_own_call(tmp_path):
    class Doubling(layers.BatchNormalization):
        def call(self, inputs, training=None):
            return super().call(2 * inputs, training=training)

    original, norm = layers.BatchNormalization.call, Doubling()
    model = keras.Sequential([keras.Input((None, None, 1)), norm, layers.GlobalAveragePooling2D()])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    model.fit(sequence(painted(tmp_path)), epochs=5, verbose=0)
    assert statistics(norm)[0] == pytest.approx(10, abs=2) and layers.BatchNormalization.call is original


def test_a_layer_that_is_made_in_build_and_called_twice(tmp_path, capsys):
    class Twins(keras.Model):
        def build(self, shape):
            self.norm = layers.BatchNormalization()
            self.norm.build(shape)

        def call(self, x, training=False):
            x = keras.ops.cast(x, "float32")
            return keras.ops.mean(self.norm(x, training=training) + self.norm(x + 1, training=training), axis=(1, 2))

    model = Twins()
    model.compile("sgd", "mae")
    assert np.isfinite(model.fit(sequence(painted(tmp_path)), verbose=0).history["loss"][0])
    assert NOTICE in capsys.readouterr().err and statistics(model.norm)[0] > 0.25


def test_the_callback_freezes_the_statistics_in_the_middle_of_an_epoch(tmp_path, capsys):
    seq, model, seen = sequence(painted(tmp_path), batch_size=2), normaliser()[0], []
    model.compile(keras.optimizers.SGD(0.01), "mae")

    class Look(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append([float(each[0]) for each in self.model.get_weights()])

    model.fit(seq, verbose=0, callbacks=[seq.batch_norm_callback(after=0.5), Look()])
    assert len(seen) == 6 and seen[1][2:] != seen[2][2:] == seen[5][2:] and seen[4][:2] != seen[5][:2]
    assert NOTICE not in capsys.readouterr().err


def test_a_keras_that_is_not_understood_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(keras_internals, "_ADAPTER_MODULE", "keras.src.elsewhere")
    (model, norm), table = normaliser(), painted(tmp_path)
    with pytest.raises(kb.InputError, match=r"callbacks=\[seq.batch_norm_callback\(\)\]"):
        model.fit(sequence(table), verbose=0)
    seq = sequence(table)
    model.fit(seq, verbose=0, callbacks=[seq.batch_norm_callback()])
    assert statistics(norm)[0] > 1  # With its own momentum, the layer would still be near 0.
