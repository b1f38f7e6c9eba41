"""The invariants as a model sees them, inside Keras's own loops."""

import itertools
import os

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import MIXED, epoch_bytes, painted, sequence
from models import Tally, brightest, identity, tally

import keras_buckets as kb

pytestmark = pytest.mark.backend
POOLS = [{"workers": 3, "use_multiprocessing": False}, {"workers": 2, "use_multiprocessing": True}]


class Recording(kb.BucketSequence):
    def __init__(self, table, **options):
        super().__init__(table, label_mode="raw", color_mode="grayscale", **options)
        self.given = []

    def __getitem__(self, index):
        batch = super().__getitem__(index)
        self.given.append((index, batch[1].tolist()))
        return batch


def plan_of(table, epoch, **options):
    seq = sequence(table, **options)
    seq.set_epoch(epoch)
    return [(index, seq.rows(index).tolist()) for index in range(len(seq))]


def epoch_of(seq):
    return seq.state_dict()["epoch"]


@pytest.mark.parametrize("pool", POOLS)
def test_fit_and_validation_see_each_row_once_with_its_label(tmp_path, pool):
    table = painted(tmp_path)
    with sequence(table, batch_size=2, max_queue_size=3, **pool) as seq, seq.like(table) as validation:
        logs = brightest().fit(seq, validation_data=validation, epochs=3, verbose=0).history
    for epoch, prefix in itertools.product(range(3), ("", "val_")):
        assert tally(logs, 12, prefix, epoch) == [1] * 11 + [0]


@pytest.mark.parametrize("pool", POOLS)
def test_the_first_evaluate_of_a_fresh_model_is_right(tmp_path, pool):
    with sequence(painted(tmp_path, [(8, 8)] * 16), batch_size=2, max_queue_size=3, **pool) as seq:
        assert tally(brightest().evaluate(seq, verbose=0, return_dict=True), 16) == [1] * 16


@pytest.mark.parametrize("rows", [4, 8, 16])
def test_epoch_k_of_fit_is_the_plans_epoch_k(tmp_path, rows):
    table = painted(tmp_path, [(8, 8)] * rows)
    seq, model = Recording(table, batch_size=4, workers=2), brightest(False)
    for calls, epochs in ((0, 2), (2, 1), (3, 1)):
        model.fit(seq, epochs=epochs, verbose=0)
        for back in range(epochs):
            given = seq.given[len(seq.given) - (back + 1) * len(seq) :][: len(seq)]
            assert sorted(given) == plan_of(table, calls + epochs - 1 - back, batch_size=4)
        model.predict(seq, verbose=0)
        assert epoch_of(seq) == calls + epochs
    assert plan_of(table, 0, batch_size=4) != plan_of(table, 1, batch_size=4)


def test_steps_per_epoch_goes_through_all_rows_before_reshuffling(tmp_path):
    seq = sequence(painted(tmp_path, [(8, 8)] * 24), batch_size=2, workers=2)
    logs = brightest().fit(seq, steps_per_epoch=4, epochs=6, verbose=0).history
    for first in (0, 3):
        assert np.sum([tally(logs, 24, "", first + k) for k in range(3)], axis=0).tolist() == [1] * 24
    assert epoch_of(seq) == 2


def test_a_half_read_epoch_ends_when_keras_starts_again(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    table, model = painted(tmp_path, [(8, 8)] * 60), brightest()
    seq = Recording(table, batch_size=2, workers=2)
    seq[0]  # A look does not count.
    model.fit(seq, epochs=5, verbose=0, callbacks=[Stop()])
    assert tally(model.fit(seq, verbose=0).history, 60, "", 0) == [1] * 60
    assert sorted(seq.given[-30:]) == plan_of(table, 1, batch_size=2)
    model.fit(seq, steps_per_epoch=2, verbose=0)
    seq.set_epoch(7)
    seq[0]
    model.fit(seq, verbose=0)
    assert sorted(seq.given[-30:]) == plan_of(table, 7, batch_size=2)


def test_a_user_who_reads_workers_does_not_disturb_the_epoch(tmp_path):
    seq = sequence(painted(tmp_path, [(8, 8)] * 8), batch_size=2)
    shown = []
    look = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: shown.append(seq.workers))
    brightest(False).fit(seq, epochs=2, verbose=0, callbacks=[look])
    assert epoch_of(seq) == 2 and set(shown) == {1}


