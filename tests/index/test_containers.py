"""What containers say about their images, and what happens when they change, are cut short, or lie."""

import gzip
import io
import json
import os
import struct
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from containers import encoded, samples, with_crc, write_parquet, write_tar, write_tfrecord, write_zip
from helpers import ROOT, loader, noise, python, script
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_buckets as kb
from keras_buckets.cli import main
from keras_buckets.sources import members

GREYS = [encoded(np.full((20, 40), grey, np.uint8), "BMP") for grey in range(4)]
WRITERS = {
    "a.tar": lambda path, images: write_tar(path, samples(images)),
    "a.tgz": lambda path, images: write_tar(path, samples(images), "w:gz", compresslevel=0),
    "a.zip": lambda path, images: write_zip(path, samples(images)),
    "a.parquet": lambda path, images: write_parquet(
        path, {"image": images}, compression="none", write_statistics=False
    ),
    "a.record": lambda path, images: write_tfrecord(path, [{"image": data} for data in images]),
}
pytestmark = pytest.mark.filterwarnings("ignore:These containers are compressed")


def greys(source, **options):
    return [int(image.max()) for x in loader(source, label_mode=None, **options) for image in x]


def class_label(*names):
    return {"_type": "ClassLabel", "names": list(names)}


def test_real_containers_agree_with_their_loose_files(data):
    folder, lines = data / "tasks" / "containers", data / "tasks" / "lines" / "uw3"
    loose = kb.build_index(lines / "labels.csv", text_cols="text")
    sizes = set(zip(loose["text"], loose["wxh"], strict=True))
    for name, rows in (("parquet/lines-*.parquet", 32), ("webdataset/lines-*.tar", 24)):
        table = kb.build_index(folder / name)
        assert len(table) == rows and set(zip(table["text"], table["wxh"], strict=True)) <= sizes
    assert greys(table) == greys([lines / name for name in table["source"]])
    voc = data / "tasks" / "boxes" / "raccoon_voc"
    truth = kb.build_index(voc / "images", annotations=voc / "annotations")
    boxes = dict(zip(truth["filename"].map(os.path.basename), truth["boxes"], strict=True))
    for name in ("parquet/raccoon-00000-of-00001.parquet", "tfrecord"):
        table = kb.build_index(folder / name)
        pairs = zip(table["filename"].map(os.path.basename), table["boxes"], strict=True)
        known = [np.allclose(own, boxes[name], atol=0.01) for name, own in pairs if name in boxes]
        assert known and all(known) and loader(table, label_mode="boxes").class_names == ["raccoon"]
    assert len(kb.build_index(folder / "webdataset/image*.tar")) == 11
    assert len(loader(folder / "webdataset/sample.tgz").class_names) == 10


def test_sidecars_become_columns(tmp_path):
    members = {
        "./a/k1.jpg": GREYS[1],
        "./a/k1.mask.png": GREYS[2],
        "./a/k1.cls": b"007\n",
        "./a/k1.txt": b" 12\n",
        "./a/k1.json": json.dumps({"width": 40, "page": 9, "label": "other", "tags": ["x"]}).encode(),
        "./a/._k1.jpg": b"litter",
        "README.txt": b"about",
    }
    table = kb.build_index(write_tar(tmp_path / "a.tar", members))
    own = {"label": "007", "text": " 12", "stored_page": 9, "json_label": "other", "tags": ["x"]}
    assert len(table) == 1 and table.iloc[0][list(own)].to_dict() == own and "stored_width" not in table
    kb.write_index(table, tmp_path / "index.pkl")
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "_moved"))
    ((x, y),) = loader(kb.read_index(moved / "index.pkl"), y_col="mask.png", label_mode="segmentation")
    assert (x.max(), y.max()) == (1, 2) and greys(moved / "a.tar", x_col="mask.png") == [2]
    with pytest.raises(kb.InputError, match=r"one of \['jpg', 'mask.png'\] with x_col"):
        kb.build_index(moved / "a.tar", x_col="tif")


