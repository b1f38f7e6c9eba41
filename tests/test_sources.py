"""One contract for every place that images can come from, and what every storage must do."""

import gc
import io
import pickle
import shutil
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from containers import encoded, samples, write_parquet, write_tar, write_tfrecord, write_zip
from helpers import noise
from PIL import Image

import keras_buckets as kb
from keras_buckets import files
from keras_buckets.cli import main
from keras_buckets.sources import storage_for

# Noise beside plain areas, so that a compressor has work to do. Together they fill many blocks and pages.
PIXELS = [
    np.hstack([noise(90 + row % 3, 100, 3, seed=row), np.full((90 + row % 3, 30, 3), row, "u1")]) for row in range(40)
]
IMAGES = [encoded(pixels, compress_level=0) for pixels in PIXELS]
LABELS = list(range(len(PIXELS)))


def loose(folder, prefix=""):
    for row, data in enumerate(IMAGES):
        (folder / str(row)).mkdir()
        (folder / str(row) / "a.png").write_bytes(data)
    return f"{prefix}{folder}"


def npy_files(folder):
    for row, pixels in enumerate(PIXELS):
        (folder / str(row)).mkdir()
        np.save(folder / str(row) / "a.npy", np.asfortranarray(pixels) if row % 2 else pixels)
    return folder


def shards(folder):
    for start in (0, 25):
        write_tar(folder / f"shard-{start // 25:03}.tar", samples(IMAGES[start : start + 25], start))
    return folder


def parquet(**how):
    return lambda folder: write_parquet(folder / "a.parquet", {"image": IMAGES, "label": LABELS}, **how)


def hugging_face(folder):
    cells = [{"bytes": data, "path": "same.png"} for data in IMAGES]
    how = {"row_group_size": 16, "compression": "none", "use_dictionary": False}
    return write_parquet(folder / "a.parquet", {"label": LABELS, "image": cells}, {"image": {"_type": "Image"}}, **how)


def tfrecord(folder, **how):
    examples = [{"image/encoded": data, "image/class/label": row} for row, data in enumerate(IMAGES)]
    return write_tfrecord(folder / "train-00000-of-00001", examples, **how)


def class_folders():
    return {f"all/{row}/a.png": data for row, data in enumerate(IMAGES)}


def in_memory(convert):
    return lambda folder: pd.DataFrame(
        {"filename": pd.Series(list(map(convert, LABELS)), dtype=object), "label": LABELS}
    )


SOURCES = {
    "folder": loose,
    "glob": lambda folder: loose(folder) + "/*/*.png",
    "file URL": lambda folder: loose(folder, "file://"),
    "simplecache": lambda folder: loose(folder, "simplecache::file://"),
    "filecache": lambda folder: loose(folder, "filecache::file://"),
    "tar URL": lambda folder: f"tar://all::{write_tar(folder / 'a.tar', class_folders())}",
    "zip URL": lambda folder: f"zip://all::{write_zip(folder / 'a.zip', class_folders())}",
    "npy": npy_files,
    "folder of shards": shards,
    "glob of shards": lambda folder: f"{shards(folder)}/shard-*.tar",
    "range of shards": lambda folder: f"{shards(folder)}/shard-{{000..001}}.tar",
    "list of shards": lambda folder: sorted(shards(folder).iterdir()),
    "shards through fsspec": lambda folder: f"file://{shards(folder)}/*.tar",
    "cached shards": lambda folder: f"simplecache::file://{shards(folder)}/*.tar",
    **{
        f"slow tar.{kind}": lambda folder, kind=kind: write_tar(folder / f"a.tar.{kind}", samples(IMAGES), f"w:{kind}")
        for kind in ("gz", "xz")
    },
    "zip": lambda folder: write_zip(folder / "a.zip", class_folders()),
    "deflated zip": lambda folder: write_zip(folder / "a.zip", class_folders(), zipfile.ZIP_DEFLATED),
    "bzip2 zip": lambda folder: write_zip(folder / "a.zip", class_folders(), zipfile.ZIP_BZIP2),
    "Hugging Face": hugging_face,
    "Parquet": parquet(),
    "Parquet, pages of version 2": parquet(data_page_version="2.0", use_dictionary=False, write_batch_size=7),
    **{f"Parquet, {codec}": parquet(compression=codec, row_group_size=9) for codec in ("gzip", "lz4", "brotli")},
    "slow Parquet, zstd": parquet(compression="zstd"),
    "slow Parquet, prefixes": parquet(use_dictionary=False, column_encoding={"image": "DELTA_BYTE_ARRAY"}),
    "TFRecord": tfrecord,
    "slow TFRecord": lambda folder: tfrecord(folder, gzipped=True),
    "memory": in_memory(
        lambda row: (IMAGES[row], PIXELS[row], Image.fromarray(PIXELS[row]), io.BytesIO(IMAGES[row]))[row % 4]
    ),
}


