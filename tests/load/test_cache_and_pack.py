import collections
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import epoch_bytes, eventually, load, noise, noisy, painted, sequence
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb


@pytest.fixture
def mixed(tmp_path):
    """Images that compress and images that do not, in four turns."""
    folder = tmp_path / "data" / "images"
    painted(folder / "flat", [(30, 40), (40, 30), (7, 5)])
    noisy(folder / "photos", [(30, 40), (50, 50)], ".jpg")
    return kb.add_rotations(kb.build_index(folder, labels="inferred"))


@pytest.mark.parametrize("pool", [{"workers": 0}, {"workers": 2, "use_multiprocessing": True}])
def test_a_cache_keeps_its_share_within_its_budget_across_epochs(tmp_path, pool):
    table = noisy(tmp_path, [(10, 10)] * 100)
    options = {
        "batch_size": 8,
        "label_mode": "raw",
        "transform": lambda image, rng: {"image": np.add(image, rng.integers(9, dtype="uint8"), out=image)},
    }
    expected = [epoch_bytes(kb.BucketSequence(table, workers=0, **options), epoch) for epoch in range(3)]
    with kb.BucketSequence(table, cache="9.1kB", on_error="skip", **options, **pool) as seq:
        assert [[batch[:2] for batch in epoch_bytes(seq, epoch)] for epoch in range(3)] == expected
        assert (seq.summary().cache_bytes, seq.summary().cache_share) == (9000, 0.3)
        shutil.rmtree(tmp_path)
        seq.set_epoch(3)
        with pytest.warns(kb.BucketsWarning, match="no such file"):
            assert sum(weights.sum() for _, _, weights in seq) == 30


def test_a_cache_compresses_and_holds_turned_copies_once(mixed):
    seq = kb.BucketSequence(mixed, cache="1GB", workers=2, use_multiprocessing=True)
    expected = epoch_bytes(kb.BucketSequence(mixed), 1)
    epoch_bytes(seq)
    assert 3 * (1200 + 2500) < seq.summary().cache_bytes < 3 * (1200 + 2500) + 400
    shutil.rmtree(os.path.dirname(os.path.dirname(mixed["filename"][0])))
    assert epoch_bytes(seq, 1) == expected
    seq.close()


@pytest.mark.parametrize(
    "pixels", [{}, {"color_mode": "grayscale", "max_side": 20}, {"color_mode": "rgba", "dtype": "uint16"}]
)
def test_a_pack_equals_the_files_and_needs_none_of_them(tmp_path, mixed, pixels):
    pack = tmp_path / "all.pack"
    kb.build_pack(mixed, pack, **pixels)
    subset = mixed.iloc[::-3]
    variants = [{"batch_size": 3}, {"max_shapes": 2, "rescale": 0.5, "workers": 2, "use_multiprocessing": True}]
    expected = [epoch_bytes(kb.BucketSequence(subset, **pixels, **more)) for more in variants]
    kb.write_index(subset, tmp_path / "data" / "index.pkl")
    shutil.rmtree(tmp_path / "data" / "images")
    moved = (tmp_path / "data").rename(tmp_path / "elsewhere") / "index.pkl"
    assert [epoch_bytes(kb.BucketSequence(moved, pack=pack, **pixels, **more)) for more in variants] == expected
    kb.BucketSequence(moved, pack=pack, **pixels).close()


def test_turned_copies_are_packed_once(tmp_path, mixed):
    kb.build_pack(mixed, tmp_path / "turned.pack")
    kb.build_pack(mixed[mixed["turn"] == 90], tmp_path / "one.pack")
    assert (tmp_path / "turned.pack").read_bytes() == (tmp_path / "one.pack").read_bytes()