@pytest.mark.parametrize(
    "sizes",
    [[(8, 8)], [(8, 8)] * 4, [(8, 8)] * 4 + [(8, 16)] * 2 + [(16, 8)] * 2, [(8, 16), (8, 8), (16, 8)]],
    ids=["one image", "one size", "sorted by size", "no partner for batch 0"],
)
def test_fit_evaluate_and_predict_take_any_order_of_sizes(tmp_path, sizes):
    seq, model = sequence(painted(tmp_path, sizes), batch_size=2, shuffle=False), brightest()
    assert tally(model.fit(seq, verbose=0).history, len(sizes), "", 0) == [1] * len(sizes)
    assert model.evaluate(seq, verbose=0, return_dict=True)["loss"] == 0
    assert seq.predict(model)[:, 0].tolist() == list(range(len(sizes)))


def test_model_predict_gives_the_tables_order_or_is_refused(tmp_path):
    model, alike = brightest(False), painted(tmp_path / "alike", [(8, 8)] * 7)
    assert model.predict(sequence(alike, batch_size=2), verbose=0)[:, 0].tolist() == list(range(7))
    for seq in (
        sequence(painted(tmp_path / "mixed"), shuffle=False),
        sequence(alike, batch_size=2, remainder="fill"),
        sequence(alike, batch_size=2, remainder="drop"),
        sequence(alike, on_error="skip"),
    ):
        with pytest.raises(kb.InputError, match=r"Use seq\.predict"):
            model.predict(seq, verbose=0)
    x, same = np.arange(9, dtype="float32")[:, None], keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    assert (same.predict(kb.ArraySequence(x, batch_size=2, transform=np.negative), verbose=0) == -x).all()
    with pytest.raises(kb.InputError, match="transform is random"):
        same.predict(kb.ArraySequence(x, transform=lambda x, rng: x + rng.random()), verbose=0)


def test_class_weight_from_fit_or_from_the_sequence(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4)
    logs = brightest().fit(sequence(table, label_mode="int"), class_weight={1: 3.0}, verbose=0).history
    assert tally(logs, 4, "", 0) == [1, 3, 1, 1]
    own = sequence(table.assign(w=[2, 1, 1, 0.5]), label_mode="int", class_weight={1: 3.0}, weight_col="w")
    assert tally(brightest().fit(own, verbose=0).history, 4, "", 0) == [2, 3, 1, 0.5]


def test_filler_changes_neither_loss_nor_weighted_metrics(tmp_path):
    table = painted(tmp_path).assign(label=np.arange(11.0) ** 2, w=np.linspace(0.5, 2, 11))
    model = brightest(False)
    model.compile(keras.optimizers.SGD(0.0), "mse", weighted_metrics=["mae"])
    plain, filled = (sequence(table, batch_size=4, weight_col="w", remainder=how) for how in ("keep", "fill"))
    assert {len(x) for x, _, _ in filled} == {4}
    expected = model.evaluate(plain, verbose=0)
    assert expected[0] == pytest.approx(np.mean((table["label"] - np.arange(11)) ** 2 * table["w"]))
    assert model.evaluate(filled, verbose=0) == pytest.approx(expected)
    assert model.fit(filled, verbose=0).history["loss"][0] == pytest.approx(expected[0])


def test_skipped_rows_have_no_weight_in_fit(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 6)
    os.remove(table["filename"][4])
    seq = sequence(table, batch_size=2, on_error="skip", workers=2)
    with pytest.warns(kb.BucketsWarning, match="004.png"):
        assert len(list(seq)) == 3
    assert tally(brightest().fit(seq, verbose=0).history, 6, "", 0) == [1, 1, 1, 1, 0, 1]
    np.testing.assert_array_equal(seq.predict(brightest())[:, 0], [0, 1, 2, 3, np.nan, 5])


@pytest.mark.filterwarnings("ignore:remainder=")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"remainder": "drop"},
        {"max_shapes": 1, "remainder": "fill"},
        {"balance": "kind"},
        {"rank": 1, "world_size": 2},
    ],
)
def test_predict_is_in_table_order_whatever_the_options(tmp_path, options):
    seq = sequence(painted(tmp_path).assign(kind=[0] * 9 + [1] * 2), batch_size=3, workers=4, **options)
    before = epoch_bytes(seq)
    assert seq.predict(brightest())[:, 0].tolist() == list(range(11))
    assert epoch_of(seq) == 1 and epoch_bytes(seq) == before


@pytest.mark.parametrize("options", [{}, {"max_shapes": 1, "pad_value": 99}, {"multiple_of": 5, "pad_value": 99}])
def test_per_pixel_outputs_come_back_at_each_images_size(tmp_path, options):
    outputs = sequence(painted(tmp_path), **options).predict(identity())
    assert [output.shape for output in outputs] == [(*size, 1) for size in MIXED]
    assert [np.unique(output).tolist() for output in outputs] == [[row] for row in range(11)]


