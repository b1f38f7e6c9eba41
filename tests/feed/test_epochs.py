"""Each finished pass is a new epoch, on every class."""

import itertools

import jax
import numpy as np
import pytest
from helpers import painted, sequence
from torch.utils.data import DataLoader

import keras_buckets as kb

MAKERS = {
    "sequence": lambda table: sequence(table, batch_size=4),
    "loader": lambda table: kb.BucketLoader(table, batch_size=4, workers=0),
    "arrays": lambda table: kb.ArraySequence(np.arange(16), batch_size=4),
    "sampler": lambda table: kb.BucketBatchSampler(table, batch_size=4),
    "jax": lambda table: kb.jax.JaxDataLoader(list(range(16)), jax.random.key(0), 4, shuffle=True),
}
PASSES = {
    "to the end": list,
    "no further than the last batch": lambda source: list(itertools.islice(source, len(source))),
}


def values(batches):
    return [
        np.asarray(jax.tree.leaves(batch)[-1]).tolist() if isinstance(batch, tuple) else [*batch] for batch in batches
    ]


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("read", PASSES)
@pytest.mark.parametrize("kind", MAKERS)
def test_each_finished_pass_is_the_next_epoch(tmp_path, kind, read, told):
    table, found, expected = painted(tmp_path, [(8, 8)] * 16), [], []
    source, reference = MAKERS[kind](table), MAKERS[kind](table)
    for epoch in range(3):
        found.append(values(PASSES[read](source)))
        if told and hasattr(source, "on_epoch_end"):
            source.on_epoch_end()
        reference.set_epoch(epoch)
        expected.append(values(reference))
    assert found == expected and found[0] != found[1] != found[2]
    source.set_epoch(2)
    assert values(source) == found[2]


def test_a_samplers_weights_and_state_stay_with_the_epoch_while_workers_read_ahead(tmp_path):
    sampler = kb.BucketBatchSampler(painted(tmp_path), batch_size=4, remainder="fill")
    for epoch in range(2):
        for step, rows in enumerate(DataLoader(range(11), batch_sampler=sampler, num_workers=1, prefetch_factor=8)):
            assert np.count_nonzero(sampler.weights(step)) == len(set(rows.tolist()))
            assert sampler.state_dict(batch=step + 1)["epoch"] == epoch
