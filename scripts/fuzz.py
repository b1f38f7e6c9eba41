"""Coverage-guided fuzzing of the parsers written here. It needs `pip install atheris`.

    python scripts/fuzz.py headers|pack|containers|pages|annotations|cells CORPUS_FOLDER -max_total_time=180

Any outcome but a result or the package's own error is a finding.
"""

import contextlib
import io
import json
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import atheris
import numpy as np
from PIL import Image

from keras_buckets.options import PixelOptions

with atheris.instrument_imports(include=["keras_buckets"]):
    import keras_buckets as kb
    import keras_buckets.index.build
    from keras_buckets.formats.registry import identify, read_headers
    from keras_buckets.index.containers import parquet, read, tfrecord
    from keras_buckets.index.scan import Scanned, ScanOptions
    from keras_buckets.rows import Rows
    from keras_buckets.sources import source_for
    from keras_buckets.store import codec, pack
    from keras_buckets.store.match import match

target, corpus, work = sys.argv.pop(1), Path(sys.argv[1]), Path(tempfile.mkdtemp())
corpus.mkdir(parents=True, exist_ok=True)
page, tags = Image.linear_gradient("L").resize((30, 20)), Image.Exif()
tags[274] = 6
CORNERS = [[1, 2], [9, 2], [9, 8]]
SHAPES = [{"label": "a", "shape_type": "polygon", "points": CORNERS, "group_id": 1}] * 2
SHAPES += [{"label": "b", "shape_type": kind, "points": CORNERS[::2]} for kind in ("rectangle", "circle", "line")]
OBJECT = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "keypoints": [2, 3, 2]}
RUNS = {"size": [20, 30], "counts": [9, 2, 589]}
COCO = {"images": [{"id": 1, "file_name": "a.png", "width": 30, "height": 20}], "categories": [{"id": 1, "name": "a"}]}
COCO["annotations"] = [OBJECT | {"segmentation": [[1, 2, 9, 2, 9, 8]]}, OBJECT | {"segmentation": RUNS, "iscrowd": 1}]
ANNOTATIONS = {
    "coco.json": json.dumps(COCO),
    "labelme/a.json": json.dumps({"imagePath": "a.png", "imageHeight": 20, "imageWidth": 30, "shapes": SHAPES}),
    "objects.jsonl": json.dumps({"filename": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], "category": [0]}}),
    "cvat.xml": """<annotations><meta><task><labels><label><name>a</name></label></labels></task></meta>
        <image name="a.png" width="30" height="20"><tag label="t"/><polygon label="a" points="1,2;9,2;9,8"/>
        <box label="a" xtl="1" ytl="2" xbr="9" ybr="8" rotation="30"/><ellipse label="a" cx="9" cy="9" rx="3" ry="2"/>
        <mask label="a" rle="1, 3" left="2" top="3" width="2" height="2"/>
        <skeleton label="a"><points points="4,5" outside="0"/><points points="7,9"/></skeleton>
        </image></annotations>""",
    "voc/a.xml": """<annotation><size><width>30</width><height>20</height></size><object><name>a</name>
        <bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object></annotation>""",
    "labels/a.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.9 0.1 0.9 0.8\n",
    "data.yaml": "train: images\nnames: {0: a, 1: b}\nflip_idx: [1, 0]\n",
    "boxes.csv": "filename,label,xmin,ymin,xmax,ymax\na.png,a,1,2,9,8\n",
}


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
        found, scanned = read.read_containers([str(work / "fuzzed")], None, ScanOptions())
        read.as_table([row for each in found.values() for row in each.rows], scanned, found.values())
        for name, file in scanned.items():
            if isinstance(file, Scanned) and name.startswith(f"{work}/fuzzed!"):
                try:
                    assert len(source_for(name).read(name)) == file.size
                except kb.InputError as error:
                    raise AssertionError(name) from error


def fuzz_pages(data: bytes) -> None:
    """The walkers of Parquet's footer and page headers, and of Snappy, alone. Reading past the end is an IndexError."""
    container = SimpleNamespace(size=len(data), read_part=lambda offset, length: data[offset : offset + length])
    with contextlib.suppress(kb.InputError):
        for found in parquet.pages_of(container, 0, len(data)):
            assert min(found[:3]) >= 0 and found.offset + found.stored <= len(data)
    with contextlib.suppress(kb.InputError):
        if len(data) >= 8:
            parquet.chunks_of(container)
    with contextlib.suppress(kb.InputError, IndexError):
        assert (starts := parquet.snappy_blocks(data)) == sorted(starts)


def fuzz_annotations(data: bytes) -> None:
    """The first byte chooses the file. Whatever is indexed must have sound boxes, and a class for each."""
    name = list(ANNOTATIONS)[data[0] % len(ANNOTATIONS)] if data else "data.yaml"
    (work / "labels" / "a.txt").write_text(ANNOTATIONS["labels/a.txt"])
    (work / "data.yaml").write_text(ANNOTATIONS["data.yaml"])
    (work / name).write_bytes(data[1:])
    with contextlib.suppress(kb.InputError):
        table = kb.build_index(work / "images", annotations=work / name.partition("/")[0])
        for boxes, labels in zip(table["boxes"], table.get("box_label", table["label"]), strict=True):
            assert len(boxes) == len(labels) and np.isfinite(boxes).all() and (boxes[:, 2:] >= boxes[:, :2]).all()


def fuzz_cells(data: bytes) -> None:
    """Lists of labels in the cells of a column."""
    from keras_buckets.tables.cells import as_list, label_lists

    cells = data.decode(errors="replace").split("\n")
    assert all(isinstance(as_list(cell), list | None) for cell in cells)
    with contextlib.suppress(ValueError):
        assert len(label_lists(cells, None, ())) == len(cells)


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
    with zipfile.ZipFile(corpus / "names.zip", "w", zipfile.ZIP_BZIP2) as archive:  # It has the field Unicode Path.
        entry, name = zipfile.ZipInfo("e.png"), "é.png".encode()
        entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(b"e.png")) + name
        archive.writestr(entry, images[0], zipfile.ZIP_BZIP2)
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
elif target == "annotations":
    for folder in ("images", "labels", "labelme", "voc"):
        (work / folder).mkdir()
    page.save(work / "images" / "a.png")
    for number, text in enumerate(ANNOTATIONS.values()):
        (corpus / f"seed{number}").write_bytes(bytes([number]) + text.encode())
elif target == "cells":
    (corpus / "seed").write_text("['a' 'b c']\n[1. 0.]\na, b\narray([np.str_('x')])\n{'a'}\n[\"é\"]\n")
elif target == "pack":
    for name in ("a.png", "b.png"):
        page.save(work / name)
    table = kb.build_index(work)
    kb.build_pack(table, corpus / "seed.pack", color_mode="grayscale", workers=0)
    rows = Rows(table)
else:
    for name in ("seed.png", "seed.jpg", "seed.tif"):
        page.save(corpus / name, exif=tags)
    page.convert("1").save(corpus / "fax.tif", compression="group4", dpi=(204, 98))
    np.save(corpus / "seed.npy", np.asarray(page))
    page.save(corpus / "pages.tif", save_all=True, append_images=[page], big_tiff=True)
atheris.Setup(sys.argv, globals()[f"fuzz_{target}"])
atheris.Fuzz()