def test_several_outputs(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 5).assign(kind=list("ababa"), a=1.0, b=2.0)
    seq = sequence(
        table,
        y_col={"kind": "kind", "box": ["a", "b"]},
        label_mode={"kind": "int", "box": "raw"},
        batch_size=4,
        remainder="fill",
    )
    images = keras.Input((None, None, 1))
    pooled = keras.layers.GlobalMaxPooling2D()(images)
    outputs = {
        "kind": keras.layers.Dense(2, "softmax", name="kind")(pooled),
        "box": keras.layers.Dense(2, name="box")(pooled),
    }
    model = keras.Model(images, outputs)
    model.compile("sgd", {"kind": "sparse_categorical_crossentropy", "box": "mse"})
    assert np.isfinite(model.fit(seq, verbose=0).history["loss"][0])
    assert seq.class_names == {"kind": ["a", "b"], "box": None}
    served = seq.like(table[["filename"]])
    assert {key: value.shape for key, value in served.predict(model).items()} == {"kind": (5, 2), "box": (5, 2)}


def test_a_keras_layer_as_batch_transform(tmp_path):
    seq = sequence(painted(tmp_path, [(8, 8)] * 4), batch_transform=keras.layers.RandomFlip(), **POOLS[1])
    assert tally(brightest().fit(seq, verbose=0).history, 4, "", 0) == [1] * 4
    seq.close()


def test_array_sequence_with_several_inputs():
    x = {"a": np.arange(20, dtype="float32")[:, None], "b": np.zeros((20, 2), "int8")}
    inputs = {"a": keras.Input((1,), name="a"), "b": keras.Input((2,), name="b")}
    model = keras.Model(
        inputs, brightest()(keras.layers.Reshape((1, 3, 1))(keras.layers.Concatenate()(list(inputs.values()))))
    )
    model.compile(keras.optimizers.SGD(0.0), "mse", weighted_metrics=[Tally()])
    logs = model.fit(kb.ArraySequence(x, np.arange(20), batch_size=8), epochs=2, verbose=0).history
    assert tally(logs, 20, "", 0) == tally(logs, 20, "", 1) == [1] * 20
    assert model.predict(kb.ArraySequence(x, shuffle=False), verbose=0)[:, 0].tolist() == list(range(20))


def test_two_ranks_meet_the_same_shapes_in_fit_or_are_refused(tmp_path):
    ranks = [Recording(painted(tmp_path), batch_size=1, rank=rank, world_size=2, workers=0) for rank in range(2)]
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
        with pytest.raises(kb.InputError, match="shuffle=False"):
            brightest(False).fit(ranks[0], verbose=0)
        return
    for seq in ranks:
        brightest(False).fit(seq, verbose=0)
    first, second = ([MIXED[labels[0]] for _, labels in seq.given] for seq in ranks)
    assert first == second


@pytest.mark.parametrize("with_callback", [False, True])
def test_the_epoch_is_fits_own(tmp_path, with_callback):
    table, model = painted(tmp_path, [(8, 8)] * 8), brightest(False)
    seq = Recording(table, batch_size=2, workers=0)
    list(seq)
    for first in (0, 5, 2):
        callbacks = [seq.epoch_callback()] * with_callback
        model.fit(seq, initial_epoch=first, epochs=first + 2, shuffle=False, verbose=0, callbacks=callbacks)
        assert seq.given[-8:] == plan_of(table, first, batch_size=2) + plan_of(table, first + 1, batch_size=2)


def test_set_epoch_in_a_callback_overrules_fit(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 8)
    seq = Recording(table, batch_size=2, workers=0)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seq.set_epoch(9))
    brightest(False).fit(seq, initial_epoch=1, epochs=3, shuffle=False, verbose=0, callbacks=[callback])
    assert seq.given[-8:] == plan_of(table, 9, batch_size=2) * 2


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="JAX traces once for each compile")
def test_compiles_are_as_many_as_the_summary_says(tmp_path):
    traced = []

    def loss(y_true, y_pred):
        traced.append(y_true.shape)
        return (y_true - y_pred) ** 2

    sizes = [(8 + row % 7, 8 + row % 11) for row in range(60)]
    table, model = painted(tmp_path, sizes), brightest(False)
    with pytest.warns(kb.BucketsWarning, match="60 distinct shapes.*max_shapes"):
        sequence(table, shuffle=False)
    seq = sequence(table, batch_size=8, max_shapes=4, remainder="fill")
    model.compile("sgd", loss)
    model.fit(sequence(table.head(1)), verbose=0)  # Building traces too.
    traced.clear()
    model.fit(seq, epochs=3, verbose=0)
    assert len(traced) == seq.summary().compiled_shapes == 4


