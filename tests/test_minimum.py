"""A path through every dependency but the frameworks. CI also runs this at their declared minimum versions."""

import albumentations as A
import numpy as np
import pytest
import tifffile
from containers import samples, write_parquet, write_tar, write_tfrecord
from helpers import noise, print_like, psnr
from PIL import Image

import keras_buckets as kb

PAGE = Image.fromarray(print_like(600, 403))


@pytest.fixture
def table(tmp_path):
    PAGE.save(tmp_path / "a.png")
    PAGE.convert("L").save(tmp_path / "b.png")
    PAGE.convert("RGB").save(tmp_path / "c.jpg", quality=98)
    PAGE.save(tmp_path / "d.tif", compression="group4")
    PAGE.save(tmp_path / "e.pdf", resolution=200, save_all=True, append_images=[PAGE])
    tifffile.imwrite(tmp_path / "f.tif", np.asarray(PAGE) * np.uint16(65535), byteorder=">", compression="lzw")
    kb.write_index(kb.build_index(tmp_path).assign(label=list("abababa")), tmp_path / "index.pkl")
    return kb.read_index(tmp_path / "index.pkl")


@pytest.mark.parametrize("side", [170, 400, 600])
def test_every_decoder_and_the_fast_filter(table, side):
    (images, _), *_ = kb.BucketLoader(table, color_mode="grayscale", max_side=side, shuffle=False, workers=0)
    expected = PAGE.convert("L").resize(images.shape[2:0:-1], Image.BILINEAR)
    assert len(images) == 7 and min(psnr(image, expected) for image in images) > 24


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_containers_and_encodings(table, tmp_path):
    data, folder = (tmp_path / "b.png").read_bytes(), tmp_path / "containers"
    folder.mkdir()
    write_tar(folder / "a.tar", samples([data]))
    write_parquet(folder / "b.parquet", {"image": [data], "label": [1]})
    write_tfrecord(folder / "c.record", [{"image": data, "label": 2}])
    ((images, labels),) = kb.BucketLoader(folder, color_mode="grayscale", shuffle=False, workers=0)
    assert labels.tolist() == [0, 1, 2] and (images[..., 0] == np.asarray(PAGE.convert("L"))).all()
    for encoding in ("utf-8", "utf-16", "utf-16-be", "cp1252"):
        (tmp_path / "labels.csv").write_bytes("filename,label\na.png,café\n".encode(encoding))
        assert kb.build_index(tmp_path / "labels.csv")["label"].tolist() == ["café"]


def test_processes_cache_pack_and_augmentation_agree(table, tmp_path):
    Image.fromarray(noise(50, 60, 3)).save(tmp_path / "noise.png")
    table = kb.build_index([*table["filename"].unique(), tmp_path / "noise.png"]).assign(label=0)
    kb.build_pack(table, tmp_path / "all.pack", max_side=100)
    options, found = {"max_side": 100, "max_shapes": 1, "batch_size": 3, "transform": A.Compose([A.GaussNoise()])}, []
    for how in ({"workers": 0}, {"cache": "9MB"}, {"pack": tmp_path / "all.pack", "use_multiprocessing": True}):
        with kb.BucketLoader(table, **options, **how) as loader:
            found.append([x.tobytes() for _ in range(2) for x, _ in loader])
    assert found[0] == found[1] == found[2] and len(set(found[0])) == 6
