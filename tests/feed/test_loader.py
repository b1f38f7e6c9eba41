"""`BucketLoader`, and that every face gives the same bytes."""

import json

import albumentations as A
import jax
import numpy as np
import pytest
import torch
from helpers import MIXED, noise, noisy, painted, python, script
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb

FRAMEWORKS = ["numpy", "jax", "torch"]
SIZES = [(24, 30), (30, 24), (24, 30), (17, 40), (24, 30), (30, 24), (24, 30), (20, 20), (24, 30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faces")
    table = noisy(folder / "images", SIZES).assign(label=list("abcabcaab"), weight=np.arange(9) / 4)
    table["mask"] = [str(folder / f"mask{row}.png") for row in range(9)]
    for name, size in zip(table["mask"], SIZES, strict=True):
        Image.fromarray(noise(*size) % 3).save(name)
    kb.write_index(table, folder / "index.pkl")
    for mode in ("grayscale", "rgb"):
        for side in (None, 20):
            kb.build_pack(table, folder / f"{mode}{side}.pack", color_mode=mode, max_side=side)
    return folder


def jitter(images, rng):
    return images + rng.integers(3, size=(len(images), 1, 1, 1)).astype(images.dtype)


OPTIONS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 4),
        "color_mode": st.sampled_from(["grayscale", "rgb"]),
        "max_side": st.sampled_from([None, 20]),
    },
    optional={
        "seed": st.integers(0, 9),
        "shuffle": st.booleans(),
        "rescale": st.just(1 / 255),
        "max_shapes": st.integers(1, 3),
        "shape_mode": st.sampled_from(["pad", "crop", "resize"]),
        "multiple_of": st.just(8),
        "pad_value": st.just(200),
        "remainder": st.just("fill"),
        "return_mask": st.just(True),
        "balance": st.just("label"),
        "weight_col": st.just("weight"),
        "transform": st.just(A.Compose([A.HorizontalFlip(), A.RandomBrightnessContrast()])),
    },
)
MORE = st.sampled_from(
    [
        {},
        {"label_mode": None},
        {"label_mode": "categorical", "batch_transform": jitter},
        {"label_mode": "segmentation", "y_col": "mask"},
        {"y_col": {"kind": "label", "size": "weight"}, "label_mode": {"kind": "int", "size": "raw"}},
        {"rank": 1, "world_size": 2},
    ]
)


@given(options=OPTIONS, more=MORE, epoch=st.integers(0, 3), data=st.data())
def test_all_faces_give_the_same_bytes(folder, options, more, epoch, data):
    options = {**options, **more}
    with kb.BucketSequence(folder / "index.pkl", workers=0, **options) as seq:
        seq.set_epoch(epoch)
        state, expected = seq.state_dict(), list(seq)
        seq.set_epoch(epoch)
        faces = [list(seq.to_tf_dataset())] if data.draw(st.integers(0, 5)) == 0 else []
    for framework in FRAMEWORKS:
        pack = folder / f"{options['color_mode']}{options['max_side']}.pack"
        run = data.draw(st.sampled_from([{"workers": 0}, {"workers": 2}, {"cache": "1MB"}, {"pack": pack}]))
        with kb.BucketLoader(folder / "index.pkl", framework=framework, **options, **run) as loader:
            loader.load_state_dict({**state, "batch": 0})
            batches = list(loader)
        if framework == "torch":  # Only the images and the padding mask have their channels first.
            first = [batch[0] if isinstance(batch, tuple) else batch for batch in batches]
            last = jax.tree.map(lambda tensor: tensor.permute(0, 2, 3, 1), first)
            batches = [
                (x, *batch[1:]) if isinstance(batch, tuple) else x for x, batch in zip(last, batches, strict=True)
            ]
        faces.append(batches)
    for batches in faces:
        assert jax.tree.structure(batches) == jax.tree.structure(expected)
        for found, wanted in zip(map(np.asarray, jax.tree.leaves(batches)), jax.tree.leaves(expected), strict=True):
            found = found.astype(np.int32) if found.dtype == np.int64 else found
            assert (found.shape, found.dtype, found.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())


@pytest.mark.parametrize("options", [{}, {"label_mode": "segmentation", "y_col": "mask"}])
def test_cross_entropy_takes_the_tensors_as_they_are(folder, options):
    with kb.BucketLoader(
        folder / "index.pkl", framework="torch", rescale=1, use_multiprocessing=True, **options
    ) as loader:
        batches = list(loader)
    for x, y in batches:
        logits = x if options else x.mean(dim=(2, 3))
        assert x.is_contiguous() and torch.nn.functional.cross_entropy(logits, y) >= 0


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_pass_is_the_next_epoch_and_resumes_from_every_step(tmp_path, framework):
    def make():
        return kb.BucketLoader(table, framework=framework, batch_size=2, transform=shade, label_mode="raw")

    def shade(image, rng):
        return {"image": image + rng.integers(99, dtype="uint8")}

    def run(loader, first):
        found = []
        for _ in range(first, 2):
            for x, y in loader:
                assert loader.rows(loader.state_dict()["batch"] - 1).tolist() == y.tolist()
                found.append((np.asarray(x).tobytes(), json.dumps(loader.state_dict())))
        return found

    table = painted(tmp_path)
    whole = run(make(), 0)
    assert len({x for x, _ in whole}) == 12
    for step, (_, saved) in enumerate(whole):
        resumed = make()
        resumed.load_state_dict(json.loads(saved))
        assert run(resumed, json.loads(saved)["epoch"]) == whole[step + 1 :]


