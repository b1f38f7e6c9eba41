"""Small files that stand for gigabytes or hours, each read by a process with a cap on its memory and its time."""

import io
import json
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from containers import encoded, write_parquet, write_tar, write_zip
from helpers import load, python
from PIL import Image

import keras_buckets as kb
from keras_buckets.cli import main
from keras_buckets.sources.base import LocalSource

PNG = encoded(np.zeros((8, 8), np.uint8))
CAPPED = """
import pathlib, resource, sys
import pyarrow.parquet
import keras_buckets as kb
kb.BucketLoader, kb.Preprocessor
path = pathlib.Path(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print("gave", eval(sys.argv[2]))
except kb.InputError as error:
    print("refused:", error)
"""


def capped(path, call):
    if sys.platform != "linux":
        pytest.skip("The caps need Linux")
    return python("-c", CAPPED, path, call, ARROW_DEFAULT_MEMORY_POOL="system").stdout


ALIASES = "a0: &a0 [ha]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
IMAGES = [{"id": 1, "file_name": "a.png"}]
MANY = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2]}] * 9000
ENTITIES = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(12))
MASK = '<mask label="a" rle="0, 9000000000" left="0" top="0" width="90000" height="100000"/>'
FILES = {
    "aliases.yaml": ALIASES + "names: [*a12]\n",
    "shape.yaml": ALIASES + "names: [a]\nkpt_shape: *a12\n",
    "deep.yaml": "names: " + "[" * 100_000 + "]" * 100_000,
    "deep.json": "[" * 100_000 + "]" * 100_000,
    "wide.json": json.dumps({"categories": [], "images": [{**IMAGES[0], "height": 8, "width": 10**400}]}),
    "points.json": json.dumps(
        {
            "categories": [{"id": 1, "name": "a"}],
            "images": IMAGES,
            "annotations": [*MANY, {**MANY[0], "keypoints": [1] * 90000}],
        }
    ),
    "entities.xml": f'<!DOCTYPE a [<!ENTITY a0 "ha">{ENTITIES}]><annotations><image name="&a12;"/></annotations>',
    "mask.xml": f'<annotations><image name="a.png" width="8" height="8">{MASK}</image></annotations>',
}


@pytest.mark.parametrize("name", FILES)
def test_annotations(tmp_path, name):
    for each, data in (("a.png", PNG), ("a.txt", b"0 .5 .5 .2 .2"), (name, FILES[name].encode())):
        (tmp_path / each).write_bytes(data)
    assert capped(tmp_path / name, "kb.build_index(path.parent, annotations=path)").startswith("refused:")


def test_a_deep_config(tmp_path):
    (tmp_path / "a.json").write_text(FILES["deep.json"])
    with pytest.raises(kb.InputError, match=r"a\.json cannot be read"):
        kb.Preprocessor(tmp_path / "a.json")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_file_that_expands(tmp_path, method):
    path = write_zip(tmp_path / "a.zip", {"a.png": PNG, "zeros.bin": bytes(200 * 2**20)}, method)
    for call in ("kb.build_index(path)", "kb.datasets.extract(path)"):
        assert "KERAS_BUCKETS_MAX_EXPANSION" in capped(path, call)
    claimed = (200 * 2**20).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(claimed, (2000).to_bytes(4, "little")))
    assert capped(path, "len(kb.build_index(path))").startswith(("gave 1", "refused:"))


def test_a_tar_file_that_expands(tmp_path):
    with tarfile.open(tmp_path / "a.tar.bz2", "w:bz2") as archive:
        (entry := tarfile.TarInfo("zeros.bin")).size = 10**12
        archive.fileobj.write(entry.tobuf())
    assert "KERAS_BUCKETS_MAX_EXPANSION" in capped(tmp_path / "a.tar.bz2", "kb.build_index(path)")


@pytest.mark.parametrize(
    "images", [{"image": [PNG] * 2000}, {"filename": ["a.png"] * 2000}], ids=["container", "table"]
)
def test_a_parquet_column_that_expands(tmp_path, images):
    text = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["a" * 2**22])
    how = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**26, "write_statistics": False}
    path = write_parquet(tmp_path / "a.parquet", {**images, "text": text}, **how)
    assert path.stat().st_size < 2000 and "KERAS_BUCKETS_MAX_EXPANSION" in capped(path, "kb.build_index(path)")


def test_a_narrow_image_and_a_large_upload(tmp_path):
    config = kb.BucketLoader([PNG], label_mode=None, min_side=224).get_config()
    (tmp_path / "config.json").write_text(json.dumps(config))
    Image.new("RGB", (3000, 1)).save(tmp_path / "narrow.png")
    Image.new("1", (15_000, 15_000)).save(tmp_path / "large.png")
    said = capped(tmp_path / "narrow.png", "kb.BucketLoader([path], label_mode=None, min_side=224)[0]")
    assert "narrow.png (see max_side)" in said
    for name in ("narrow.png", "large.png"):
        assert "MAX_UPLOAD_PIXELS" in capped(tmp_path / name, "kb.Preprocessor(path.with_name('config.json'))(path)")
    assert kb.build_index([tmp_path / "large.png"])["wxh"][0] == "15000x15000"


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_the_pages_of_a_file_in_a_container_are_read_in_parts(tmp_path, kind, monkeypatch):
    pages, file, read_part, lengths = (
        np.random.default_rng(0).integers(0, 16, (200, 150, 150), np.uint8),
        io.BytesIO(),
        LocalSource.read_part,
        [],
    )
    tifffile.imwrite(file, pages, metadata=None)
    members = {"book.tif": file.getvalue()}
    path = (
        write_tar(tmp_path / "a.tar", members)
        if kind == "tar"
        else write_zip(tmp_path / "a.zip", members, zipfile.ZIP_DEFLATED)
    )
    table = kb.build_index(path).sample(frac=1, random_state=0)
    monkeypatch.setattr(LocalSource, "read_part", lambda *call: lengths.append(len(data := read_part(*call))) or data)
    assert np.array_equal(np.array(load(table, color_mode="grayscale"))[..., 0], pages[table["page"]])
    assert np.median(lengths) <= 2**18 and sum(length > 2**20 for length in lengths) <= 3
    with path.open("r+b") as changed:
        changed.seek(100_000)
        changed.write(b"other")
    with pytest.raises(kb.ImageChangedError):
        load(table[table["page"] == 150])


def test_control_characters_reach_the_terminal_as_text(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "bad\x1b[2J\n.png").write_bytes(b"junk")
    (tmp_path / "labels.csv").write_text("filename,label\na.png,cat\x1b]0;title\x07\x9b\u202e\n")
    main(["info", str(tmp_path / "labels.csv")])
    for more in ([], ["--on-error", "skip"]):
        main(["index", str(tmp_path), "-o", str(tmp_path / "index.csv"), *more])
    said = "".join(capsys.readouterr())
    assert r"cat\x1b]0;title\x07\x9b\u202e" in said and said.count(r"bad\x1b[2J\n.png") == 2 and "\x1b" not in said


@pytest.mark.parametrize("codec", [zipfile.ZIP_BZIP2, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("stated", [0, 2**31])
def test_a_zip_member_with_a_wrong_length_is_refused_when_it_is_indexed(tmp_path, codec, stated):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", codec) as archive:
        archive.writestr("a.png", encoded(np.zeros((3, 4), np.uint8)))
        archive.filelist[0].compress_size = stated
    with pytest.raises(kb.ImageError, match=r"a\.zip cannot be read"):
        kb.build_index(tmp_path / "a.zip")
