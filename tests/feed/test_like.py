"""Validation, prediction and serving take over what prepares the images, and nothing that belongs to training."""

import json
import os
import random

import albumentations as A
import keras
import numpy as np
import pytest
from helpers import noisy, painted

import keras_buckets as kb


def loader(table, kind=kb.BucketLoader, **options):
    return kind(table, **{"color_mode": "grayscale", "workers": 0, **options})


def test_like_gives_each_row_once_and_without_weights(tmp_path):
    table = painted(tmp_path).assign(w=2.0)
    training = {"weight_col": "w", "on_error": "skip", "remainder": "fill", "balance": "label"}
    train = loader(table, batch_size=4, **training)
    for other in (train.like(table), kb.BucketLoader.from_config(train.get_config(), table)):
        assert sorted(np.concatenate([y for _, y in other])) == list(range(11))
    assert train.like(table.head(3), weight_col="w", max_shapes=1)[0][2].tolist() == [2] * 3
    os.remove(table["filename"][0])
    with pytest.raises(kb.ImageError, match=r"000\.png"):
        list(train.like(table))


class Centred(kb.BucketLoader):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x / 127.5 - 1, y


def test_a_subclass_prepares_every_batch_and_its_config_says_so(tmp_path):
    table = painted(tmp_path, [(8, 8)])
    centred = loader(table, Centred)
    config = json.loads(json.dumps(centred.get_config()))
    for each in (centred, centred.like(table), Centred.from_config(config, table)):
        assert [x.max() for x, _ in each] == [-1]
    for make in (kb.Preprocessor, lambda config: kb.BucketLoader.from_config(config, table)):
        with pytest.raises(kb.InputError, match=r"subclass Centred.*map_batch"):
            make(config)
    assert (
        kb.Preprocessor(config, map_batch=lambda x, y, info: (x / 127.5 - 1, y))(np.zeros((8, 8), "uint8")).max() == -1
    )


class WithAges(kb.BucketLoader):
    def __init__(self, table, ages=None):
        super().__init__(table, label_mode=None, workers=0)
        self.ages = ages

    def __getitem__(self, index):
        return np.asarray(self.ages)[self.rows(index)].tolist()


def test_like_hands_no_values_of_the_training_rows_to_others(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4)
    train, test = table.head(2), table.tail(2)
    given, late = WithAges(train, [1, 2]), WithAges(train)
    with pytest.raises(kb.InputError, match=r"attribute 'ages'.*on_new_table"):
        given.like(test)[0]
    assert given.like(train)[0] == [1, 2]
    late.ages = [1, 2]
    other = late.like(test)
    with pytest.raises(kb.InputError, match="attribute 'ages'"):
        other[0]
    other.ages = [70, 80]
    assert other[0] == [70, 80] and sorted(late[0]) == [1, 2] and not hasattr(other, "other")


class DerivesAges(WithAges):
    def on_new_table(self):
        self.ages = self.table["age"].to_numpy()


def test_like_lets_a_subclass_derive_what_describes_the_new_rows(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4).assign(age=[1, 2, 70, 80])
    train = DerivesAges(table.head(2), [1, 2])
    assert train.like(table.tail(2))[0] == [70, 80] and sorted(train[0]) == [1, 2]


def test_a_character_that_training_lacked_is_refused_as_a_target_but_can_be_read(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(label=["10 USD", "€1"])
    seq = loader(table.head(1), kb.BucketSequence, label_mode="text")
    test, model = seq.like(table.tail(1)), keras.Sequential([keras.layers.Identity()])
    model.compile("sgd", "mae")
    for action in (lambda: test[0], lambda: model.fit(seq, validation_data=test)):
        with pytest.raises(kb.InputError, match=r"(?s)class_names lacks.*EURO SIGN.*row 0"):
            action()
    assert test.predict_table(lambda x: np.array([[3]]))[["label", "predicted"]].values.tolist() == [["€1", "1"]]


@pytest.mark.parametrize("options", [{"crop": (8, 8)}, {"scales": (0.5, 1)}, {"align": "random", "max_shapes": 1}])
def test_predict_uses_no_random_windows_or_sizes(tmp_path, options):
    train = loader(noisy(tmp_path, [(16, 20), (12, 12)] * 2), batch_size=1, **options)
    expected = train.like(train.table).predict(lambda x: x.sum(axis=(2, 3))[:, :6])
    for epoch in range(3):
        train.set_epoch(epoch)
        np.testing.assert_array_equal(train.predict(lambda x: x.sum(axis=(2, 3))[:, :6]), expected)


def test_a_model_of_the_crops_size_gets_the_central_window(tmp_path):
    seq, images = loader(noisy(tmp_path, [(16, 20)]), kb.BucketSequence, crop=(8, 8)), keras.Input((8, 8, 1))
    found = seq.predict(keras.Model(images, keras.layers.Flatten()(images)))
    np.testing.assert_array_equal(found[0], seq.like(seq.table)[0][0][0, 4:12, 6:14].ravel())


RARE = A.Compose([A.Normalize(), A.OneOf([A.HorizontalFlip(p=1)], p=0.001)])
OWN_RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("transform", RARE),
        ("transform", lambda image: RARE(image=image)),
        ("transform", A.RandomRotate90(p=1)),
        ("transform", lambda image, rng: {"image": image + (rng.random() < 1e-6)}),
        ("transform", lambda image: {"image": image + (np.random.random() < 1e-6)}),
        ("transform", lambda image: {"image": image + (random.random() < 1e-6)}),
        ("transform", lambda image: {"image": image + (OWN_RNG.random() < 1e-6)}),
        ("transform", lambda image: {"image": image + np.uint8(os.urandom(1)[0])}),
        ("batch_transform", keras.layers.RandomFlip()),
        ("map_batch", lambda x, y, info: (x + (info.rng.random() < 1e-6), y)),
    ],
)
def test_predict_refuses_a_random_transform_even_if_it_seldom_shows(tmp_path, name, function):
    with pytest.raises(kb.InputError, match=rf"like\(table, {name}=...\)"):
        loader(painted(tmp_path, [(8, 8)] * 2), **{name: function}).predict(lambda x: x)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": A.Compose([A.Normalize(0.0, 1 / 510), A.HorizontalFlip(p=0), A.VerticalFlip(p=1)])},
        {"transform": lambda image, rng: {"image": image * 2}},
        {"batch_transform": keras.layers.Rescaling(2.0)},
        {"map_batch": lambda x, y, info: (x * 2, y)},
    ],
)
def test_predict_keeps_a_transform_that_always_gives_the_same(tmp_path, options):
    found = loader(painted(tmp_path), **options).predict(lambda x: x[:, 0, 0, 0])
    np.testing.assert_allclose(found, 2 * np.arange(11), rtol=1e-5)