def test_other_reads_do_not_move_a_running_pass(tmp_path):
    loader, reference = (kb.BucketLoader(painted(tmp_path), batch_size=2) for _ in range(2))
    found = []
    for _, y in loader:
        found.append(y.tolist())
        loader[0], loader.predict(lambda x: x[:, 0, 0, 0])
        assert loader.state_dict()["batch"] == len(found)
    assert found == [y.tolist() for _, y in reference] and loader.state_dict() == reference.state_dict()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_predict_takes_any_callable_and_cuts_the_padding(tmp_path, framework):
    options = {"max_shapes": 1, "pad_value": 99, "remainder": "fill", "batch_size": 4, "rank": 1, "world_size": 2}
    loader = kb.BucketLoader(painted(tmp_path), framework=framework, color_mode="grayscale", **options)
    result = loader.predict(lambda x: {"pixels": x, "least": [x.reshape(len(x), -1)[:, 4 * 12 + 4]]})
    assert result["least"][0].tolist() == list(range(11))
    assert [np.squeeze(image).shape for image in result["pixels"]] == MIXED
    assert [np.unique(image).tolist() for image in result["pixels"]] == [[row] for row in range(11)]


def test_a_module_predicts_in_evaluation_mode(tmp_path):
    loader = kb.BucketLoader(painted(tmp_path).assign(label=list("abc" * 4)[:11]), framework="torch", rescale=1)
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten())
    np.testing.assert_allclose(loader.predict(model)[:, 0], range(11), atol=1e-3)
    assert model.training and model[0].num_batches_tracked == 0
    assert loader.predict_table(model)["predicted"].tolist() == ["a"] * 11


def test_like_and_the_config_keep_the_data_format(tmp_path):
    table = noisy(tmp_path, [(6, 8)])
    loader = kb.BucketLoader(table, framework="torch")
    assert isinstance(loader.like(table)[0][0], torch.Tensor) and loader.like(table, framework="numpy")[0][0].shape == (
        1,
        3,
        6,
        8,
    )
    config = json.loads(json.dumps(loader.get_config()))
    assert kb.BucketSequence.from_config(config, table)[0][0].shape == (1, 3, 6, 8)
    assert kb.BucketLoader.from_config(config, table, data_format="channels_last")[0][0].shape == (1, 6, 8, 3)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"framework": "tf"}, kb.InputError, "framework must be one of"),
        ({"sharding": "rows"}, kb.InputError, 'needs framework="jax"'),
        ({"framework": "jax", "sharding": "rows"}, kb.InputError, "NamedSharding"),
        ({"data_format": "NCHW"}, kb.InputError, "data_format must be one of"),
        ({"framework": "jax", "label_mode": "raw"}, kb.InputError, "does not fit int32"),
        ({"colour": "rgb"}, TypeError, "colour"),
    ],
)
def test_bad_input(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        kb.BucketLoader(painted(tmp_path).assign(label=2**40), **options)[0]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_other_framework_is_imported(tmp_path, framework):
    painted(tmp_path / "images" / "a")
    program = f"""
        import sys, keras_buckets as kb
        loader = kb.BucketLoader(kb.build_index("images", labels="inferred"), framework="{framework}")
        assert len(list(loader)) == 3 and len(loader.like("images").predict(lambda x: x)) == 11
        print(*{{"keras", "tensorflow", "jax", "torch"}} & set(sys.modules))
    """
    assert python(script(tmp_path, program), cwd=tmp_path).stdout.strip() == framework.replace("numpy", "")


def test_a_sharding_splits_every_array_by_rows(tmp_path):
    kb.write_index(painted(tmp_path), tmp_path / "index.pkl")
    program = """
        import jax, numpy as np, keras_buckets as kb
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "model"))
        sharding = NamedSharding(mesh, PartitionSpec("rows", None, None, None))
        loader = kb.BucketLoader("index.pkl", framework="jax", sharding=sharding, batch_size=4)
        real = []
        for x, y, weights in loader:
            assert x.sharding == sharding and y.addressable_shards[0].data.shape == (len(y) // 2,)
            real += np.asarray(y)[np.asarray(weights) > 0].tolist()
        print(sorted(real) == loader.predict(jax.jit(lambda x: x.max(axis=(1, 2, 3)))).tolist() == list(range(11)))
        print(kb.BucketLoader("index.pkl", framework="jax", sharding=jax.devices()[3])[0][0].device.id)
    """
    done = python(script(tmp_path, program), cwd=tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=4")
    assert done.stdout.split() == ["True", "3"]


def test_only_the_outputs_that_hold_classes_become_int64(tmp_path):
    table = painted(tmp_path).assign(count=np.int32(3))
    outputs = {"y_col": {"kind": "label", "count": "count"}, "label_mode": {"kind": "int", "count": "raw"}}
    _, y = kb.BucketLoader(table, framework="torch", workers=0, **outputs)[0]
    assert [str(each.dtype) for each in y.values()] == ["torch.int64", "torch.int32"]


def test_weights_come_without_labels_too(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(weight=[1, 0.25])
    _, y, weights = kb.BucketLoader(table, label_mode=None, weight_col="weight", shuffle=False)[0]
    assert y is None and weights.tolist() == [1, 0.25]


def test_a_state_is_refused_if_any_field_differs(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(age=1.0, mask=lambda rows: rows["filename"])
    options = {"y_col": "mask", "label_mode": "segmentation", "inputs": ["age"]}
    state = kb.BucketLoader(table, **options).state_dict()
    kb.BucketLoader(table, **options, workers=0, cache="1MB").load_state_dict(state)
    changes = [(table.assign(age=2.0), {}), (table.assign(mask=table["mask"][0]), {})]
    for other, changed in (*changes, *((table, {"label_mode": mode}) for mode in (None, "map"))):
        with pytest.raises(kb.InputError, match="another table"):
            kb.BucketLoader(other, **options | changed).load_state_dict(state)
