import copy
import itertools
import json
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import MIXED, epoch_bytes, eventually, load, noise, noisy, painted, sequence
from models import brightest, tally
from PIL import Image

import keras_buckets as kb


def test_unshuffled_batch_i_is_batch_idx_i(tmp_path):
    table = painted(tmp_path, [(8, 8), (9, 9), (8, 8), (8, 8), (9, 9), (7, 7)], batch_size=2)
    table["batch_idx"] = [0, 10, 30, 0, 10, 20]
    seq = sequence(table, shuffle=False)
    assert [y.tolist() for _, y in seq] == [[0, 3], [1, 4], [5], [2]]
    assert [len(x) for x, _ in sequence(table, shuffle=False, batch_size=3)] == [3, 2, 1]
    assert len(sequence(table.assign(batch_idx=0))) == 3  # Mixed sizes in a batch: planned anew.
    assert seq[-1][1].tolist() == [2]
    with pytest.raises(IndexError):
        seq[4]


def test_sizes_that_max_side_merges_share_batches(tmp_path):
    assert len(sequence(painted(tmp_path, [(20, 10), (40, 20), (10, 5)]), max_side=10)) == 1


def test_the_preset(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4).assign(rotation=["270", 0, 90.0, " 90"])
    Image.new("L", (8, 8), 255).save(table["filename"][0])
    table[["filename", "rotation"]].to_pickle(tmp_path / "own.pkl")
    gen = kb.TrainingDataGenerator(tmp_path / "own.pkl", batch_size=3, workers=1)
    x, y = gen[0]
    assert isinstance(gen, keras.utils.Sequence)
    assert (x.shape, x.dtype, x.max(), y.tolist()) == ((3, 8, 8, 1), np.float32, 1, [3, 0, 1])
    assert (gen.class_names, gen.total_batches, gen.batch_size) == ([0, 90, 180, 270], 2, 3)
    assert gen.data_map["batch_idx"].tolist() == [0, 0, 0, 1]
    gen.data_map, gen.batch_size = gen.data_map.iloc[1:], 1
    gen.preprocess_metadata_map()
    assert [y.tolist() for _, y in gen] == [[0], [1], [1]]
    assert kb.TrainingDataGenerator(table.assign(rotation=[0, 45, 45, 5])).class_names == [0, 5, 45]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["90", "0", "270", "180"], ["0", "90", "180", "270"]),
        (["b", "None", "a ", "a"], ["None", "a", "b"]),
        (["10", "007", "7", "2"], ["2", "007", "7", "10"]),
        ([True, False, True, True], [False, True]),
    ],
)
def test_classes_sort_as_people_expect(tmp_path, labels, names):
    seq = sequence(painted(tmp_path, [(8, 8)] * 4).assign(label=labels), label_mode="int", shuffle=False)
    assert seq.class_names == names
    assert [str(names[y]) for y in seq[0][1]] == [str(label).strip() for label in labels]


