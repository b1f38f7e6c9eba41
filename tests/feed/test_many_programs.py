"""JAX never crashes over the number of shapes."""

import sys

import jax
import numpy as np
import pytest
from helpers import python, script

import keras_buckets as kb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
# Runs with less room than Linux gives, so that a few programs fill it.
PROGRAM = """
    import pathlib, warnings
    import jax, keras, numpy as np, keras_buckets as kb
    from keras_buckets.feed import compiled

    def mappings():
        return len(pathlib.Path("/proc/self/maps").read_bytes().splitlines())

    table = kb.build_index([np.full((4, 4 + row), row, np.uint8) for row in range(40)]).assign(label=0.0)
    seq = kb.BucketSequence(table, label_mode="raw", color_mode="grayscale", workers=0)
    model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.GlobalMaxPooling2D()])
    model.compile(loss="mae")
    compiled._room = lambda: 2500 + 45 * 350
    try:
        model.fit(seq, validation_data=seq.like(table.head(10)))
    except kb.InputError as error:
        print(error)
    seq.like(table.head(1)).predict(model)
    start, counts, function = mappings(), [], jax.jit(lambda x: (x.astype("float32") ** 2).max(axis=(1, 2, 3)) ** 0.5)
    compiled._room = lambda: start + 150
    found = seq.predict(lambda x: counts.append(mappings()) or function(x))
    print(found.round().tolist() == list(range(40)), bool((np.diff(counts) < -50).any()), max(counts) < start + 300)
"""


def test_fit_counts_validation_too_and_predict_frees_programs(tmp_path):
    refusal, freed = python(script(tmp_path, PROGRAM), KERAS_BACKEND="jax").stdout.splitlines()
    assert "40 programs" in refusal and "10 for validation" in refusal and "max_shapes" in refusal
    assert freed == "True True True"


@pytest.mark.filterwarnings("ignore::keras_buckets.BucketsWarning")
def test_a_loop_over_too_many_shapes_is_refused_at_its_first_batch():
    with open("/proc/sys/vm/max_map_count") as file:
        count = int(file.read()) // 300
    if count > 5000:
        pytest.skip("This machine has room for more programs than a test can plan.")
    table = kb.build_index([np.zeros((1 + row // 50, 1 + row % 50), np.uint8) for row in range(count)]).assign(label=0)
    loader = kb.BucketLoader(table, max_shapes=None, framework="jax", workers=0)
    assert loader.summary().compiled_shapes == count
    dataset = kb.ImageDataset(table, verify=False)
    for each in (loader, kb.jax.JaxDataLoader(dataset, jax.random.key(0), 4, shuffle=True, group_by_shape=True)):
        with pytest.raises(kb.InputError, match="max_shapes"):
            next(iter(each))
    assert next(iter(kb.BucketLoader(table, framework="jax", workers=0)))[0].ndim == 4