def reads_of(seq, model):
    def loop():
        for _ in seq:
            pass
        seq.on_epoch_end()

    other = brightest(False)
    return {
        "predict": lambda: model.predict(seq, verbose=0),
        "evaluate": lambda: other.evaluate(seq, verbose=0),
        "seq.predict": lambda: seq.predict(model),
        "loop": loop,
        "one batch": lambda: next(iter(seq)),
        "by index": lambda: [seq[index] for index in range(len(seq))],
    }


@pytest.mark.parametrize("read", ["validation", *reads_of(None, None)])
@pytest.mark.parametrize("steps", [None, 4])
def test_no_other_reader_disturbs_the_running_fit(tmp_path, read, steps):
    seq, model = sequence(painted(tmp_path, [(8, 8)] * 24), batch_size=2, workers=2), brightest()
    action, per_pass = reads_of(seq, model).get(read, lambda: None), 12 // (steps or 12)
    callback = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: action(), on_epoch_end=lambda *_: action())
    how = {"validation_data": seq} if read == "validation" else {}
    logs = model.fit(seq, steps_per_epoch=steps, epochs=2 * per_pass, verbose=0, callbacks=[callback], **how).history
    for first in (0, per_pass):
        assert np.sum([tally(logs, 24, "", first + k) for k in range(per_pass)], axis=0).tolist() == [1] * 24
    assert epoch_of(seq) == 2
    assert read != "validation" or tally(logs, 24, "val_", 1) == [1] * 24


def test_a_loop_in_the_middle_of_an_epoch_does_not_freeze_it(tmp_path):
    seq = sequence(painted(tmp_path, [(8, 8)] * 8), batch_size=2)
    look = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: next(iter(seq)))
    brightest(False).fit(seq, epochs=3, verbose=0, callbacks=[look])
    assert epoch_of(seq) == 3


@pytest.mark.skipif(
    keras.backend.backend() == "torch" and keras.__version__.startswith("3.8."),
    reason="This Keras refuses steps_per_execution on PyTorch.",
)
def test_passes_are_counted_with_steps_per_execution(tmp_path):
    seq, model = sequence(painted(tmp_path, [(8, 8)] * 24), batch_size=2), brightest()
    model.compile(keras.optimizers.SGD(0.0), "mse", weighted_metrics=[Tally()], steps_per_execution=3)
    logs = model.fit(seq, steps_per_epoch=4, epochs=6, verbose=0).history
    for first in (0, 2, 4):  # Keras rounds 4 steps up to 6, which is half of a pass.
        assert np.add(tally(logs, 24, "", first), tally(logs, 24, "", first + 1)).tolist() == [1] * 24
    assert epoch_of(seq) == 3


def test_serving_does_not_fill_a_batch_for_one_image(tmp_path):
    table, lengths = painted(tmp_path, [(8, 8)] * 5 + [(9, 9)]), []
    seq = sequence(table, batch_size=4, remainder="fill")
    one = table[["filename"]].tail(1)
    for served in (seq.like(one), kb.BucketSequence.from_config(seq.get_config(), one)):
        assert served[0].shape == (1, 9, 9, 1)
    assert len(seq.like(one, remainder="fill")[0]) == 4
    assert seq.predict(lambda x: lengths.append(len(x)) or x.max(axis=(1, 2, 3))).tolist() == list(range(6))
    assert sorted(lengths) == [1, 4, 4]  # A shape with a full batch is still filled, which saves a compile.
    images = keras.Input((None, None, 1), batch_size=4)
    assert seq.like(one).predict(keras.Model(images, keras.layers.GlobalMaxPooling2D()(images))).tolist() == [[5]]


def test_text_columns_train_or_are_refused_by_name():
    x = {"city": pd.Series(["Oslo", "Lima"] * 4), "age": np.arange(8.0)}
    age = keras.Input((), name="age")
    if keras.backend.backend() != "tensorflow":
        with pytest.raises(kb.InputError, match=r"x\['city'\] holds text"):
            keras.Model({"age": age}, age * 2).predict(kb.ArraySequence(x))
        return
    city = keras.Input((), dtype="string", name="city")
    codes = keras.layers.StringLookup(vocabulary=["Oslo", "Lima"])(city)
    model = keras.Model({"city": city, "age": age}, keras.layers.Embedding(3, 1)(codes) + 0 * age[:, None])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    assert model.fit(kb.ArraySequence(x, np.arange(8) % 2.0), epochs=20, verbose=0).history["loss"][-1] < 1e-3
    with pytest.raises(kb.InputError, match="y holds text"):
        model.fit(kb.ArraySequence(x, x["city"]), verbose=0)


def test_a_batch_transform_in_bfloat16(tmp_path):
    x, y = sequence(painted(tmp_path, [(8, 8)] * 4), batch_transform=keras.layers.RandomFlip(dtype="mixed_bfloat16"))[0]
    assert x.dtype == np.float32 and (x[:, 0, 0, 0] == y).all()