def test_label_modes(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(label=["dog", "cat"], a=[1, 0], b=[0.5, 2], v=[[1, 2], [3, 4]])

    def y(**options):
        return sequence(table, shuffle=False, **options)[0][1].tolist()

    assert y(label_mode="int", class_names=["dog", "bird", "cat"]) == [0, 2]
    assert y(label_mode="categorical", class_names=["dog", "bird", "cat"]) == [[1, 0, 0], [0, 0, 1]]
    assert y(label_mode="binary") == [[1], [0]]
    assert y(y_col=["a", "b"]) == [[1, 0.5], [0, 2]]
    assert y(y_col="v") == [[1, 2], [3, 4]]
    assert sequence(table, label_mode=None)[0].shape == (2, 8, 8, 1)
    weights = sequence(table, label_mode="int", class_weight={"cat": 4}, shuffle=False)[0][2]
    assert weights.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": ["0", "45"]}, {"label_mode": "int", "class_names": [0, 90]}, "row 1: the label '45'"),
        ({"label": ["a", " "]}, {"label_mode": "int"}, "empty in 1 row:\n  row 1"),
        ({"label": [1.0, np.nan]}, {}, "row 1.*not a finite number"),
        ({"label": ["a", "a"]}, {"label_mode": "binary"}, "two classes"),
        ({"w": [1, -1]}, {"weight_col": "w"}, "row 1.*negative"),
        ({}, {"y_col": "kind"}, "no column 'kind'.*y_col="),
        ({}, {"batch_size": 0}, "batch_size"),
        ({}, {"batch_size": 2.5}, "batch_size"),
        ({}, {"color_mode": "grey"}, "color_mode"),
        ({}, {"workers": -1}, "workers"),
        ({}, {"pad_value": 300}, "pad_value"),
        ({}, {"cache": "lots"}, "cache"),
        ({}, {"rank": 1}, "both rank and world_size"),
        ({}, {"rank": 2, "world_size": 2}, "rank"),
        ({}, {"max_shapes": 2, "shapes": [(8, 8)]}, "not both"),
        ({}, {"shapes": [(8, 9)], "multiple_of": 4}, "multiple"),
        ({}, {"shapes": (8, 8)}, "pair"),
        ({}, {"output_size": (8, 8)}, "no transform"),
        ({}, {"transform": [abs]}, "callable"),
        ({}, {"remainder": "drop"}, "leaves no batch"),
        ({}, {"label_mode": "int", "class_weight": {"x": 1}}, "class_weight"),
    ],
)
def test_bad_input_is_named_at_construction(tmp_path, columns, options, message):
    with pytest.raises(kb.InputError, match=message):
        sequence(painted(tmp_path, [(8, 8)] * 2).assign(**columns), **options)


def test_an_empty_table_is_refused(tmp_path):
    with pytest.raises(kb.InputError, match="no rows"):
        sequence(painted(tmp_path).head(0))


def test_a_manual_loop_advances_only_after_a_whole_epoch(tmp_path):
    table = painted(tmp_path)
    seq, reference = sequence(table, batch_size=2), sequence(table, batch_size=2)
    for epoch in range(3):
        reference.set_epoch(epoch)
        for index in range(len(seq)):
            assert seq[index][1].tolist() == reference.rows(index).tolist()
            seq.on_epoch_end() if index == 2 else None
        seq.on_epoch_end()
        seq.on_epoch_end()


def test_the_callers_table_is_not_changed_and_later_changes_do_not_reach_the_sequence(tmp_path):
    table = painted(tmp_path)
    before = table.copy()
    seq = sequence(table, batch_size=2)
    pd.testing.assert_frame_equal(table, before)
    table.loc[:, "label"] = 99
    assert sorted(np.concatenate([y for _, y in seq])) == list(range(11))


def test_like_and_config_keep_the_preprocessing(tmp_path):
    table = painted(tmp_path / "old").assign(label=list("abc" * 4)[:11])
    options = {"label_mode": "categorical", "rescale": 0.5, "max_side": 10, "max_shapes": 2, "pad_value": 8}
    seq = sequence(table, batch_size=2, balance="label", remainder="drop", **options)
    other = painted(tmp_path / "new", [(6, 6), (20, 14), (6, 6)]).assign(label="c")
    (tmp_path / "config.json").write_text(json.dumps(seq.get_config()))
    twins = [seq.like(other), kb.BucketSequence.from_config(tmp_path / "config.json", other)]
    assert epoch_bytes(twins[0]) == epoch_bytes(twins[1]) == epoch_bytes(twins[0], 1)
    batches = list(twins[0])
    assert {x.shape[1:3] for x, _ in batches} <= {tuple(shape) for shape in seq.get_config()["options"]["shapes"]}
    assert np.concatenate([y for _, y in batches]).tolist() == [[0, 0, 1]] * 3
    assert max(x.max() for x, _ in batches) == 4
    assert seq.like(tmp_path / "new", color_mode="rgb")[0].shape[-1] == 3
    with pytest.raises(TypeError, match="colour"):
        seq.like(other, colour="rgb")
    with pytest.raises(kb.InputError, match="version"):
        kb.BucketSequence.from_config({**seq.get_config(), "keras_buckets_config": 4}, other)


