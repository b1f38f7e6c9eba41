"""Images in memory, and arrays whose values must pass through."""

import gc
import io

import numpy as np
import pandas as pd
import psutil
import pytest
from containers import encoded, write_tar
from helpers import noise, workers
from PIL import Image, ImageSequence

import keras_buckets as kb


def rows(source, **options):
    with kb.BucketLoader(source, **{"label_mode": None, "workers": 0, **options}) as loader:
        return list(loader.predict(lambda x: x.reshape(len(x), -1)))


def same(found, expected):
    return all(
        a.dtype == b.dtype.newbyteorder("=") and a.tobytes() == b.astype(a.dtype).tobytes()
        for a, b in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4", "int16", "uint16", "int64"])
@pytest.mark.parametrize("channels", [1, 4, 600])
def test_values_pass_through(tmp_path, dtype, channels):
    arrays = [
        (np.random.default_rng(row).normal(size=(5 + row % 2, 7, channels)) * 900).astype(dtype) for row in range(4)
    ]
    if arrays[0].dtype.kind == "f":
        arrays[0].flat[:3] = np.nan, -np.inf, -0.0
    for row, array in enumerate(arrays):
        np.save(tmp_path / f"{row}.npy", array[:, :, 0] if channels == 1 else array)
    assert same(rows(arrays), arrays) and same(rows(tmp_path, cache="9MB", workers=2), arrays)
    kb.build_pack(tmp_path, tmp_path / "a.pack", workers=0)
    assert same(
        rows(tmp_path, pack=tmp_path / "a.pack", data_format="channels_first"), [a.transpose(2, 0, 1) for a in arrays]
    )
    turned = kb.add_rotations(kb.build_index(arrays[:1]))
    assert same(rows(turned), [np.rot90(arrays[0], turn) for turn in range(4)])


def test_arrays_are_padded_resized_and_served_like_any_image(tmp_path):
    arrays = [np.full((20, 30, 5), -1.5, np.float32), np.full((24, 30, 5), 7.25, np.float32)]
    table = kb.build_index(arrays).assign(label=arrays)
    loader = kb.BucketLoader(table, label_mode="image", max_shapes=1, pad_value=-9, shuffle=False, workers=0)
    x, y, _ = loader[0]
    assert np.array_equal(x, y) and x[0, :, 0, 0].tolist() == [-9] * 2 + [-1.5] * 20 + [-9] * 2
    assert np.array_equal(kb.Preprocessor(loader.get_config())(arrays[0]), x[:1])
    assert [set(row.tolist()) for row in rows(arrays, max_side=18)] == [{-1.5}, {7.25}]


def test_arrays_in_shards_and_in_a_stack(tmp_path):
    stack, members = np.random.default_rng(0).random((3, 4, 4, 8), np.float32), {}
    for row, array in enumerate(stack):
        np.save(file := io.BytesIO(), array)
        members[f"{row}.npy"] = file.getvalue()
    assert same(rows(write_tar(tmp_path / "a.tar", members)), stack) and same(rows(stack), stack)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([np.zeros((4, 4), "f4" if row == 1 else "f2") for row in range(99)], "row 1.*Pass dtype='float32'"),
        ([np.zeros((4, 4), "u2" if row == 1 else "u1") for row in range(99)], "row 1.*dtype='uint16'"),
        ([np.zeros((4, 64, 64), "f4")] * 2, "channels first.*color_mode=64"),
        ([noise(3, 30, 40), noise(3, 50, 20)], "channels first"),
        ([np.zeros((4, 4, 2)), np.zeros((4, 4, 3))], "row 1.*3 channels, where the batches have 2"),
        ([np.zeros((4, 4, 3)), encoded(noise(4, 4, 3))], "row 1.*PNG picture, among arrays"),
        ([noise(4, 4, 3), np.zeros((4, 4, 3)), noise(4, 4, 3)], "row 1.*float64.*among pictures"),
        ([np.zeros((2, 4, 4, 3))], "row 0.*shape \\(2, 4, 4, 3\\)"),
        ([noise(4, 4), np.array([["a"]])], "row 1.*is no image"),
        ([noise(4, 4), b"text" * 30000], "row 1.*not an image"),
        (noise(4, 4, 3), "one image or several"),
    ],
)
def test_what_does_not_fit_is_refused(images, message):
    with pytest.raises(kb.InputError, match=message) as caught:
        rows(images)
    assert len(str(caught.value)) < 600


