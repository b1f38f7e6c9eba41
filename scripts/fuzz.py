"""Coverage-guided fuzzing of the parsers written here. It needs `pip install atheris`.

    python scripts/fuzz.py headers|pack|containers|pages CORPUS_FOLDER -max_total_time=180

Any outcome but a result or the package's own error is a finding.
"""

import contextlib
import io
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import atheris
import numpy as np
from PIL import Image

from keras_buckets.options import PixelOptions

with atheris.instrument_imports(include=["keras_buckets"]):
    import keras_buckets as kb
    from keras_buckets.formats.registry import identify, read_headers
    from keras_buckets.index.containers import parquet_pages, read, tfrecord
    from keras_buckets.index.scan import Scanned, ScanOptions
    from keras_buckets.rows import Rows
    from keras_buckets.sources import source_for
    from keras_buckets.store import codec, pack
    from keras_buckets.store.match import match

target, corpus, work = sys.argv.pop(1), Path(sys.argv[1]), Path(tempfile.mkdtemp())
corpus.mkdir(parents=True, exist_ok=True)
page, tags = Image.linear_gradient("L").resize((30, 20)), Image.Exif()
tags[274] = 6


def fuzz_headers(data: bytes) -> None:
    with contextlib.suppress(kb.InputError):
        if identify(data).name in ("PNG", "JPEG", "TIFF", "NPY"):
            for found in read_headers(io.BytesIO(data), dpi=72):
                assert found.height > 0 and found.width > 0 and 1 <= found.orientation <= 8


def fuzz_pack(data: bytes) -> None:
    if len(data) >= pack.HEADER.size:  # Repair the size and the checksum, or nothing behind them is reached.
        magic, version, count, start, _, _ = pack.HEADER.unpack_from(data)
        checksum = codec.checksum(data[max(start, pack.HEADER.size) :])
        data = pack.HEADER.pack(magic, version, count, start, len(data), checksum) + data[pack.HEADER.size :]
    (work / "fuzzed.pack").unlink(missing_ok=True)
    (work / "fuzzed.pack").write_bytes(data)
    with contextlib.suppress(kb.PackError):
        opened = pack.Pack(str(work / "fuzzed.pack"))
        for ref in rows.take(np.arange(2), match(opened, rows, PixelOptions(color_mode="grayscale")).stored).refs():
            out = np.zeros((20, 30), np.uint8)
            opened.read(ref, out)
            assert np.array_equal(out, page)


def fuzz_containers(data: bytes) -> None:
    """Whatever is indexed must be found again at its place."""
    (work / "fuzzed").unlink(missing_ok=True)
    (work / "fuzzed").write_bytes(data)
    with contextlib.suppress(kb.InputError):
        rows, scanned = read.read_containers([str(work / "fuzzed")], None, ScanOptions())
        read.as_table([row for each in rows.values() for row in each], scanned)
        for name, found in scanned.items():
            if isinstance(found, Scanned) and name.startswith(f"{work}/fuzzed!"):
                try:
                    assert len(source_for(name).read(name)) == found.size
                except kb.InputError as error:
                    raise AssertionError(name) from error


def fuzz_pages(data: bytes) -> None:
    """The walkers of Parquet's footer and page headers, and of Snappy, alone. Reading past the end is an IndexError."""
    container = SimpleNamespace(size=len(data), read_part=lambda offset, length: data[offset : offset + length])
    with contextlib.suppress(kb.InputError):
        for found in parquet_pages.pages_of(container, 0, len(data)):
            assert min(found[:3]) >= 0 and found.offset + found.stored <= len(data)
    with contextlib.suppress(kb.InputError):
        if len(data) >= 8:
            parquet_pages.chunks_of(container)
    with contextlib.suppress(kb.InputError, IndexError):
        assert (starts := parquet_pages.snappy_blocks(data)) == sorted(starts)


def seed_containers() -> None:
    """With the writers of the tests. The checksums of TFRecord are switched off, or nothing behind them is reached."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import containers

    tfrecord._masked_crc, containers.with_crc = lambda data: 1, lambda data: data + b"\1\0\0\0"
    images = [containers.encoded(np.full((3, 4), grey, np.uint8)) for grey in range(2)]
    members = {**containers.samples(images), "0000.json": b'{"width": 4}', "0001.mask.png": images[0]}
    containers.write_tar(corpus / "a.tar", members)
    containers.write_tar(corpus / "a.tgz", members, "w:gz", compresslevel=0)
    containers.write_zip(corpus / "a.zip", members, zipfile.ZIP_DEFLATED)
    box = {f"image/object/bbox/{name}": 0.5 for name in ("xmin", "ymin", "xmax", "ymax")}
    containers.write_tfrecord(corpus / "a.record", [{"image": data, "label": 1, **box} for data in images])
    for packing, version in (("none", "1.0"), ("snappy", "2.0")):
        how = {"compression": packing, "data_page_version": version, "store_schema": False}
        path = containers.write_parquet(corpus / f"{packing}.parquet", {"image": images, "label": [0, 1]}, **how)
        if target == "pages":
            path.write_bytes(path.read_bytes()[4:])


warnings.simplefilter("ignore")
if target in ("containers", "pages"):
    seed_containers()
elif target == "pack":
    for name in ("a.png", "b.png"):
        page.save(work / name)
    table = kb.build_index(work)
    kb.build_pack(table, corpus / "seed.pack", color_mode="grayscale", workers=0)
    rows = Rows(table)
else:
    for name in ("seed.png", "seed.jpg", "seed.tif"):
        page.save(corpus / name, exif=tags)
    np.save(corpus / "seed.npy", np.asarray(page))
    page.save(corpus / "pages.tif", save_all=True, append_images=[page], big_tiff=True)
atheris.Setup(sys.argv, globals()[f"fuzz_{target}"])
atheris.Fuzz()
