import collections
import functools
import os
import pickle
import random
import time

import albumentations as A
import numpy as np
import pytest
from helpers import epoch_bytes, load, noise, noisy, painted, sequence
from PIL import Image

import keras_buckets as kb


def test_each_sample_has_its_own_randomness_under_any_pool(tmp_path):
    table = noisy(tmp_path, [(16, 16)]).iloc[[0] * 64]
    pipeline = A.Compose([A.GaussNoise(p=1)], seed=5)
    before = pickle.dumps((pipeline, random.getstate(), np.random.get_state()))
    results = []
    for pool in (
        {"workers": 0},
        {"workers": 4, "use_multiprocessing": False},
        {"workers": 2, "use_multiprocessing": True},
    ):
        with kb.BucketSequence(table, batch_size=8, transform=pipeline, **pool) as seq:
            results.append([epoch_bytes(seq, epoch) for epoch in range(2)])
    assert results[0] == results[1] == results[2]
    images = np.frombuffer(b"".join(batch[0][1] for epoch in results[0] for batch in epoch), np.uint8)
    assert len(np.unique(images.reshape(128, -1), axis=0)) == 128
    assert before == pickle.dumps((pipeline, random.getstate(), np.random.get_state()))


def test_coin_flips_are_independent(tmp_path):
    table = noisy(tmp_path, [(4, 4)]).iloc[[0] * 200]
    outcomes = collections.Counter(
        image.tobytes() for image in load(table, transform=A.Compose([A.HorizontalFlip(), A.VerticalFlip()]))
    )
    assert len(outcomes) == 4 and min(outcomes.values()) > 30


def test_a_rows_draw_does_not_depend_on_its_batch_but_repeats_differ(tmp_path):
    def transform(image, rng):
        return {"image": rng.integers(255, size=image.shape, dtype="uint8")}

    table = painted(tmp_path, [(8, 8)] * 8).assign(kind=[0] * 7 + [1])
    np.testing.assert_array_equal(
        load(table, transform=transform, batch_size=3), load(table, transform=transform, shuffle=True)
    )
    x, _ = sequence(table, transform=transform, balance="kind", batch_size=14)[0]
    assert len(np.unique(x, axis=0)) == 14


def test_output_size_fills_batches_and_any_other_change_is_an_error(tmp_path):
    table = noisy(tmp_path, [(20 + row, 40 - row) for row in range(8)])
    pipeline = A.Compose([A.SmallestMaxSize(16), A.RandomCrop(12, 10), A.Normalize()])
    seq = kb.BucketSequence(table, batch_size=4, transform=pipeline, output_size=(12, 10))
    assert [(x.shape, x.dtype, x.min() < 0) for x, _ in seq] == [((4, 12, 10, 3), np.float32, True)] * 2
    for declared in (None, (10, 12)):
        with pytest.raises(kb.InputError, match=r"row 0, .*000\.png.*\(12, 10\).*output_size.*max_side"):
            kb.BucketSequence(table, transform=pipeline, output_size=declared)[0]


@pytest.mark.parametrize(
    ("transform", "message"),
    [(lambda image: image, "return a dict"), (lambda image: {"image": image / 2 if image.max() else image}, "float64")],
)
def test_a_transform_that_breaks_the_convention(tmp_path, transform, message):
    with pytest.raises(kb.InputError, match=message):
        list(sequence(painted(tmp_path), transform=transform))


def test_the_order_is_transform_pad_batch_transform_rescale(tmp_path):
    seq = sequence(
        painted(tmp_path, [(1, 1)]),
        transform=lambda image: {"image": image[:, :, 0] + 2},
        shapes=[(1, 3)],
        pad_value=7,
        batch_transform=lambda images, rng: images + rng.integers(10, 11, dtype=images.dtype),
        rescale=0.5,
    )
    assert seq[0][0].ravel().tolist() == [8.5, 6, 8.5]


def test_masks_are_transformed_with_their_images(tmp_path):
    import keras

    Image.fromarray(noise(12, 12)).save(tmp_path / "both.png")
    table = kb.build_index([tmp_path / "both.png"]).assign(label=str(tmp_path / "both.png")).iloc[[0] * 8]
    for how in (
        {"transform": A.Compose([A.HorizontalFlip(), A.RandomCrop(8, 8)]), "output_size": (8, 8)},
        {"batch_transform": keras.layers.RandomFlip(seed=1)},
    ):
        x, y = sequence(table, label_mode="segmentation", batch_size=8, **how)[0]
        np.testing.assert_array_equal(x[..., 0], y)
        assert len(np.unique(y, axis=0)) > 1


class Augmenter:
    def __init__(self, pipeline):
        self.steps = {"all": pipeline}

    def __call__(self, image):
        return self.steps["all"](image=image)


@pytest.mark.parametrize("wrap", ["closure", "partial", "object"])
def test_a_pipeline_inside_a_callable_is_seeded_like_one_outside(tmp_path, wrap):
    pipeline = A.Compose([A.GaussNoise(p=1)], seed=1)
    transform = {
        "closure": lambda image: pipeline(image=image),
        "partial": functools.partial(lambda image, steps: steps(image=image), steps=pipeline),
        "object": Augmenter(pipeline),
    }[wrap]
    table, results = noisy(tmp_path, [(8, 8)]).iloc[[0] * 32], []
    for pool in (
        {"workers": 0},
        {"workers": 3, "use_multiprocessing": False},
        {"workers": 2, "use_multiprocessing": True},
    ):
        with kb.BucketLoader(table, batch_size=2, transform=transform, **pool) as loader:
            results.append([image.tobytes() for _ in range(2) for x, _ in loader for image in x])
    assert results[0] == results[1] == results[2] and len(set(results[0])) == 64


def test_a_generator_of_the_users_own_differs_between_worker_processes(tmp_path):
    own = np.random.default_rng(0)

    def transform(image):
        time.sleep(0.01)
        return {"image": np.array([[own.random(), os.getpid()]])}

    table, draws = noisy(tmp_path, [(1, 2)]).iloc[[0] * 20], []
    with kb.BucketLoader(table, batch_size=2, transform=transform, workers=2, use_multiprocessing=True) as loader:
        while len({pid for _, pid in draws}) < 2:
            draws += [image.ravel().tolist() for x, _ in loader for image in x]
    assert len({value for value, _ in draws}) == len(draws)