def test_no_image_or_label_of_an_archive_is_lost_in_silence(tmp_path):
    dotted = {"scan.001.png": GREYS[0], "scan.001.txt": b"one", "scan.002.png": GREYS[1], "scan.002.txt": b"two"}
    assert kb.build_index(write_zip(tmp_path / "a.zip", dotted), labels="captions")["text"].tolist() == ["one", "two"]
    with pytest.warns(kb.BucketsWarning, match=r"Passed over members.*\n.*9\.cls\n.*film\.mp4"):
        kb.build_index(write_tar(tmp_path / "a.tar", {**samples(GREYS), "9.cls": b"9", "film.mp4": b"film"}))
    with pytest.raises(kb.InputError, match=r"\['a\.png', 'b\.png'\].*x_col="):
        kb.build_index(write_tar(tmp_path / "a.tar", {"k.a.png": GREYS[0], "k.b.png": GREYS[1]}))
    with pytest.raises(kb.ImageError, match=r"bad\.png: not an image"):
        kb.build_index(write_tar(tmp_path / "a.tar", {**samples(GREYS), "bad.png": b"text"}))
    parts = [write_tar(tmp_path / "a.tar", {"k.png": GREYS[n], "k.cls": b"%d" % n}).read_bytes() for n in (1, 2)]
    (tmp_path / "joined.tar").write_bytes(b"".join(parts))
    with pytest.warns(kb.BucketsWarning, match="Some names occur twice"):
        table = kb.build_index(tmp_path / "joined.tar")
    assert greys(table) == table["label"].tolist() == [1, 2]


def test_links_pages_and_paths_that_lead_out(tmp_path):
    pages = [Image.new("L", (8, 8), grey) for grey in (5, 6)]
    pages[0].save(tmp_path / "pages.tif", save_all=True, append_images=pages[1:])
    os.link(tmp_path / "pages.tif", tmp_path / "again.tif")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "pages.tif", "../../" + "long" * 40 + ".tif")
        archive.add(tmp_path / "again.tif", "/x::y/again.tif")
    kb.write_index(kb.build_index(tmp_path / "a.tar"), tmp_path / "other" / "index.json")
    assert greys(tmp_path / "other" / "index.json") == [5, 6, 5, 6]


def test_labels_and_annotations_beside_an_archive(tmp_path):
    archive = write_zip(tmp_path / "pages.zip", {f"train/{grey}.bmp": data for grey, data in enumerate(GREYS)})
    (tmp_path / "labels.csv").write_text("id,label\n2,two\ntrain\\1.BMP,one\n")
    with pytest.warns(kb.BucketsWarning, match="Left out 2 images"):
        table = kb.build_index(archive, labels=tmp_path / "labels.csv", x_col="id")
    assert greys(table) == [2, 1] and table["label"].tolist() == ["two", "one"]
    (tmp_path / "labels.csv").write_text("filename,label\nval/1.bmp,one\n")
    with pytest.raises(kb.InputError, match=r"line 2: val/1\.bmp: there is no such image"):
        kb.build_index(archive, labels=tmp_path / "labels.csv")
    (tmp_path / "boxes.csv").write_text(
        "filename,x,y,w,h,label\n" + "".join(f"{n}.bmp,{n},2,3,4,a\n" for n in range(4))
    )
    ((x, y),) = loader(kb.build_index(archive, annotations=tmp_path / "boxes.csv"), label_mode="boxes")
    assert y["boxes"][:, 0, 0].tolist() == x[:, 0, 0, 0].tolist() == [0, 1, 2, 3]