def test_like_asks_which_transform_to_use(tmp_path):
    table = painted(tmp_path)
    seq = sequence(table, transform=lambda image: {"image": image[:4, :4]}, output_size=(4, 4))
    for make in (seq.like, lambda table: kb.BucketSequence.from_config(seq.get_config(), table)):
        with pytest.raises(kb.InputError, match="transform=None"):
            make(table)
    assert {x.shape[1:3] for x, _ in seq.like(table, transform=None)} == set(MIXED)


def test_a_subclass_is_part_of_predict_and_like(tmp_path):
    class Doubled(kb.BucketSequence):
        def __init__(self, table, factor):
            super().__init__(table, color_mode="grayscale", class_names=range(11))
            self.factor = factor

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x * self.factor, y

    table = painted(tmp_path)
    assert Doubled(table, 2).like(table.tail(3)).predict(brightest())[:, 0].tolist() == [16, 18, 20]


@pytest.mark.parametrize(
    ("scores", "predicted", "confidence"),
    [([0.2, 0.8], "dog", 0.6457), ([0.3], "dog", 0.5744), ([2.0, 0.0], "cat", 0.8808), ([-2.0], "cat", 0.8808)],
)
def test_predict_table_takes_a_plain_last_layer_for_logits(tmp_path, scores, predicted, confidence):
    images = keras.Input((None, None, 1))
    head = keras.layers.Dense(
        len(scores), kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(scores)
    )
    model = keras.Model(images, head(keras.layers.GlobalMaxPooling2D()(images)))
    table = painted(tmp_path, [(8, 8)] * 2).assign(label=["dog", "cat"]).set_axis([7, 3])
    result = sequence(table, label_mode="int").predict_table(model)
    assert result["predicted"].to_dict() == {7: predicted, 3: predicted}
    assert result["confidence"].tolist() == pytest.approx([confidence] * 2, abs=1e-4)
    with pytest.raises(kb.InputError, match="each of the 3 classes"):
        sequence(table, label_mode="int", class_names=["dog", "cat", "owl"]).predict_table(model)


def test_copies_and_pickles_give_the_same_batches(tmp_path):
    seq = sequence(painted(tmp_path), workers=2, cache="1MB")
    expected = epoch_bytes(seq)
    assert epoch_bytes(copy.deepcopy(seq)) == epoch_bytes(pickle.loads(pickle.dumps(seq))) == expected


def test_padding_is_centred_and_the_mask_marks_the_image(tmp_path):
    table = noisy(tmp_path, [(4, 6), (20, 3)])
    seq = kb.BucketSequence(table, shapes=[(8, 8)], pad_value=7, rescale=0.5, return_mask=True, shuffle=False)
    (images, mask), _ = seq[0]
    expected = np.pad(noise(4, 6, 3), ((2, 2), (1, 1), (0, 0)), constant_values=7)
    np.testing.assert_array_equal(images[0], expected * 0.5)
    np.testing.assert_array_equal(mask[0, :, :, 0], np.pad(np.ones((4, 6), bool), ((2, 2), (1, 1))))
    np.testing.assert_array_equal(seq[1][0][0][0], noise(20, 3, 3, seed=1) * 0.5)  # It fits none: its own shape.


