import os

import albumentations as A
import jax
import numpy as np
import pytest
import torch
from helpers import MIXED, noisy, painted
from torch.utils.data import DataLoader, Subset

import keras_buckets as kb


def test_pytorchs_loader_gets_same_shape_batches(tmp_path):
    table = painted(tmp_path)
    sampler = kb.BucketBatchSampler(table, batch_size=2)
    loader, epochs = DataLoader(kb.ImageDataset(table), batch_sampler=sampler), []
    for epoch in (0, 1, 1):
        sampler.set_epoch(epoch)
        epochs.append([int(image.max()) for x, _ in loader for image in x])
    assert sorted(epochs[0]) == list(range(11)) and epochs[0] != epochs[1] == epochs[2] and len(loader) == 6
    assert [sampler.shape(row) for row in range(11)] == MIXED


@pytest.mark.parametrize("world", [2, 3, 8])
def test_ranks_keep_in_step(tmp_path, world):
    table = painted(tmp_path, [(4, 4)] * 5 + [(4, 6)] * 9 + [(6, 4)] * 2)
    with pytest.warns(kb.BucketsWarning, match="will repeat"):
        ranks = [kb.BucketBatchSampler(table, batch_size=4, rank=rank, world_size=world) for rank in range(world)]
    real = []
    for step, batches in enumerate(zip(*ranks, strict=True)):
        assert len({(len(rows), table["wxh"][row]) for rows in batches for row in rows}) == 1
        real += [
            row
            for rank, rows in zip(ranks, batches, strict=True)
            for row, weight in zip(rows, rank.weights(step), strict=True)
            if weight
        ]
    assert sorted(real) == list(range(16))


def test_resuming(tmp_path):
    table = painted(tmp_path)
    first, second = (kb.BucketBatchSampler(table, batch_size=2) for _ in range(2))
    first.set_epoch(3)
    whole, following = list(first), list(first)
    first.set_epoch(3)
    batches = iter(first)
    next(batches), next(batches)
    for state, done in ((first.state_dict(), 2), (first.state_dict(batch=1), 1)):
        second.load_state_dict(state)
        second.set_epoch(3)
        assert list(second) == whole[done:] and list(second) == following


class Subclass(kb.ImageDataset):
    def __getitem__(self, row):
        return super().__getitem__(row)


ROUTES = {
    "sampler": lambda data: DataLoader(data, batch_sampler=kb.BucketBatchSampler(data, batch_size=2)),
    "sampler, workers": lambda data: DataLoader(
        data, batch_sampler=kb.BucketBatchSampler(data, batch_size=2), num_workers=2
    ),
    "plain": lambda data: DataLoader(data, 2),
    "workers": lambda data: DataLoader(Subset(data, range(4)), 2, shuffle=True, num_workers=2),
    "persistent": lambda data: DataLoader(data, 1, shuffle=True, num_workers=2, persistent_workers=True),
    "jax, subset": lambda data: kb.jax.JaxDataLoader(Subset(data, [0, 0, 1, 1]), jax.random.key(0), 2),
    "jax, workers": lambda data: kb.jax.JaxDataLoader(data, jax.random.key(0), 2, num_workers=2),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("route", ROUTES)
def test_augmentation_is_new_in_every_epoch_on_every_route(tmp_path, route):
    table = painted(tmp_path, [(8, 8)]).iloc[[0] * 4]
    loader = ROUTES[route](Subclass(table, transform=lambda image, rng: {"image": rng.random(image.shape)}))
    assert len({np.asarray(image).tobytes() for _ in range(5) for x, _ in loader for image in x}) == 20


def test_sampler_and_dataset_give_the_loaders_bytes_and_labels_for_cross_entropy(tmp_path):
    table, transform = noisy(tmp_path, MIXED), A.Compose([A.GaussNoise(p=1)])
    sampler = kb.BucketBatchSampler(table, batch_size=2, seed=4)
    theirs = DataLoader(kb.ImageDataset(table, transform=transform), batch_sampler=sampler)
    ours = kb.BucketLoader(table, batch_size=2, seed=4, transform=transform)
    for epoch in (0, 3):
        sampler.set_epoch(epoch)
        ours.set_epoch(epoch)
        for (x, y), (images, labels) in zip(theirs, ours, strict=True):
            assert np.array_equal(x, images) and np.array_equal(y, labels)
            assert torch.nn.functional.cross_entropy(torch.zeros(len(y), 11), y).item() == pytest.approx(np.log(11))


def test_sampler_and_dataset_agree_when_a_file_is_unreadable(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 3 + [(6, 9)] * 3)
    os.truncate(table["filename"][0], 45)
    table = kb.build_index(table[["filename", "label"]])
    with pytest.warns(kb.BucketsWarning, match="000.png"):
        data = kb.ImageDataset(table, label_mode="raw", on_error="skip")
    batches = list(DataLoader(data, batch_sampler=kb.BucketBatchSampler(data, batch_size=3)))
    assert sorted(sorted(y.tolist()) for _, y in batches) == [[1, 2], [3, 4, 5]]
    assert all((x[:, 0, 0, 0] == y).all() for x, y in batches)
    with pytest.raises(kb.ImageError, match=r"BucketBatchSampler\(dataset\)"):
        list(DataLoader(data, batch_sampler=kb.BucketBatchSampler(table, batch_size=1)))


@pytest.mark.parametrize("column", ["rotation", "kind"])
def test_a_folder_is_not_taken_for_the_label_in_silence(tmp_path, column):
    with pytest.raises(kb.InputError, match=f"'{column}'.*y_col="):
        kb.ImageDataset(painted(tmp_path).rename(columns={"label": column}))
