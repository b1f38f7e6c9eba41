import pytest
from helpers import MIXED, painted

import keras_buckets as kb


def test_pytorchs_loader_gets_same_shape_batches(tmp_path):
    from torch.utils.data import DataLoader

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
    whole, batches = list(first), iter(first)
    next(batches), next(batches)
    for state, done in ((first.state_dict(), 2), (first.state_dict(batch=1), 1)):
        second.load_state_dict(state)
        second.set_epoch(3)
        assert list(second) == whole[done:] and list(second) == whole
