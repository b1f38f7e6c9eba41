import json
import os

import albumentations as A
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import noise, noisy, painted, python, script, workers

import keras_buckets as kb
from keras_buckets.feed.jax.loader import JaxDataLoader
from keras_buckets.feed.jax.samplers import BatchSampler, RandomSampler, SequentialSampler
from keras_buckets.load.items.job import stack_collate

KEY = jax.random.key(0)


def flat(loader):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(list(loader))]


def test_the_sampler_splits_its_key_each_epoch():
    sampler, key, expected = RandomSampler(range(100), KEY), KEY, []
    for _ in range(3):
        key, subkey = jax.random.split(key)
        expected.append(jax.random.permutation(subkey, 100).tolist())
    assert [list(sampler) for _ in range(3)] == expected
    sampler.set_epoch(1)
    assert list(sampler) == expected[1]
    loader = JaxDataLoader(range(100), jax.random.PRNGKey(0), batch_size=32, shuffle=True)
    assert [np.concatenate(list(loader)).tolist() for _ in range(3)] == expected
    assert [rows.tolist() for rows in BatchSampler(SequentialSampler(range(5)), 2, drop_last=True)] == [[0, 1], [2, 3]]
    assert [rows.tolist() for rows in BatchSampler([4, 2, 0], 2)] == [[4, 2], [0]]


@pytest.mark.parametrize("dataset", [list(range(100)), kb.ArrayDataset(np.arange(100))])
def test_keys_decide_the_order(dataset):
    def orders(key):
        loader = JaxDataLoader(dataset, key, batch_size=7, shuffle=True)
        next(iter(loader))  # A pass that is broken off still counts.
        return [np.concatenate(list(loader)).tolist() for _ in range(2)]

    first, second = orders(KEY)
    assert sorted(first) == sorted(second) == list(range(100)) and first != second
    assert orders(jax.random.PRNGKey(0)) == [first, second] != orders(jax.random.key(1))
    dropping = JaxDataLoader(dataset, KEY, batch_size=7, shuffle=True, drop_last=True)
    assert len(dropping) == 14 and [len(batch) for batch in dropping] == [7] * 14
    with pytest.raises(TypeError):
        JaxDataLoader(dataset, KEY, generator=KEY)
    with pytest.raises(kb.InputError, match="rng_key"):
        JaxDataLoader(dataset, 0)


def test_collating_nested_items():
    x, rest = stack_collate([(np.zeros((2, 3), "uint8"), {"a": [1, 2.0], "b": "x"})] * 4)
    assert (x.shape, x.dtype, rest["a"][1].tolist(), rest["b"].tolist()) == ((4, 2, 3), np.uint8, [2.0] * 4, ["x"] * 4)
    with pytest.raises(kb.InputError, match=r"\(2,\), \(3,\).*group_by_shape"):
        stack_collate([np.zeros(2), np.zeros(3)])
    with pytest.raises(kb.InputError, match="structure"):
        stack_collate([{"a": 1}, {"a": 1, "b": 2}])


def test_a_pytorch_dataset_through_workers_after_jax_has_run():
    import torch

    jax.jit(lambda x: x + 1)(1)
    dataset = torch.utils.data.TensorDataset(torch.arange(600.0).reshape(200, 3), torch.arange(200))
    with JaxDataLoader(dataset, KEY, batch_size=4, shuffle=True, num_workers=2) as loader:
        batches = list(loader)
        assert len(workers()) == 2
    assert flat(batches) == flat(JaxDataLoader(dataset, KEY, batch_size=4, shuffle=True)) and not workers()
    assert all(type(x) is np.ndarray and (x[:, 0] == 3 * y).all() for x, y in batches)


def test_batches_that_grow_and_an_item_that_raises():
    class Growing:
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return np.full(row**3 + 1, row) if row < 39 else 1 / 0

    seen = []
    with pytest.raises(kb.WorkerError, match=r"row 39.*ZeroDivisionError"):
        seen.extend(JaxDataLoader(Growing(), KEY, num_workers=2, max_queue_size=2))
    assert [(batch.size, np.unique(batch).tolist()) for batch in seen] == [(row**3 + 1, [row]) for row in range(39)]


@pytest.mark.parametrize("own", [False, True])
def test_the_key_seeds_augmentation_under_any_workers(tmp_path, own):
    class Own:
        transform = None

        def __len__(self):
            return 16

        def __getitem__(self, row):
            return self.transform(image=np.full((8, 8, 3), 128, np.uint8))["image"], row

    pipeline = A.Compose([A.RandomCrop(6, 6), A.GaussNoise(p=1)])
    dataset = Own() if own else kb.ImageDataset(noisy(tmp_path, [(8, 8)]).iloc[[0] * 16], transform=pipeline)
    dataset.transform = pipeline
    results = []
    for key, pool in (
        (KEY, {}),
        (KEY, {"num_workers": 3, "use_multiprocessing": False}),
        (KEY, {"num_workers": 2}),
        (jax.random.key(1), {}),
    ):
        with JaxDataLoader(dataset, key, batch_size=4, **pool) as loader:
            results.append([image.tobytes() for _ in range(2) for x, _ in loader for image in x])
    assert results[0] == results[1] == results[2] and len({*results[0], *results[3]}) == 64


