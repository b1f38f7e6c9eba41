"""What every source of files must do."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_buckets import files
from keras_buckets.sources import source_for


@pytest.fixture(params=["path", "file://", "memory://"])
def folder(request, tmp_path):
    folder = str(tmp_path) if request.param == "path" else f"{request.param}{tmp_path}"
    (tmp_path / "sub").mkdir()
    for name in ("a.bin", "sub/b.bin", ".hidden", "sub/Thumbs.db"):
        source_for(folder).write(files.join(folder, name), name.encode() * 100)
    return folder


def test_names_sizes_and_bytes(folder):
    source = pickle.loads(pickle.dumps(source_for(folder)))
    name = files.join(folder, "sub/b.bin")
    assert sorted(source.names(folder)) == ["a.bin", "sub/b.bin"]
    assert source.is_folder(folder) and not source.is_folder(name)
    assert [source.read(name, size=size) for size in (-1, 5, 900, 9000)] == [b"sub/b.bin" * 100] * 4
    with source.open(name) as file:
        file.seek(13)
        assert file.read(5) == b"b.bin" and source.stat(name, file) == source.stat(name)
    source.write(name, b"new")
    assert source.stat(name)[0] == 3 and source.retrying(lambda: source.read(name)) == b"new"


def test_a_missing_file(folder):
    source = source_for(folder)
    for action in (source.stat, source.read, source.open):
        with pytest.raises(FileNotFoundError):
            action(files.join(folder, "none.bin"))


def test_threads_read_at_once(folder):
    names = [files.join(folder, name) for name in ("a.bin", "sub/b.bin")] * 50
    with ThreadPoolExecutor(4) as pool:
        assert [len(data) for data in pool.map(source_for(folder).read, names)] == [500, 900] * 50