def test_a_pack_of_something_else_is_refused(tmp_path):
    table, pack = noisy(tmp_path / "a", [(8, 8)] * 3, ".bmp"), tmp_path / "a.pack"
    kb.build_pack(table.head(2), pack)
    with pytest.raises(kb.PackError, match="color_mode='rgb', not color_mode='grayscale'"):
        sequence(table.head(2), pack=pack)
    with pytest.raises(kb.PackError, match="max_side=None, not max_side=4"):
        load(table.head(2), pack=pack, max_side=4)
    with pytest.raises(kb.PackError, match=r"lacks 1 image.*\n.*002\.bmp"):
        load(table, pack=pack)
    os.utime(table["filename"][0], (1, 1))  # Touched, but the same bytes.
    assert len(load(table.head(2), pack=pack)) == 2
    Image.fromarray(noise(8, 8, 3, seed=9)).save(table["filename"][1])  # Other pixels in as many bytes.
    reindexed = kb.build_index(table["filename"][1:2])
    with pytest.raises(kb.PackError, match=r"other versions of 1 image.*\n.*001\.bmp"):
        load(table.head(2), pack=pack)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(kb.PackError, match="other versions"):
        load(reindexed, pack=pack)
    with pytest.raises(kb.PackError, match="no pack"):
        load(table, pack=tmp_path / "none.pack")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    table = painted(folder, [(20, 20), (3, 3), (30, 9)])
    kb.build_pack(table, folder / "good.pack")
    return table, (folder / "good.pack").read_bytes(), load(table), folder


@given(data=st.data())
def test_a_damaged_pack_is_never_read_as_good(packed, data):
    table, good, expected, folder = packed
    position = data.draw(st.integers(0, len(good) - 1))
    flipped = bytes([good[position] ^ data.draw(st.integers(1, 255))])
    (folder / "bad.pack").unlink(missing_ok=True)
    (folder / "bad.pack").write_bytes(
        good[:position] + data.draw(st.sampled_from([b"", flipped + good[position + 1 :]]))
    )
    try:
        found = load(table, pack=folder / "bad.pack", on_error="skip")
    except kb.PackError:
        return
    assert [image.tobytes() for image in found] == [image.tobytes() for image in expected]  # A record for resuming.


def test_a_pack_that_declares_too_much_is_refused(packed, monkeypatch):
    monkeypatch.setenv("KERAS_BUCKETS_MAX_PIXELS", "300")
    with pytest.raises(kb.PackError, match=r"400 pixels.*KERAS_BUCKETS_MAX_PIXELS"):
        load(packed[0], pack=packed[3] / "good.pack")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe to hold the job still")
def test_packing_resumes_after_a_kill_and_keeps_a_second_job_out(tmp_path):
    table, pack = noisy(tmp_path / "images", [(40, 40)] * 200), tmp_path / "all.pack"
    table = table.drop(columns=["file_size", "file_mtime"])
    kb.write_index(table, tmp_path / "index.pkl")
    expected, last = load(table), tmp_path / "images" / "199.png"
    last.rename(tmp_path / "aside")
    os.mkfifo(last)  # Reading it waits for ever.
    job = subprocess.Popen(
        [sys.executable, "-m", "keras_buckets", "pack", "index.pkl", "-o", pack, "--workers", "0"], cwd=tmp_path
    )
    partial = tmp_path / "all.pack.partial"
    try:
        eventually(lambda: partial.exists() and partial.stat().st_size > 100 * 4800, 60)
        with pytest.raises(kb.PackError, match="Another job"):
            kb.build_pack(table, pack)
    finally:
        job.kill()
        job.wait()
    for path in (pack, partial):
        with pytest.raises(kb.PackError, match="unfinished"):
            load(table, pack=path)
    (tmp_path / "aside").replace(last)
    first = tmp_path / "images" / "000.png"  # Spoil it unnoticeably: only a run that resumes can succeed.
    status = first.stat()
    first.write_bytes(bytes(status.st_size))
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    kb.build_pack(table, pack)
    np.testing.assert_array_equal(load(table, pack=pack), expected)
    assert not partial.exists()