def test_crop_and_resize(tmp_path):
    table = noisy(tmp_path, [(8, 12), (3, 3)])
    cropped = load(table, shapes=[(4, 6)], shape_mode="crop")
    np.testing.assert_array_equal(cropped[0], noise(8, 12, 3)[2:6, 3:9])
    assert cropped[1].shape == (3, 3, 3)
    resized = load(table, shapes=[(4, 4), (40, 10)], shape_mode="resize")
    expected = np.asarray(Image.open(table["filename"][0]).resize((6, 4), Image.BILINEAR))[:, 1:5]
    np.testing.assert_array_equal(resized[0], expected)
    assert resized[1].shape == (4, 4, 3)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_side": 8}, *({"shapes": [(10, 10)], "shape_mode": mode} for mode in ("pad", "crop", "resize"))],
)
def test_masks_follow_their_images(tmp_path, options):
    for row, size in enumerate([(12, 16), (6, 8)]):
        classes = noise(*size, seed=row) % 3 + 1
        Image.fromarray(classes * 50).save(tmp_path / f"{row}.png")
        mask = Image.fromarray(classes)
        mask.putpalette(noise(768).tolist())
        mask.save(tmp_path / f"mask{row}.png")
    listed = pd.DataFrame({"filename": ["0.png", "1.png"], "mask": ["mask0.png", "mask1.png"]})
    kb.write_index(kb.add_rotations(kb.build_index(listed, directory=tmp_path)), tmp_path / "index.csv")
    seq = sequence(
        tmp_path / "index.csv", y_col="mask", label_mode="segmentation", interpolation="nearest", pad_value=0, **options
    )
    for x, y, *weights in seq:
        np.testing.assert_array_equal(x[..., 0], y * 50)
        assert bool(weights) == (options.get("shape_mode") == "pad")
        if weights:
            np.testing.assert_array_equal(weights[0] > 0, y > 0)
    Image.new("L", (5, 5)).save(tmp_path / "mask1.png")
    with pytest.raises(kb.ImageError, match=r"mask1\.png is 5x5"):
        list(seq)


def test_state_resumes_from_every_step(tmp_path):
    table = painted(tmp_path)

    def make(**options):
        return sequence(
            table,
            batch_size=2,
            transform=lambda image, rng: {"image": image + rng.integers(99, dtype="uint8")},
            **options,
        )

    def run(seq, first):
        for epoch in range(first, 2):
            seq.set_epoch(epoch)
            for x, _ in seq:
                yield x.tobytes(), json.dumps(seq.state_dict())

    whole = list(run(make(), 0))
    for step, (_, saved) in enumerate(whole):
        resumed = make(workers=2)
        resumed.load_state_dict(json.loads(saved))
        assert list(run(resumed, json.loads(saved)["epoch"])) == whole[step + 1 :]
    for other in (
        make(seed=1),
        sequence(table.iloc[::-1], batch_size=2),
        sequence(table.assign(label=0), batch_size=2),
    ):
        with pytest.raises(kb.InputError, match="another table, seed"):
            other.load_state_dict(json.loads(whole[0][1]))


def test_to_tf_dataset_has_an_exact_signature_and_advances(tmp_path):
    table = painted(tmp_path, [(8, 8), (8, 12)] * 5)
    seq, reference = (sequence(table, batch_size=2, remainder="fill", return_mask=True) for _ in range(2))
    dataset = seq.to_tf_dataset()
    (images, mask), labels, weights = dataset.element_spec
    assert [(spec.shape.as_list(), spec.dtype.name) for spec in (images, mask, labels, weights)] == [
        ([2, 8, None, 1], "uint8"),
        ([2, 8, None, 1], "bool"),
        ([2], "int64"),
        ([2], "float32"),
    ]
    assert len(dataset) == 6
    for epoch in range(3):
        reference.set_epoch(epoch)
        assert [y.numpy().tolist() for _, y, _ in dataset] == [y.tolist() for _, y, _ in reference]

    logs = brightest().fit(sequence(table, batch_size=2).to_tf_dataset(), epochs=2, shuffle=False, verbose=0).history
    assert tally(logs, 10, "", 1) == [1] * 10


def test_fits_order_is_guessed_so_each_image_is_decoded_once(tmp_path):

    calls = itertools.count()

    def counting(image):
        next(calls)
        return {"image": image}

    seq = sequence(painted(tmp_path, [(8, 8)] * 60), batch_size=1, transform=counting, workers=2, max_queue_size=2)
    brightest(False).fit(seq, epochs=5, verbose=0)
    assert 300 <= next(calls) <= 330