def test_containers_and_arrays_count_only_where_they_are_meant(tmp_path):
    (folder := tmp_path / "set [1]").mkdir()
    write_tar(folder / "a[0].tar", samples(GREYS[:2]))
    write_tar(folder / "a0.tar", samples(GREYS[2:3]))
    kb.write_index(kb.build_index(folder / "a0.tar"), folder / "index.parquet")
    assert greys(folder / "a[0].tar") == [0, 1] and greys(folder / "a[0-9].tar") == greys(folder / "index.parquet") == [
        2
    ]
    assert greys(folder) == greys(folder / "*") == [2, 0, 1]
    (folder / "c.bmp").write_bytes(GREYS[3])
    with pytest.warns(kb.BucketsWarning, match=r"Passed over 1 file.*\n.*c\.bmp"):
        assert greys(folder) == [2, 0, 1]
    (folder / "d.bmp").write_bytes(GREYS[3])
    (folder / "e.bmp").write_bytes(GREYS[3])
    with pytest.warns(kb.BucketsWarning, match=r"Passed over 2 files.*\n.*a0\.tar"):
        assert greys(folder) == [3, 3, 3]
    with pytest.raises(kb.InputError, match="no file matches"):
        kb.build_index(folder / "*.zip")
    with pytest.raises(kb.InputError, match=r"no folder or file .*a1\.tar"):
        kb.build_index(folder / "a{0..1}.tar")


@pytest.mark.parametrize("suffix", [".pkl", ".csv"])
def test_hugging_face_classes_keep_their_numbers(tmp_path, suffix):
    (tmp_path / "beside.bmp").write_bytes(GREYS[3])
    cells = [*({"bytes": data, "path": None} for data in GREYS[:3]), {"bytes": None, "path": "beside.bmp"}]
    columns = {"img": cells, "label": [3, 0, 1, 2], "tags": [[0, 1], [], [1], [0]], "file_name": list("abcd")}
    features = {
        "img": {"_type": "Image"},
        "label": class_label("zebra", "crane", "ant", "crane"),
        "tags": {"_type": "Sequence", "feature": class_label("old", "new")},
    }
    write_parquet(tmp_path / "train.parquet", columns, features)
    kb.write_index(kb.read_index(tmp_path / "train.parquet"), index := tmp_path / f"index{suffix}")
    for source in (tmp_path / "train.parquet", index):
        assert loader(source).class_names == ["zebra", "crane (1)", "ant", "crane (3)"]
        assert loader(source)[0][1].tolist() == columns["label"] and greys(source) == [0, 1, 2, 3]
        assert loader(source, y_col="tags", label_mode="multi")[0][1].tolist() == [[1, 1], [0, 0], [0, 1], [1, 0]]
    write_parquet(tmp_path / "test.parquet", {**columns, "label": [-1] * 4}, features)
    assert loader(index).like(tmp_path / "test.parquet")[0].shape == (4, 20, 40, 1)


def test_hugging_face_objects(tmp_path):
    def boxes(bbox, box_format=None, **more):
        objects = [[{"bbox": bbox, "category": 1, "area": 2}], []]
        features = {"objects": [{"category": class_label("cat", "dog")}]}
        return kb.build_index(
            write_parquet(tmp_path / "a.parquet", {"image": GREYS[:2], "objects": objects, **more}, features),
            bounding_box_format=box_format,
        )

    table = boxes([5.0, 2, 10, 8])
    assert table["label"].tolist() == [["dog"], []] and table["objects.area"].tolist() == [[2], []]
    assert loader(table, label_mode="boxes")[0][1]["boxes"].tolist() == [[[5, 2, 15, 10]], [[-1] * 4]]
    kb.write_index(boxes([5.0, 2, 10, 8], label=["day", "night"]), tmp_path / "index.csv")
    assert [loader(tmp_path / "index.csv", label_mode=mode).class_names for mode in ("int", "boxes")] == [
        ["day", "night"],
        ["cat", "dog"],
    ]
    for bbox, box_format in (([25.0, 12, 35, 18], "xyxy"), ([0.75, 0.75, 0.25, 0.3], "rel_center_xywh")):
        with pytest.raises(kb.InputError, match=f'"{box_format}".*bounding_box_format'):
            boxes(bbox)
        assert boxes(bbox, box_format)["boxes"][0].tolist() == [[25, 12, 35, 18]]