def test_an_unfinished_pack_of_other_options_is_not_resumed(tmp_path):
    table, pack = noisy(tmp_path, [(8, 8)] * 3), tmp_path / "a.pack"
    kb.build_pack(table, pack, max_side=4, interpolation="nearest")
    pack.rename(tmp_path / "a.pack.partial")
    kb.build_pack(table, pack, max_side=4)
    np.testing.assert_array_equal(load(table, pack=pack, max_side=4), load(table, max_side=4))


def test_free_space_is_checked_first_by_an_estimate_of_the_packed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(20_000))
    kb.build_pack(painted(tmp_path / "flat", [(100, 100)] * 9), tmp_path / "flat.pack")
    with pytest.raises(kb.PackError, match=r"needs about 0\.3 MB"):
        kb.build_pack(noisy(tmp_path / "photos", [(100, 100)] * 9), tmp_path / "photos.pack")
    assert (tmp_path / "flat.pack").exists() and not (tmp_path / "photos.pack").exists()


def test_packing_never_overwrites_another_kind_of_file(tmp_path):
    table = painted(tmp_path)
    with pytest.raises(kb.InputError, match="is not a pack"):
        kb.build_pack(table, table["filename"][0])


def test_a_pack_of_a_twin_folder_is_refused(tmp_path):
    for part, first in (("train", 0), ("test", 100)):
        (tmp_path / part).mkdir()
        for number in range(4):
            Image.new("L", (8, 8), first + number).save(tmp_path / part / f"{number}.bmp")
            os.utime(tmp_path / part / f"{number}.bmp", (1_600_000_000, 1_600_000_000))  # As an archive restores it.
    kb.build_pack(tmp_path / "train", tmp_path / "a.pack")
    test = kb.build_index(tmp_path / "test")
    with pytest.raises(kb.PackError, match="other versions of 4 images"):
        load(test, pack=tmp_path / "a.pack")
    assert len(load(shutil.copytree(tmp_path / "train", tmp_path / "copy"), pack=tmp_path / "a.pack")) == 4
    shutil.rmtree(tmp_path / "test")
    for table in (test, test.drop(columns="file_mtime")):
        with pytest.raises(kb.PackError, match="built from another folder"):
            load(table, pack=tmp_path / "a.pack")
    kb.write_index(kb.build_index(tmp_path / "train"), tmp_path / "index.pkl")
    (moved := tmp_path / "moved").mkdir()
    for name in ("a.pack", "index.pkl"):
        shutil.move(tmp_path / name, moved)
    assert [each.max() for each in load(moved / "index.pkl", pack=moved / "a.pack")] == [0, 1, 2, 3]


@pytest.mark.parametrize("moved", [False, True])
def test_a_folder_may_hold_one_of_its_own_name(tmp_path, moved):
    noisy(tmp_path / "a" / "images", [(8, 8)] * 2)
    noisy(tmp_path / "a" / "images" / "images", [(9, 9)] * 2)
    kb.build_pack(tmp_path / "a" / "images", tmp_path / "a.pack")
    table = kb.build_index((tmp_path / "a").rename(tmp_path / "b") if moved else tmp_path / "a")
    for side in (8, 9):
        part = table[table["width"] == side]
        np.testing.assert_array_equal(load(part, pack=tmp_path / "a.pack"), load(part))


@pytest.mark.parametrize("make", [painted, noisy])
@pytest.mark.parametrize("processes", [False, True])
def test_a_pack_that_is_cut_short_while_in_use_is_an_error(tmp_path, make, processes):
    table = make(tmp_path / "images", [(64, 64)] * 100).assign(label=0)
    kb.build_pack(table, tmp_path / "a.pack")
    seq = kb.BucketLoader(table, batch_size=2, pack=tmp_path / "a.pack", workers=1, use_multiprocessing=processes)
    seq[0]
    os.truncate(tmp_path / "a.pack", 0)
    with pytest.raises(kb.PackError, match="cut short"):
        list(seq)