def test_a_dataset_of_arrays():
    arrays = [np.full((4, 4, 2), 0.5), np.full((5, 4, 2), 1.5)]
    assert same([kb.ImageDataset(arrays, label_mode=None)[1]], arrays[1:])
    with pytest.raises(kb.InputError, match="lie in none"):
        kb.ImageDataset(arrays)


def test_four_bands_of_uint8_are_kept_when_asked_for():
    bands = noise(6, 6, 4)
    assert same(rows([bands], color_mode=4), [bands]) and same(rows([bands], color_mode="rgba"), [bands])
    with pytest.raises(kb.InputError, match=r"opacity or not.*color_mode=4"):
        kb.BucketLoader([bands], label_mode=None)
    clear, opaque = (np.full((6, 6, 4), (50, 60, 70, last), np.uint8) for last in (0, 255))
    for how in ({"max_side": 3}, {"shapes": [(3, 3)], "shape_mode": "resize"}):
        assert same(rows([clear], color_mode=4, **how), [clear[:3, :3]])
    assert same(rows([opaque]), [opaque[:, :, :3]]) and (rows([Image.fromarray(clear)])[0] == 255).all()


def test_each_array_keeps_its_own_values():
    assert [each.max() for each in rows([np.full((8, 8), 200, "u1"), np.full((8, 8), 300, "u2")])] == [200, 300]
    buffer, frames = np.zeros((8, 8), np.uint8), [Image.new("L", (8, 8), value) for value in (10, 20, 30)]
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    for source in (ImageSequence.Iterator(Image.open(file)), (np.add(buffer, 10, out=buffer) for _ in range(3))):
        assert [each.max() for each in rows(source)] == [10, 20, 30]
    latents = np.arange(4 * 64 * 64, dtype="f4").reshape(4, 64, 64)
    assert same(rows([latents], color_mode=64), [latents])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16", "CMYK"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_pil_image_gives_what_its_file_gives(tmp_path, mode, orientation):
    path, tags = tmp_path / ("a.tif" if mode == "CMYK" else "a.png"), Image.Exif()
    tags[274] = orientation
    image = Image.fromarray(noise(6, 9, dtype=np.uint16) if mode == "I;16" else noise(6, 9, 4)).convert(mode)
    image.save(path, exif=tags, **({"transparency": 3} if mode == "P" else {}))
    with Image.open(path) as lazy, Image.open(io.BytesIO(path.read_bytes())) as decoded:
        decoded.load()
        assert same(rows([lazy, decoded]), rows([path]) * 2)


def test_a_column_of_hugging_face_cells_with_masks():
    cells = [{"bytes": encoded(np.full((4, 4), grey, np.uint8)), "path": "a.png"} for grey in (3, 4)]
    frame = pd.DataFrame({"image": cells, "mask": [Image.new("L", (4, 4), grey) for grey in (1, 2)]})
    how = {"x_col": "image", "y_col": "mask", "label_mode": "segmentation", "shuffle": False}
    with kb.BucketLoader(frame, workers=1, use_multiprocessing=True, **how) as loader:
        x, y = loader[0]
    assert x[:, 0, 0, 0].tolist() == [3, 4] and y[:, 0, 0].tolist() == [1, 2] and frame["image"][0] is cells[0]


def test_memory_is_shared_once_and_lasts_as_long_as_its_tables(tmp_path):
    arrays, before = [np.full((1000, 1000), row, np.float32) for row in range(40)], psutil.Process().num_fds()
    train, test = kb.split_index(kb.build_index(arrays).assign(label=range(40)))
    arrays[0][:] = -1
    gc.collect()
    with kb.BucketLoader(
        pd.concat([test, train]), label_mode="raw", batch_size=1, workers=2, use_multiprocessing=True
    ) as loader:
        assert all(x.max() == y[0] for x, y in loader)
        private = [sum(each.anonymous for each in worker.memory_maps()) for worker in workers()]
    assert len(private) == 2 and max(private) < 120e6
    with pytest.raises(kb.InputError, match="held in memory"):
        kb.write_index(train, tmp_path / "index.pkl")
    del loader, train, test
    gc.collect()
    assert psutil.Process().num_fds() <= before
