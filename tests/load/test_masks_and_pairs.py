"""Targets that are image files of their own. That they follow the pixels is in test_marks.py."""

import shutil

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import noise, noisy
from PIL import Image

import keras_buckets as kb

VALUES = np.repeat(np.array([0, 255, 2, 1], np.uint8), 16).reshape(8, 8)


def with_mask(folder, values=VALUES, name="mask.png"):
    Image.fromarray(values).save(folder / name)
    return noisy(folder, [(8, 8)]).assign(mask=str(folder / name))


def masks(table, **options):
    return kb.BucketLoader(table, y_col="mask", label_mode="segmentation", shuffle=False, workers=0, **options)


def pairs(table, **options):
    return kb.BucketLoader(table, y_col="target", label_mode="image", shuffle=False, **{"workers": 0, **options})


def with_targets(folder, sizes, factor=1):
    """Each target is its image's negative, enlarged."""
    table = noisy(folder, sizes)
    table["target"] = table["filename"].str.replace(".png", "_target.png")
    for name, target in zip(table["filename"], table["target"], strict=True):
        Image.fromarray(255 - np.asarray(Image.open(name)).repeat(factor, 0).repeat(factor, 1)).save(target)
    return table


@pytest.mark.parametrize(
    ("options", "classes", "weights"),
    [
        ({"ignore_class": 255}, [0, 0, 2, 1], [1, 0, 1, 1]),
        ({"ignore_class": 2}, [0, 255, 0, 1], [1, 1, 0, 1]),
        ({"class_names": list("abc"), "class_weight": {"b": 5}}, [0, 0, 2, 1], [1, 0, 1, 5]),
        ({"remainder": "fill", "batch_size": 1}, [0, 255, 2, 1], [1, 1, 1, 1]),
    ],
)
def test_void_pixels(tmp_path, options, classes, weights):
    _, y, found = masks(with_mask(tmp_path), **options)[0]
    assert (y[0, ::2, 0].tolist(), found[0, ::2, 0].tolist()) == (classes, weights)