def indexed(source):
    table = kb.build_index(source)
    return table if "label" in table.columns else kb.build_index(source, labels="inferred")


def assert_gives_each_image_with_its_label(table, **options):
    with kb.BucketLoader(table, label_mode="raw", batch_size=4, **options) as loader:
        found = [(int(label), image.copy()) for x, y in loader for image, label in zip(x, y, strict=True)]
    order = [label for label, _ in found]
    assert sorted(order) == LABELS and np.mean(np.abs(np.diff(order)) > 6) > 0.5
    assert all(np.array_equal(image, PIXELS[label]) for label, image in found)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_keeps_the_contract(kind, tmp_path):
    (folder := tmp_path / "data").mkdir()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", kb.BucketsWarning)
        table = indexed(SOURCES[kind](folder))
        gc.collect()
        for processes in (False, True):
            assert_gives_each_image_with_its_label(table, workers=1 if processes else 4, use_multiprocessing=processes)
        kb.build_pack(table, tmp_path / "a.pack", workers=2)
        if kind == "memory":
            table = pickle.loads(pickle.dumps(table))
        elif ":" not in table["filename"][0]:
            kb.write_index(table, folder / "index.csv")
            table = shutil.move(folder, tmp_path / "moved") / "index.csv"
            assert main(["verify", str(table)]) == 0
        assert_gives_each_image_with_its_label(table, workers=0)
    said = [str(each.message) for each in said if each.category is kb.BucketsWarning]
    assert all("A pack is the cure" in each for each in said) and bool(said) == kind.startswith("slow")
    assert_gives_each_image_with_its_label(table, workers=0, pack=tmp_path / "a.pack")


@pytest.fixture(params=["path", "file://", "memory://"])
def folder(request, tmp_path):
    folder = str(tmp_path) if request.param == "path" else f"{request.param}{tmp_path}"
    (tmp_path / "sub").mkdir()
    for name in ("a.bin", "sub/b.bin", ".hidden", "sub/Thumbs.db"):
        storage_for(folder).write(files.join(folder, name), name.encode() * 100)
    return folder


def test_names_sizes_and_bytes(folder):
    storage = pickle.loads(pickle.dumps(storage_for(folder)))
    name = files.join(folder, "sub/b.bin")
    assert sorted(storage.names(folder)) == ["a.bin", "sub/b.bin"] and storage.glob(f"{folder}/s*/*.bin") == [name]
    assert sorted(storage.entries(folder)) == [".hidden", "a.bin", "sub"]
    assert storage.is_folder(folder) and not storage.is_folder(name)
    assert [storage.read(name, size=size) for size in (-1, 5, 900, 9000)] == [b"sub/b.bin" * 100] * 4
    assert storage.read_part(name, 895, 10) == b"b.bin"
    with storage.open(name) as file:
        file.seek(13)
        assert file.read(5) == b"b.bin" and storage.stat(name, file) == storage.stat(name)
    storage.write(name, b"new")
    assert storage.stat(name)[0] == 3 and storage.read(name) == b"new"


def test_a_missing_file(folder):
    storage = storage_for(folder)
    for action in (storage.stat, storage.read, storage.open):
        with pytest.raises(FileNotFoundError):
            action(files.join(folder, "none.bin"))


def test_threads_read_at_once(folder):
    names = [files.join(folder, name) for name in ("a.bin", "sub/b.bin")] * 50
    with ThreadPoolExecutor(4) as pool:
        assert [len(data) for data in pool.map(storage_for(folder).read, names)] == [500, 900] * 50