def test_image_dataset_labels_filtering_and_grouping(tmp_path):
    names = [
        *noisy(tmp_path / "dogs", [(40, 40), (8, 12), (8, 12)], ".jpg")["filename"],
        *painted(tmp_path / "cats", [(8, 12), (5, 5)])["filename"],
    ]
    os.truncate(names[0], os.path.getsize(names[0]) - 300)
    for source, fault in ((names, "000.jpg"), ([*names, tmp_path / "dogs" / "none.jpg"], "none.jpg")):
        with pytest.raises(kb.ImageError, match=f'(?s){fault}.*on_error="skip"'):
            kb.ImageDataset(source)
    with pytest.warns(kb.BucketsWarning) as caught:
        dataset = kb.ImageDataset(source, on_error="skip")
    assert "none.jpg" in str(caught[0].message) and "000.jpg" in str(caught[1].message)
    assert dataset.class_names == ["cats", "dogs"] and [label for _, label in dataset] == [1, 1, 0, 0]
    loader = JaxDataLoader(dataset, KEY, batch_size=4, shuffle=True, group_by_shape=True)
    assert sorted((x.shape, sorted(y)) for x, y in loader) == [((1, 5, 5, 3), [0]), ((3, 8, 12, 3), [0, 1, 1])]
    assert kb.ImageDataset(dataset.table.assign(age=[1.5, 2, 3, 4]), y_col="age", label_mode="raw")[0][1] == 1.5


def test_devices_and_shardings_without_any_other_framework(tmp_path):
    program = """
        import sys, numpy as np, jax, keras_buckets as kb
        from keras_buckets.jax import JaxDataLoader
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
        data, key = kb.ArrayDataset({"a": np.arange(9)}), jax.random.key(0)
        batches = list(JaxDataLoader(data, key, batch_size=4, drop_last=True, device=sharding))
        assert [batch["a"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert batches[1]["a"].sharding == sharding
        assert next(iter(JaxDataLoader(data, key, device=jax.devices()[1])))["a"].device == jax.devices()[1]
        assert not {"keras", "tensorflow", "torch"} & set(sys.modules)
        list(JaxDataLoader(data, key, batch_size=4, device=sharding))
    """
    done = python(script(tmp_path, program), check=False, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert "drop_last=True" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("kind", ["list", "arrays", "images"])
def test_the_loader_resumes_from_every_step(tmp_path, kind):
    def make(key=KEY):
        datasets = {
            "list": lambda: list(range(11)),
            "arrays": lambda: kb.ArrayDataset(np.arange(11), transform=lambda x, rng: x + rng.random()),
            "images": lambda: kb.ImageDataset(table, transform=lambda image, rng: {"image": image + rng.random()}),
        }
        return JaxDataLoader(datasets[kind](), key, 3, True, group_by_shape=kind == "images", device=jax.devices()[0])

    def run(loader, first):
        return [(flat([batch]), json.dumps(loader.state_dict())) for _ in range(first, 2) for batch in loader]

    table = painted(tmp_path)
    whole = run(make(), 0)
    for step, (_, saved) in enumerate(whole):
        resumed = make()
        resumed.load_state_dict(json.loads(saved))
        assert run(resumed, json.loads(saved)["epoch"]) == whole[step + 1 :]
    with pytest.raises(kb.InputError, match="another table, seed"):
        make(jax.random.key(1)).load_state_dict(json.loads(saved))


def test_tables_keep_their_dtypes_and_are_indexed_once_a_batch(tmp_path):
    class Counting:
        shape, calls = (10,), 0

        def __len__(self):
            return 10

        def __getitem__(self, rows):
            self.calls += 1
            return np.asarray(rows)

    np.save(tmp_path / "x.npy", np.arange(20, dtype="float16").reshape(10, 2))
    frame = pd.DataFrame({"a": np.arange(10, dtype="float32"), "b": np.float32(1)}, index=range(10, 0, -1))
    x, counting = {"disk": np.load(tmp_path / "x.npy", mmap_mode="r"), "frame": frame}, Counting()
    for source in (
        JaxDataLoader(kb.ArrayDataset(x, (frame["a"].astype("Int8"), counting)), KEY, 4, True),
        kb.ArraySequence(x, (frame["a"].astype("int8"), counting), batch_size=4),
    ):
        counting.calls = 0
        for inputs, (small, rows) in source:
            assert [array.dtype.name for array in (inputs["disk"], inputs["frame"], small)] == [
                "float16",
                "float32",
                "int8",
            ]
            assert (
                inputs["frame"][:, 0].tolist() == (inputs["disk"][:, 0] / 2).tolist() == small.tolist() == rows.tolist()
            )
        assert counting.calls == 3
    counting.calls = 0
    batches = list(JaxDataLoader(counting, KEY, batch_size=None, sampler=BatchSampler(RandomSampler(counting, KEY), 4)))
    assert sorted(np.concatenate(batches)) == list(range(10)) and counting.calls == 3
    assert kb.ArrayDataset(x["disk"], np.arange(10))[-1][1] == 9


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": np.zeros(3), "b": np.zeros(4)}, r"x\['a'\] has 3, x\['b'\] has 4"),
        ([np.zeros(3), np.zeros(3)], "tuple"),
        (pd.DataFrame({"id": [2**60 + 1], "f": [0.5]}), "'id'.*dict"),
        (pd.DataFrame({"name": ["a"]}), "not numeric"),
        (pd.Series([1, None], dtype="Int64"), "row 1"),
    ],
)
def test_bad_tables(x, message):
    with pytest.raises(ValueError, match=message):
        kb.ArrayDataset(x)