def test_parquet_with_masks_repeats_and_gaps(tmp_path):
    columns = {"photo": pa.array([GREYS[1], GREYS[0], GREYS[1]], pa.large_binary()), "mask": GREYS[1:]}
    path = write_parquet(tmp_path / "a.parquet", columns)
    with pytest.raises(kb.InputError, match=r"\['photo', 'mask'\]. Name the one.*x_col"):
        kb.build_index(path)
    ((x, y),) = loader(path, x_col="photo", y_col="mask", label_mode="segmentation")
    assert x[:, 0, 0, 0].tolist() == [1, 0, 1] and y[:, 0, 0].tolist() == [1, 2, 3]
    write_parquet(path, {"image": [GREYS[1], None, GREYS[2]], "label": [1, 9, 2]})
    with pytest.raises(kb.ImageError, match=r"a\.parquet, row 1: it holds no image"):
        kb.build_index(path)
    with pytest.warns(kb.BucketsWarning, match="Left out 1 file"):
        table = kb.build_index(path, on_error="skip")
    assert greys(table) == table["label"].tolist() == [1, 2]


def test_tfrecord_features_without_tensorflow(tmp_path):
    box = {
        f"image/object/bbox/{name}": [value]
        for name, value in (("xmin", 0.25), ("ymin", 0.5), ("xmax", 1.0), ("ymax", 0.75))
    }
    first = {"jpeg": GREYS[1], **box, "image/object/class/text": [b"cat"], "id": b"007", "scores": [1, 2]}
    path = write_tfrecord(tmp_path / "a.tfrec", [first, {"jpeg": GREYS[2], "id": b"8", "scores": [3]}])
    table = kb.build_index(path)
    assert table[["id", "scores", "label"]].to_numpy().tolist() == [["007", [1, 2], ["cat"]], ["8", [3], []]]
    assert table["boxes"][0].tolist() == [[10, 10, 40, 15]] and greys(path, x_col="jpeg") == [1, 2]
    with pytest.raises(kb.InputError, match=r"\['jpeg'\] hold an encoded image"):
        kb.build_index(path, x_col="image/encoded")
    python(
        "-c", f"import sys, keras_buckets as kb; kb.build_index({str(path)!r}); assert 'tensorflow' not in sys.modules"
    )


@pytest.mark.parametrize("name", WRITERS)
def test_a_changed_container_is_noticed(tmp_path, name, capsys):
    path, index = WRITERS[name](tmp_path / name, GREYS), tmp_path / "index.pkl"
    assert main(["index", str(path), "-o", str(index)]) == 0 and greys(index) == [0, 1, 2, 3]
    kb.build_pack(index, tmp_path / "a.pack", color_mode="grayscale", workers=0)
    size = path.stat().st_size
    assert WRITERS[name](path, GREYS[::-1]).stat().st_size == size
    with pytest.raises(kb.ImageChangedError, match=rf"row 0, .*{name}.*no longer"):
        greys(index)
    WRITERS[name](path, [*GREYS, encoded(noise(200, 200))])
    with pytest.raises(kb.ImageChangedError, match=f"but the index says {size:,}"):
        greys(index)
    with pytest.raises(kb.PackError, match="other versions"):
        greys(index, pack=tmp_path / "a.pack")
    assert main(["verify", str(index)]) == 1
    assert main(["index", str(path), "-o", str(index), "--update"]) == 0 and greys(index) == [0, 1, 2, 3, 255]


@pytest.mark.parametrize("name", WRITERS)
def test_a_container_that_is_cut_short_or_damaged_never_gives_fewer_or_other_rows(tmp_path, name):
    whole = WRITERS[name](tmp_path / name, GREYS).read_bytes()
    # A tar is padded with zeros, and TFRecord has no end, so that a cut between two records cannot be seen.
    length = len(whole.rstrip(b"\0")) + 512 if name == "a.tar" else len(whole)
    for cut in {*range(0, length, 512), *range(1, length, 211), length - 1}:
        (tmp_path / name).write_bytes(whole[:cut])
        with pytest.raises(kb.InputError, match=name):
            kb.build_index(tmp_path / name)

    @given(st.integers(0, length - 1), st.integers(1, 255))
    def damage(at, bits):
        (tmp_path / name).write_bytes(whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :])
        try:
            assert len(kb.build_index(tmp_path / name)) == len(GREYS)
        except (kb.InputError, kb.BucketsWarning) as error:
            assert name in str(error)

    damage()


