"""What a release stored still opens, and means the same rows, labels, shapes and pixels."""

import json

import numpy as np
import pytest
from helpers import load
from PIL import Image, ImageOps
from released import CONFIGS, INDEXES, LOADERS, PACKS, SECOND, TARGETS, described, many_sizes, rows_of

import keras_buckets as kb

FIXTURES = SECOND.parent / "version_1"
STATES = json.loads((SECOND / "states.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:shape_mode=.resize. cuts", "ignore:These containers are compressed")


def assert_as_released(loader, name):
    with np.load(SECOND / "rows.npz") as stored:
        for row, (x, y) in enumerate(rows_of(loader)):
            expected = stored[f"{name} {row} x"]
            assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
            assert np.abs(x.astype(float) - expected).mean() <= expected.max() / 100
            assert y.tolist() == stored[f"{name} {row} y"].tolist()


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_of_the_last_release_opens(name):
    table = kb.read_index(SECOND / name)
    assert table["label"].tolist() == ["ant", "007", "bee"] * 8 and table["weight"].tolist() == [1, 2] * 12
    assert_as_released(kb.BucketLoader(table, shuffle=False, workers=0), "exact")


@pytest.mark.parametrize("name", PACKS)
def test_a_pack_of_the_last_release_opens(name):
    assert_as_released(many_sizes(pack=SECOND / name, shuffle=False, **PACKS[name]), name)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_of_the_last_release_keeps_its_shapes_and_its_padding(name):
    config = SECOND / f"{name}.buckets.json"
    loader = kb.BucketLoader.from_config(config, SECOND / "index.csv", workers=0)
    assert_as_released(loader, name)
    assert_as_released(kb.BucketLoader.from_config(loader.get_config(), SECOND / "index.csv", workers=0), name)
    if name != "patches":
        served = kb.Preprocessor(config)(SECOND / "images" / "05.png")
        assert np.array_equal(served[0], rows_of(loader)[5][0])


REPLANNED = ["BucketSequence: resize", "BucketSequence: masks, resize"]  # Their shapes were chosen by area as well.


@pytest.mark.parametrize("name", REPLANNED)
def test_a_saved_state_whose_shapes_are_now_chosen_by_aspect_resumes_at_the_start_of_its_epoch(name):
    resumed, whole = LOADERS[name](), LOADERS[name]()
    with pytest.warns(kb.BucketsWarning, match="resumes at the start of epoch 1"):
        resumed.load_state_dict(STATES[name]["state"])
    whole.set_epoch(1)
    assert described(resumed) == described(whole)


@pytest.mark.parametrize("name", [name for name in LOADERS if name not in REPLANNED])
def test_a_saved_state_resumes_with_the_batches_that_remained(name):
    resumed = LOADERS[name]()
    resumed.load_state_dict(STATES[name]["state"])
    assert described(resumed) == STATES[name]["rest"]


@pytest.mark.parametrize("name", TARGETS)
def test_a_saved_state_of_every_kind_of_target_resumes_with_the_rows_that_remained(name):
    resumed, saved = TARGETS[name](), json.loads((SECOND / "target_states.json").read_text())[name]
    resumed.load_state_dict(saved["state"])
    assert [resumed.rows(index).tolist() for index in range(saved["state"]["batch"], len(resumed))] == saved["rows"]
    assert len(list(resumed)) == len(saved["rows"]) > 0


def test_a_state_of_many_sizes_resumes_exactly_at_exact_sizes():
    resumed = many_sizes(max_shapes=None)
    resumed.load_state_dict(STATES["many sizes"]["state"])
    assert described(resumed) == STATES["many sizes"]["rest"]


def as_a_viewer_shows(row):
    with Image.open(row.filename) as image:
        image.seek(row.page)
        return np.asarray(ImageOps.exif_transpose(image).convert("L").rotate(row.turn, expand=True))


@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "json", "jsonl"])
def test_data_of_format_version_1_opens(suffix):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    table = kb.read_index(FIXTURES / f"index.{suffix}")
    assert table[list(expected["columns"])].to_dict("list") == expected["columns"]
    for how in ({}, {"pack": FIXTURES / "pages.pack"}):
        for image, row in zip(load(table, color_mode="grayscale", **how), table.itertuples(), strict=True):
            np.testing.assert_allclose(image[:, :, 0].astype(int), as_a_viewer_shows(row), atol=1)
    seq = kb.BucketSequence.from_config(FIXTURES / "model.buckets.json", table, remainder="fill")
    assert (seq.class_names, [list(batch[0].shape) for batch in seq]) == ([0, 90, 180, 270], expected["batches"])


def test_a_config_of_format_version_2_opens():
    config, table = FIXTURES.parent / "version_2" / "model.buckets.json", kb.read_index(FIXTURES / "index.csv")
    assert [batch[0].shape for batch in kb.BucketLoader.from_config(config, table, remainder="fill")] == [
        (32, 1, 80, 60),
        (32, 1, 60, 80),
    ]


def test_a_config_of_format_version_2_with_patches_opens():
    config, table = FIXTURES.parent / "version_2" / "patches.buckets.json", kb.read_index(FIXTURES / "index.csv")
    x, y, _ = kb.BucketLoader.from_config(config, table)[0]
    assert (x["patches"].shape, y.shape) == ((2, 160, 64), (2, 6))


def test_a_pack_of_format_version_2_opens():
    folder, table = FIXTURES.parent / "version_2", kb.read_index(FIXTURES / "index.csv")
    ((x, y),) = kb.BucketLoader.from_config(folder / "sized.buckets.json", table, pack=folder / "pages.pack")
    ((expected, _),) = kb.BucketLoader.from_config(folder / "sized.buckets.json", table)
    assert (x.shape, y.shape) == ((20, 30, 42, 1), (20, 4)) and abs(x.astype(int) - expected).max() <= 1


def test_containers_and_arrays_of_format_version_2_open():
    """The index names members of a tar, a gzipped tar, a deflated zip and a Parquet file with Snappy."""
    folder = FIXTURES.parent / "version_2"
    table = kb.read_index(folder / "containers.csv")
    for how in ({}, {"pack": folder / "arrays.pack"}):
        ((x, y),) = kb.BucketLoader.from_config(folder / "arrays.buckets.json", table, **how)
        assert x.dtype == np.float16 and x.shape == (8, 3, 4, 2) and x[:, 0, 0, 0].tolist() == (y / 4).tolist()


@pytest.mark.parametrize("kind", [kb.BucketLoader, kb.BucketSequence])
def test_a_state_whose_plan_is_now_another_resumes_at_the_start_of_its_epoch(kind):
    resumed, whole = (kind(SECOND / "index.csv", batch_size=4, workers=0) for _ in range(2))
    with pytest.warns(kb.BucketsWarning, match="resumes at the start of epoch 1"):
        resumed.load_state_dict(STATES["many sizes"]["state"])
    whole.set_epoch(1)
    assert described(resumed) == described(whole)
    with pytest.warns(kb.BucketsWarning, match="start of epoch 2"):
        resumed.load_state_dict({**STATES["many sizes"]["state"], "batch": 12})
    assert not list(resumed) and described(resumed) == described(whole)
    with pytest.raises(kb.InputError, match="another table, seed"):
        kind(SECOND / "index.csv", batch_size=4, seed=1).load_state_dict(STATES["many sizes"]["state"])