def test_each_image_gets_its_own_draw():
    image = noise(9, 12, 3)
    images = np.stack([image] * 32)
    flipped = np.asarray(kb.jax.random_flip()(KEY, images))
    assert {each.tobytes() for each in flipped} == {image.tobytes(), image[:, ::-1].tobytes()}
    windows = {image[y : y + 8, x : x + 10].tobytes() for y in range(2) for x in range(3)}
    assert {each.tobytes() for each in np.asarray(kb.jax.random_crop(8, 10)(KEY, images))} == windows
    for make in (kb.jax.shift_scale_rotate, kb.jax.rgb_shift, kb.jax.brightness_contrast):
        changed = make(p=1)(KEY, images)
        assert changed.dtype == np.uint8 and len(np.unique(changed, axis=0)) == 32
        np.testing.assert_array_equal(make(p=0)(KEY, images), images)
    with pytest.raises(kb.InputError, match="does not fit"):
        kb.jax.random_crop(10, 10)(KEY, images)


def test_transform_values():
    images = noise(4, 9, 12, 3)
    still = kb.jax.shift_scale_rotate(shift_limit=0, scale_limit=0, rotate_limit=0, p=1)
    both = kb.jax.compose(still, kb.jax.random_flip(vertical=True, p=1), kb.jax.normalize(mean=0.5, std=0.25))
    np.testing.assert_allclose(both(KEY, images), (images[:, ::-1] / 255 - 0.5) / 0.25, atol=1e-5)
    shifts = np.asarray(kb.jax.rgb_shift(limit=10, p=1)(KEY, np.full((50, 2, 2, 3), 250, np.uint8)))
    assert (shifts.min(), shifts.max()) == (240, 255)  # Clipped, not wrapped.
    twice = kb.jax.compose(kb.jax.random_flip(), kb.jax.random_flip())(KEY, np.stack([images[0]] * 16))
    assert len(np.unique(twice, axis=0)) == 2  # The steps have keys of their own.


def test_items_of_a_class_from_the_users_script(tmp_path):
    program = """
        import typing, jax, keras_buckets as kb

        class Item(typing.NamedTuple):
            row: int

        batch = next(iter(kb.jax.JaxDataLoader([Item(0), Item(1)], jax.random.key(0), 2, num_workers=1)))
        print(type(batch) is Item, batch.row.tolist())
    """
    assert python(script(tmp_path, program)).stdout == "True [0, 1]\n"


def test_grouping_warns_of_many_shapes(tmp_path):
    dataset = kb.ImageDataset(painted(tmp_path, [(8, 8 + row) for row in range(60)]), label_mode="raw")
    with pytest.warns(kb.BucketsWarning, match="60 distinct shapes.*max_shapes=8 in kb.BucketLoader"):
        JaxDataLoader(dataset, KEY, 4, group_by_shape=True)


def test_a_pipeline_that_a_dataset_hides_is_seeded():
    pipeline = A.Compose([A.GaussNoise(p=1)], seed=1)

    class Hiding:
        def __len__(self):
            return 16

        def __getitem__(self, row):
            return pipeline(image=np.full((8, 8, 3), 128, np.uint8))["image"]

    results = []
    for count in (0, 2):
        with JaxDataLoader(Hiding(), KEY, 2, num_workers=count) as loader:
            results.append([image.tobytes() for _ in range(2) for x in loader for image in x])
    assert results[0] == results[1] and len(set(results[0])) == 32
