"""Coverage-guided fuzzing of the parsers written here. It needs `pip install atheris`.

    python scripts/fuzz.py headers|pack CORPUS_FOLDER -max_total_time=180

Any outcome but a result or the package's own error is a finding.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["keras_buckets"]):
    import keras_buckets as kb
    from keras_buckets.formats import headers
    from keras_buckets.load.pixels.options import PixelOptions
    from keras_buckets.load.rows import Rows
    from keras_buckets.load.store import codec, pack
    from keras_buckets.load.store.match import match

target, corpus, work = sys.argv.pop(1), Path(sys.argv[1]), Path(tempfile.mkdtemp())
corpus.mkdir(parents=True, exist_ok=True)
page, tags = Image.linear_gradient("L").resize((30, 20)), Image.Exif()
tags[274] = 6


def fuzz_headers(data: bytes) -> None:
    with contextlib.suppress(kb.InputError):
        if headers.identify(data) in ("PNG", "JPEG", "TIFF"):
            for found in headers.HeaderReader().pages(io.BytesIO(data), dpi=72):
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
        for ref in rows.take(np.arange(2), match(opened, rows, PixelOptions("grayscale")).places).refs():
            out = np.zeros((20, 30), np.uint8)
            opened.read(ref, out)
            assert np.array_equal(out, page)


if target == "pack":
    for name in ("a.png", "b.png"):
        page.save(work / name)
    table = kb.build_index(work)
    kb.build_pack(table, corpus / "seed.pack", color_mode="grayscale", workers=0)
    rows = Rows(table)
else:
    for name in ("seed.png", "seed.jpg", "seed.tif"):
        page.save(corpus / name, exif=tags)
    page.save(corpus / "pages.tif", save_all=True, append_images=[page], big_tiff=True)
atheris.Setup(sys.argv, {"headers": fuzz_headers, "pack": fuzz_pack}[target])
atheris.Fuzz()
