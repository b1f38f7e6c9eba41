"""`cache="auto"`, which is the default."""

import os
import sys

import numpy as np
import pytest
from containers import encoded, samples, write_tar
from helpers import epoch_bytes, noise, noisy, painted, python, script
from PIL import Image

import keras_buckets as kb
from keras_buckets import machine
from keras_buckets.store import cache

IMAGE = 20 * 20 * 3
POOLS = [{"workers": 0}, {"workers": 2, "use_multiprocessing": False}, {"workers": 2, "use_multiprocessing": True}]


@pytest.fixture
def table(tmp_path):
    return noisy(tmp_path, [(20, 20)] * 40)


@pytest.fixture
def memory(monkeypatch):
    """A machine with this much free memory, less what the caches hold in each of its ranks."""
    room = {"free": 0, "ranks": 1}
    monkeypatch.setattr(cache, "_automatic", caches := type(cache._automatic)())
    monkeypatch.setattr(cache, "free_memory", lambda: room["free"] - room["ranks"] * sum(x.used for x in caches))
    monkeypatch.setattr(cache, "_SECONDS_BETWEEN_LOOKS", 0)
    return room


@pytest.mark.parametrize("pool", POOLS)
def test_the_first_pass_fills_it_and_later_ones_decode_nothing(table, pool):
    expected = [epoch_bytes(kb.BucketLoader(table, cache=None, batch_size=8), epoch) for epoch in range(2)]
    with kb.BucketLoader(table, batch_size=8, **pool) as loader:
        assert loader.predict(lambda x: x).shape == (40, 20, 20, 3) and loader.summary().cache_bytes == 0
        assert epoch_bytes(loader) == expected[0] and loader.summary().cache_share == 1
        loader._bucket_loader.table_rows.column("file_size")[:] = 1  # So reading any file would be an error.
        assert epoch_bytes(loader, 1) == expected[1]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("size", ["auto", "1MB"])
def test_a_file_that_changes_is_still_noticed(tmp_path, pool, size):
    table = noisy(tmp_path, [(8, 8)] * 2, ".bmp")
    with kb.BucketLoader(table, shuffle=False, cache=size, **pool) as loader:
        epoch_bytes(loader)
        times = os.stat(table["filename"][1])
        Image.new("RGB", (8, 8), "white").save(table["filename"][1])
        os.utime(table["filename"][1], ns=(times.st_atime_ns, times.st_mtime_ns + 1000))
        assert loader[0][0][1].min() == 255  # As without a cache, since its size and length are those of the index.
        Image.new("RGB", (8, 9)).save(table["filename"][1])
        with pytest.raises(kb.ImageChangedError, match=r"001\.bmp"):
            loader[0]


def test_so_is_a_deleted_file_and_a_changed_container(tmp_path):
    images = [encoded(noise(8, 8, 3, seed=row)) for row in range(2)]
    tar, loose = write_tar(tmp_path / "a.tar", samples(images)), painted(tmp_path / "loose")
    for source, change in (
        (tar, lambda: write_tar(tar, samples(images[::-1]))),
        (loose, (tmp_path / "loose/003.png").unlink),
    ):
        loader = kb.BucketLoader(source, workers=0)
        epoch_bytes(loader), change()
        with pytest.raises(kb.ImageError, match=r"no longer at the place|no such file"):
            epoch_bytes(loader)


def test_the_loaders_of_a_process_and_the_ranks_of_a_machine_share_a_quarter(table, memory, monkeypatch):
    memory["free"] = 4 * 50 * IMAGE
    loaders = [kb.BucketLoader(table, batch_size=1, workers=0) for _ in range(3)]
    assert len({str(epoch_bytes(each)) for each in loaders}) == 1
    assert [each.summary().cache_bytes // IMAGE for each in loaders] == [40, 10, 0]
    for each in loaders:
        each.close()
    for environment, memory["ranks"], images in (({}, 4, 12), ({"LOCAL_WORLD_SIZE": "2"}, 2, 25)):
        monkeypatch.setattr(os, "environ", environment)
        with kb.BucketLoader(table, batch_size=1, workers=0, rank=0, world_size=4) as rank:
            for epoch in range(20):
                epoch_bytes(rank, epoch)
            assert 0.85 * images <= rank.summary().cache_bytes // IMAGE <= images


def test_it_compresses_only_what_would_not_fit(tmp_path, memory):
    table = painted(tmp_path, [(200, 200)] * 8)
    for free, most in ((10**9, 8 * 120_000), (4 * 300_000, 8 * 2000)):
        memory["free"] = free
        with kb.BucketLoader(table, batch_size=1, workers=0) as loader:
            assert epoch_bytes(loader) == epoch_bytes(loader)
            assert loader.summary().cache_share == 1 and most / 10 < loader.summary().cache_bytes <= most


@pytest.mark.parametrize("pool", POOLS)
def test_it_gives_its_memory_back_when_the_program_needs_that(table, memory, pool):
    memory["free"] = 10**6
    expected, found = epoch_bytes(kb.BucketLoader(table, cache=None, batch_size=4), 1), []
    with kb.BucketLoader(table, batch_size=4, **pool) as loader:
        epoch_bytes(loader)
        for x, y in loader:
            found.append([(part.shape, part.tobytes()) for part in (x, y)])
            memory["free"] = 60 * IMAGE if len(found) >= 3 else 10**6
        assert found == expected and loader.summary().cache_bytes is None


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("max", "current", "")),
        ("4:memory:/job/step", "memory/job", ("limit_in_bytes", "usage_in_bytes", "total_")),
        ("4:memory:/docker/unseen", "memory", ("limit_in_bytes", "usage_in_bytes", "total_")),
    ],
)
def test_a_containers_limit_counts_at_any_level(tmp_path, monkeypatch, line, folder, names):
    (group := tmp_path / folder).mkdir(parents=True)
    (group / "step").mkdir()
    (group / "step/memory.max").write_text("max\n")
    (group / f"memory.{names[0]}").write_text("9000\n")
    (group / f"memory.{names[1]}").write_text("8000\n")
    (group / "memory.stat").write_text(f"shmem 99\n{names[2]}active_file 200\n{names[2]}inactive_file 30\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.free_memory() == 1230


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is that of Linux")
def test_data_ten_times_as_large_as_a_limit_on_memory(tmp_path):
    Image.fromarray(noise(500, 667, 3)).save(tmp_path / "a.bmp")
    for number in range(2000):
        os.link(tmp_path / "a.bmp", tmp_path / f"{number}.bmp")
    program = """
        import resource, psutil, keras_buckets as kb
        loader = kb.BucketLoader(".", label_mode=None, batch_size=4, workers=0)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200_000_000,) * 2)
        print(sum(map(len, loader)), loader.summary().cache_bytes)
    """
    rows, used = map(int, python(script(tmp_path, program), cwd=tmp_path).stdout.split())
    assert rows == 2001 and 25e6 < used <= 50e6


def test_arrays_in_memory_and_packs_are_not_kept_twice(table, tmp_path):
    kb.build_pack(table, tmp_path / "a.pack")
    arrays = kb.BucketLoader([np.zeros((8, 8, 3), np.uint8)], label_mode=None)
    for loader in (arrays, kb.BucketLoader(table, pack=tmp_path / "a.pack")):
        assert epoch_bytes(loader) and loader.summary().cache_bytes is None