@pytest.mark.parametrize("options", [{}, {"class_names": ["paper", "ink"]}])
def test_masks_of_0_and_255_are_two_classes(tmp_path, options):
    table = with_mask(tmp_path, VALUES // 255 * 255)
    for loader in (masks(table, **options), masks(table, **options).like(table)):
        _, y = loader[0]
        assert (y[0] == (VALUES == 255)).all()
    _, y, weights = masks(table, ignore_class=255, **options)[0]
    assert not y.any() and ((weights[0] == 0) == (VALUES == 255)).all()


def test_what_255_means_is_decided_for_the_whole_table_and_kept(tmp_path):
    plain, other = (
        with_mask(tmp_path, VALUES // 255 * 255),
        with_mask(tmp_path, VALUES % 2 | VALUES // 255 * 255, "b.png"),
    )
    training = masks(pd.concat([plain] * 200 + [other]), class_names=list("ab"))
    for loader in (training, training.like(plain)):
        _, y, weights = loader[0]
        assert not y[0].any() and ((weights[0] == 0) == (VALUES == 255)).all()
    with pytest.raises(kb.InputError, match=r"b\.png.*only 0 and 255.*ignore_class=255"):
        masks(plain).like(other)[0]
    with pytest.raises(kb.InputError, match=r"mask\.png holds the value 255.*ignore_class=255"):
        masks(plain, class_names=list("abc"))[0]


def test_a_mask_in_the_alpha_channel_gives_what_was_drawn_or_is_refused(tmp_path):
    drawn, zeros = VALUES // 255 * 255, np.zeros_like(VALUES)
    for grey, alpha, expected in (
        (zeros, drawn, drawn // 255),
        (~zeros, drawn, drawn // 255),
        (drawn // 85, drawn, drawn // 85),
    ):
        assert (masks(with_mask(tmp_path, np.dstack([grey] * 3 + [alpha])))[0][1][0] == expected).all()
    for grey, alpha in ((zeros, VALUES), (VALUES, drawn)):
        with pytest.raises(kb.InputError, match="alpha channel"):
            masks(with_mask(tmp_path, np.dstack([grey, alpha])))[0]


@pytest.mark.parametrize("suffix", ["pkl", "csv", "parquet"])
def test_the_names_of_masks_follow_a_data_set_that_is_moved_and_split(tmp_path, monkeypatch, suffix):
    (old := tmp_path / "old").mkdir()
    kb.write_index(with_mask(old, VALUES * 0 + 1).assign(note="none.png"), old / f"index.{suffix}")
    (old / "list.csv").write_text("filename,mask\n000.png,mask.png")
    with_mask(new := shutil.copytree(old, tmp_path / "new"), VALUES * 0 + 2)
    monkeypatch.chdir(old)
    for table in (
        new / f"index.{suffix}",
        kb.read_index(new / f"index.{suffix}").head(1),
        kb.build_index(new / "list.csv"),
    ):
        assert masks(table)[0][1].max() == 2
    assert kb.read_index(new / f"index.{suffix}")["note"].tolist() == ["none.png"]


def test_each_page_gets_its_own_page_of_the_mask(tmp_path):
    for name, count in (("volume", 3), ("labels", 3), ("short", 2)):
        first, *rest = [Image.new("L", (8, 8), page) for page in range(count)]
        first.save(tmp_path / f"{name}.tif", save_all=True, append_images=rest)
    table = kb.build_index([tmp_path / "volume.tif"])
    assert masks(table.assign(mask=str(tmp_path / "labels.tif")))[0][1][:, 0, 0].tolist() == [0, 1, 2]
    with pytest.raises(kb.ImageError, match=r"row 2.*short\.tif"):
        masks(table.assign(mask=str(tmp_path / "short.tif")))[0]
    singles = [with_mask(tmp_path, VALUES * 0 + page, f"{page}.png")["mask"][0] for page in range(3)]
    assert masks(table.assign(mask=singles))[0][1][:, 0, 0].tolist() == [0, 1, 2]
    with pytest.raises(kb.ImageError, match="has one page, but is to serve several"):
        masks(table.assign(mask=singles[1]))[0]


@pytest.mark.parametrize("policy", ["apply", "ignore"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_a_mask_follows_the_exif_policy_of_its_image(tmp_path, policy, orientation):
    values, exif = noise(6, 10) % 4, Image.Exif()
    exif[274] = orientation
    for name in ("a.png", "mask.png"):
        Image.fromarray(values).save(tmp_path / name, exif=exif)
    x, y = masks(kb.build_index([tmp_path / "a.png"], exif=policy).assign(mask=str(tmp_path / "mask.png")))[0]
    np.testing.assert_array_equal(x[..., 0], y)


@pytest.mark.parametrize(
    "options", [{"shapes": [(16, 16)]}, {"shape_mode": "crop", "multiple_of": 16}, {"crop": (16, 16)}]
)
def test_all_padding_has_weight_zero(tmp_path, options):
    weights = masks(with_mask(tmp_path), **options)[0][2]
    assert weights.shape == (1, 16, 16) and weights.sum() == weights[0, 4:12, 4:12].sum() == 16 * 16


@pytest.mark.parametrize(
    ("kind", "lossy", "lossless"),
    [
        ("JPEG", {}, None),
        ("WEBP", {}, {"lossless": True}),
        ("AVIF", {}, None),
        ("TIFF", {"compression": "jpeg"}, {}),
        ("JPEG2000", {"irreversible": True}, {}),
    ],
)
def test_a_lossy_mask_is_refused_whatever_its_name(tmp_path, kind, lossy, lossless):
    table = with_mask(tmp_path)
    Image.fromarray(VALUES).save(table["mask"][0], kind, **lossy)
    with pytest.raises(kb.ImageError, match=r"mask\.png.*lossy.*PNG"):
        masks(table)[0]
    if lossless is not None:
        Image.fromarray(VALUES).save(table["mask"][0], kind, **lossless)
        assert (masks(table)[0][1][0] == VALUES).all()


def test_a_transform_that_blends_classes_is_an_error(tmp_path):
    values = np.zeros((8, 8), np.uint8)
    values[:, 4:] = 9
    table = with_mask(tmp_path, values)

    def zoom(interpolation):
        return A.Compose([A.Resize(13, 13)], mask_interpolation=interpolation)

    assert np.unique(masks(table, transform=zoom(cv2.INTER_NEAREST), output_size=(13, 13))[0][1]).tolist() == [0, 9]
    with pytest.raises(kb.InputError, match=r"row 0.*blended the classes"):
        masks(table, transform=zoom(cv2.INTER_LINEAR), output_size=(13, 13))[0]
    renumbered = masks(table, transform=lambda image, mask: {"image": image, "mask": mask // 9})[0][1]
    assert np.unique(renumbered).tolist() == [0, 1]


def test_the_size_is_checked_before_decoding(tmp_path):
    table = with_mask(tmp_path, noise(300, 400))
    (tmp_path / "mask.png").write_bytes((tmp_path / "mask.png").read_bytes()[:2000])
    with pytest.raises(kb.ImageError, match=r"000\.png is 8x8, but its mask \S+ is 400x300"):
        masks(table)[0]


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("factor", [1, 3])
def test_a_pair_is_like_its_image(tmp_path, factor, data_format):
    table = kb.add_rotations(with_targets(tmp_path, [(8, 12), (20, 20)], factor))
    x, y, weights = pairs(table, crop=(10, 10), rescale=1 / 255, data_format=data_format)[0]
    if data_format == "channels_first":
        x, y = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    assert y.shape == (8, 10 * factor, 10 * factor, 3) and y.dtype == np.float32
    assert (np.count_nonzero(weights, axis=(1, 2)) / factor**2).tolist() == [80] * 4 + [100] * 4
    np.testing.assert_allclose(y[weights > 0], (1 - x.repeat(factor, 1).repeat(factor, 2))[weights > 0], atol=1e-6)


def test_a_transform_moves_a_pair_but_changes_only_the_colours_of_the_image(tmp_path):
    table = with_targets(tmp_path, [(8, 8)])
    plain_x, plain_y = pairs(table)[0]
    steps = [A.HorizontalFlip(p=1), A.InvertImg(p=1)]
    x, y = pairs(table, transform=A.Compose(steps))[0]
    assert (x == 255 - plain_x[:, :, ::-1]).all() and (y == plain_y[:, :, ::-1]).all()
    x, y = pairs(table, transform=A.Compose(steps, additional_targets={"target": "image"}))[0]
    assert (y == 255 - plain_y[:, :, ::-1]).all()


def test_pairs_that_do_not_fit(tmp_path):
    table = with_targets(tmp_path, [(8, 8)] * 2, 2)
    with pytest.raises(kb.InputError, match="target of another size"):
        pairs(table, transform=A.Compose([A.HorizontalFlip()]))
    Image.new("RGB", (16, 17)).save(table["target"][1])
    with pytest.raises(kb.ImageError, match=r"row 1.* is 8x8, but its target \S+ is 16x17.*2 times"):
        pairs(table)[0]
    with pytest.warns(kb.BucketsWarning, match="Skipped"):
        assert pairs(table, on_error="skip")[0][2].any(axis=(1, 2)).tolist() == [True, False]
    with pytest.raises(kb.ImageError, match=r"row 0.*none\.png cannot be read"):
        pairs(table.assign(target="none.png"))[0]


def paired_folders(images, targets):
    return pd.DataFrame({"filename": sorted(images.iterdir()), "target": sorted(map(str, targets.iterdir()))})


def test_real_pairs(data):
    folder = data / "tasks" / "pairs"
    small = sorted(map(str, (folder / "superres_x4").rglob("*_LR.png")))
    table = pd.DataFrame({"filename": small, "target": [name.replace("_LR", "_HR") for name in small]})
    for x, y in pairs(table, crop=(48, 48), rescale=1 / 255):
        assert np.abs(y.reshape(-1, 48, 4, 48, 4, 3).mean(axis=(2, 4)) - x).mean() < 0.02
    table = paired_folders(folder / "dibco" / "images", folder / "dibco" / "truth")
    for x, y in pairs(table, max_side=400, color_mode="grayscale"):
        assert x[y < 64].mean() < x[y > 192].mean() - 15  # The ink lies where the truth says.
    with pytest.raises(kb.ImageError, match="must have its image's size"):
        pairs(paired_folders(folder / "dibco_size_mismatch" / "images", folder / "dibco_size_mismatch" / "truth"))[0]


def test_real_palette_masks(data):
    folder = data / "tasks" / "pairs" / "voc_palette"
    table = paired_folders(folder / "JPEGImages", folder / "SegmentationClass").rename(columns={"target": "mask"})
    loader = masks(table, ignore_class=255, class_names=(folder / "class_names.txt").read_text().split(), batch_size=1)
    for number, (_, y, weights) in enumerate(loader):
        values = np.asarray(Image.open(table["mask"][loader.rows(number)[0]]))
        assert (np.where(weights[0] > 0, y[0], 255) == values).all()