def test_a_damaged_shard_can_be_left_out(tmp_path):
    write_tar(tmp_path / "0.tar", samples(GREYS))
    (tmp_path / "1.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:3072])
    with pytest.warns(kb.BucketsWarning, match=r"Left out containers.*\n.*1\.tar cannot be read: it is cut short"):
        assert len(kb.build_index(tmp_path, on_error="skip")) == 4


def lying_containers(folder):
    for name, kind, size in (("long.tar", tarfile.REGTYPE, 500 * 2**20), ("pax.tar", tarfile.XHDTYPE, 2**32)):
        entry = tarfile.TarInfo("a.png")
        entry.size, entry.type = size, kind
        (folder / name).write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + GREYS[0] * 9)
    entry.size, entry.type = -512, tarfile.REGTYPE
    (folder / "loop.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT) * 3)
    for size in (2**60, 500 * 2**20):
        (folder / f"{size}.record").write_bytes(with_crc(struct.pack("<Q", size)) + GREYS[0])
    whole = write_zip(folder / "long.zip", {"a.png": GREYS[0]}, zipfile.ZIP_DEFLATED).read_bytes()
    (folder / "long.zip").write_bytes(whole.replace(struct.pack("<I", len(GREYS[0])), struct.pack("<I", 2**32 - 9)))
    whole = write_parquet(folder / "page.parquet", {"image": GREYS}).read_bytes()
    (folder / "page.parquet").write_bytes(whole[:7] + b"\xfe\xff\xff\xff\x0f" + whole[12:])
    codec = whole.index(b"\x05image\x15\x02") + 7
    (folder / "codec.parquet").write_bytes(whole[:codec] + b"\x09" + whole[codec + 1 :])
    (folder / "footer.parquet").write_bytes(whole[:-8] + struct.pack("<I", 2**31 - 1) + b"PAR1")
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (9000, 9000, 9000)})
    (folder / "long.npy").write_bytes(file.getvalue())


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_a_lying_container_is_refused_under_a_memory_cap(tmp_path):
    (folder := tmp_path / "lies").mkdir()
    lying_containers(folder)
    program = """
        import pathlib, resource, sys, psutil, keras_buckets as kb
        kb.build_index(sys.argv[2])
        most = psutil.Process().memory_info().vms + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                kb.build_index(path)
            except kb.InputError as error:
                assert path.name in str(error) and "emory" not in str(error) and "alloc" not in str(error), error
                print(path.name)
    """
    sound = write_parquet(tmp_path / "a.parquet", {"image": GREYS})
    done = python(script(tmp_path, program), folder, sound, cwd=ROOT)
    assert sorted(done.stdout.split()) == sorted(os.listdir(folder))


def test_a_long_gzip_stream_is_read_from_a_bounded_number_of_places(tmp_path, monkeypatch):
    """It is several gzip files in a row, as bgzip and cat write them."""
    monkeypatch.setattr(members, "_MOST_POINTS", 4)
    members._kept.cache_clear()
    pixels = [noise(300, 300, seed=row) // 16 for row in range(40)]
    whole = write_tar(tmp_path / "a.tar", samples([encoded(each, "BMP") for each in pixels])).read_bytes()
    parts = (gzip.compress(whole[start : start + 700_001], 1) for start in range(0, len(whole), 700_001))
    (tmp_path / "a.tgz").write_bytes(b"".join(parts))
    found = {int(y[0]): x[0, :, :, 0].copy() for x, y in loader(tmp_path / "a.tgz", shuffle=True, batch_size=1)}
    assert all(np.array_equal(found[row], each) for row, each in enumerate(pixels))
    assert 0 < sum(map(len, members._kept(os.getpid()).gzip._points.values())) <= 4