def test_read_ahead_runs_in_keras_own_order(tmp_path):
    from keras.src.trainers.data_adapters import get_data_adapter

    loaded = []
    seq = sequence(
        painted(tmp_path, [(8, 8)] * 40),
        batch_size=1,
        workers=1,
        max_queue_size=5,
        transform=lambda image: loaded.append(int(image.max())) or {"image": image},
    )
    adapter = get_data_adapter(seq, shuffle=True)
    adapter.on_epoch_end()
    adapter.on_epoch_begin()
    batches = adapter.get_numpy_iterator()
    next(batches)
    eventually(lambda: len(loaded) == 8)  # Two trials, the first batch, and five more.
    assert loaded[3:] == [int(next(batches)[1][0]) for _ in range(5)]


class WithAges(kb.BucketSequence):
    def __init__(self, table, factor=1, **options):
        super().__init__(table, label_mode="raw", color_mode="grayscale", shuffle=False, **options)
        self.factor, self.note = factor, "as made"
        self.on_new_table()

    def on_new_table(self):
        self.ages = self.table["age"].to_numpy() * self.factor

    def __getitem__(self, index):
        return super().__getitem__(index), self.ages[self.rows(index)]


def test_like_on_a_subclass_takes_its_attributes_from_the_new_table(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 6).assign(age=range(10, 16))
    seq = WithAges(table.head(4), factor=2, batch_size=4)
    seq.note = "changed"
    kb.write_index(table.tail(2), tmp_path / "test.csv")
    for index in (table.tail(2), tmp_path / "test.csv"):
        other = seq.like(index)
        assert (other[0][1].tolist(), other.note) == ([28, 30], "changed")
    assert other.like(table.head(1))[0][1].tolist() == [20] and seq[0][1].tolist() == [20, 22, 24, 26]


def test_a_subclass_may_have_its_own_table(tmp_path):
    class Own(kb.BucketSequence):
        def __init__(self, table):
            self.table = "mine"
            super().__init__(table)

    table = painted(tmp_path)
    assert Own(table).table == "mine" and sequence(table).table["filename"].equals(table["filename"])


def test_like_after_planning_again_reads_the_new_indexs_own_folder(tmp_path):
    for part, shade in (("train", 1), ("val", 2)):
        table = painted(tmp_path / part, [(8, 8)]).assign(rotation=0)
        Image.new("L", (8, 8), shade).save(table["filename"][0])
        kb.write_index(kb.build_index(table[["filename", "rotation"]]), tmp_path / part / "index.pkl")
    gen = kb.TrainingDataGenerator(tmp_path / "train" / "index.pkl", rescale=None)
    gen.preprocess_metadata_map()
    assert (gen[0][0].max(), gen.like(tmp_path / "val" / "index.pkl")[0][0].max()) == (1, 2)


def test_masks_that_are_padded_under_crop_get_weights(tmp_path):
    table = painted(tmp_path, [(5, 20)])
    seq = sequence(table, y_col="filename", label_mode="segmentation", shape_mode="crop", multiple_of=8)
    assert seq[0][2].shape == (1, 8, 16) and np.count_nonzero(seq[0][2]) == 5 * 16


def test_plans_that_cannot_fit_in_memory_are_refused(tmp_path):
    table, numbers = painted(tmp_path, [(8, 8)]), np.arange(100_000)
    with pytest.raises(kb.InputError, match=r"repeated in an epoch by balance.*MAX_REPEATS"):
        sequence(table.iloc[numbers * 0].assign(label=np.where(numbers < 50_000, 0, numbers // 5)), balance="label")
    for multiple, words in ((2**32, "multiple_of must be at most"), (2**30, "MAX_BATCH_BYTES")):
        with pytest.raises(kb.InputError, match=words):
            sequence(table.iloc[[0] * 32], multiple_of=multiple)


def test_each_loop_owns_its_epoch(tmp_path):
    seq, reference = (sequence(painted(tmp_path), batch_size=2) for _ in range(2))
    batches = iter(seq)
    found = [next(batches)[1].tolist()]
    list(seq)
    seq.on_epoch_end()
    assert found + [y.tolist() for _, y in batches] == [y.tolist() for _, y in reference]
    assert seq.state_dict()["epoch"] == 1 and seq.state_dict()["batch"] == 0
