"""`mean`, `std`, stretching and `batch_format`, against the processors and models of transformers."""

import json

import albumentations as A
import numpy as np
import pytest
import torch
import transformers
from helpers import noise, noisy, painted, psnr
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny_models import classifier, detector, objects

import keras_buckets as kb

IMAGENET = {"rescale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALVES = {"rescale": 1 / 255, "mean": 0.5, "std": 0.5}
# The lines of docs/pretrained-models.md, and the settings that those models store for their processors.
RECIPES = {
    "vit": ({"shapes": [(224, 224)], "shape_mode": "stretch", **HALVES}, "ViT", {}),
    "trocr": ({"shapes": [(384, 384)], "shape_mode": "stretch", **HALVES}, "ViT", {"size": 384}),
    "dinov2": (
        {"min_side": 256, "shapes": [(224, 224)], "shape_mode": "crop", "interpolation": "bicubic", **IMAGENET},
        "Bit",
        {"size": {"shortest_edge": 256}, "image_mean": IMAGENET["mean"], "image_std": IMAGENET["std"]},
    ),
    "detr": ({"min_side": 800, "max_side": 1333, **IMAGENET}, "Detr", {}),
}


def formatted(table, **options):
    return kb.BucketLoader(table, **{"batch_format": "transformers", "workers": 0, "shuffle": False, **options})


@pytest.mark.parametrize("name", RECIPES)
def test_a_line_of_options_gives_the_processors_tensors(data, name):
    options, kind, settings = RECIPES[name]
    folder, pattern = (data / "tasks/lines/uw3", "*.png") if name == "trocr" else (data / "photos", "*.jpg")
    names = sorted(folder.rglob(pattern))[::17][:16]
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    loader = formatted(names, label_mode=None, **options)
    found = loader.predict(lambda x: list(x["pixel_values"][:, None]))
    assert len(found) == len(names) > 3
    for ours, file in zip(found, names, strict=True):
        theirs = processor(Image.open(file).convert("RGB"), return_tensors="np")["pixel_values"]
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        levels = 255 * np.reshape(options["std"], (-1, 1, 1))
        assert psnr(ours * levels, theirs * levels) > 36, file


@pytest.mark.parametrize(
    ("size", "shape"), [((375, 500), (224, 224)), ((900, 500), (96, 96)), ((40, 900), (96, 96)), ((100, 180), (96, 96))]
)
def test_stretching_antialiases_each_axis_as_pillow_does(size, shape):
    image = noise(*size, 3)
    x = kb.BucketLoader([image], label_mode=None, shapes=[shape], shape_mode="stretch")[0][0]
    assert psnr(x, np.asarray(Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR))) > 33


def test_stretching_moves_boxes_and_masks_and_predict_undoes_it(tmp_path):
    table = objects(tmp_path)[0]
    loader = kb.BucketLoader(table, label_mode="instances", shapes=[(32, 32)], shape_mode="stretch", shuffle=False)
    x, y = loader[0]
    assert (loader.summary().padding, loader.summary().cropped, x.shape[1:3]) == (0, 0, (32, 32))
    for image, box, mask in zip(x, y["boxes"][:, 0], y["masks"][:, 0], strict=True):
        down, across = np.nonzero(bright := image[:, :, 0] > 127)
        np.testing.assert_allclose(box, [across.min(), down.min(), across.max() + 1, down.max() + 1], atol=0.75)
        assert (bright & mask).sum() > 0.75 * (bright | mask).sum()
    found = loader.predict(lambda x: {"boxes": y["boxes"]}, original_size=True)["boxes"]
    np.testing.assert_allclose(found[:, 0], [each[0] for each in table["boxes"]], atol=1e-4)


WAYS = [{}, {"data_format": "channels_first"}, {"use_multiprocessing": True, "workers": 1}, {"transform": A.NoOp()}]
WAYS += [{"batch_transform": lambda x: x}, {"batch_transform": lambda x: x, "data_format": "channels_first"}]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pad_value", [None, 255])
def test_mean_and_std_apply_after_rescale_and_the_padding_is_zero_unless_given(tmp_path, way, pad_value):
    table = noisy(tmp_path, [(6, 8), (8, 10)])
    options = {"max_shapes": 1, "align": "top_left", "shuffle": False, "pad_value": pad_value, "workers": 0} | way
    with kb.BucketLoader(table, **options, **IMAGENET) as loader:
        x = loader[0][0]
        again = {name: way[name] for name in ("transform", "batch_transform") if name in way}
        served = kb.Preprocessor(json.loads(json.dumps(loader.get_config())), **again)(tmp_path / "000.png")
        assert np.array_equal(served[0], x[0]) and np.array_equal(loader.like(table, **again)[0][0], x)
    x = x.transpose(0, 2, 3, 1) if "data_format" in way else x
    mean, std = np.array(IMAGENET["mean"]), np.array(IMAGENET["std"])
    np.testing.assert_allclose(x[0, :6, :8], (noise(6, 8, 3) / 255 - mean) / std, atol=1e-6)
    margin = 0.01 if "batch_transform" in way else 1e-6  # That gets the padding as whole shades.
    np.testing.assert_allclose(x[0, 7, 9], 0 if pad_value is None else (1 - mean) / std, atol=margin)
    assert x.dtype == np.float32


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": 0.5, "std": 0.5}, "rescale=1 / 255"),
        ({"mean": 127.5, "rescale": 1 / 255}, "leave out rescale"),
        ({"mean": (1, 2)}, "for 2 channels, but a picture has 3"),
        ({"mean": (1, 2), "transform": A.NoOp(), "framework": "torch"}, "for 2 channels"),
        ({"mean": (1, 2, 3), "std": (1, 2)}, "3 values and std 2"),
        ({"std": 0}, "above 0"),
        ({"mean": "imagenet"}, "finite number"),
        ({"batch_format": "timm"}, "batch_format must be one of"),
        ({"batch_format": "transformers"}, "floats, not uint8"),
        ({"batch_format": "transformers", "framework": "jax"}, 'framework="torch"'),
        ({"batch_format": "transformers", "weight_col": "label"}, "no place for weight_col"),
        ({"batch_format": "transformers", "class_weight": {0: 2}}, "no place for class_weight"),
        ({"batch_format": "transformers", "label_mode": "categorical"}, "label_mode"),
        ({"batch_format": "transformers", "label_mode": "text"}, "tokenizer"),
        ({"batch_format": "transformers", "map_batch": lambda x, y, info: (x, y, y)}, "no place for weights"),
        ({"batch_format": "torchvision"}, "label_mode"),
        ({"batch_format": "torchvision", "label_mode": None, **HALVES}, "models normalise"),
    ],
)
def test_what_would_mislead_a_model_is_refused(tmp_path, options, words):
    with pytest.raises(kb.InputError, match=words):
        kb.BucketLoader(painted(tmp_path), workers=0, **options)[0]


def test_detr_gets_the_labels_of_its_processor_and_trains(tmp_path):
    table, file = objects(tmp_path)
    loader, coco = formatted(table, label_mode="boxes", shapes=[(64, 64)], **IMAGENET), COCO(file)
    batch, processor = loader[0], transformers.DetrImageProcessorPil(do_resize=False)
    assert list(batch) == ["pixel_values", "pixel_mask", "labels"] and batch["pixel_mask"].dtype == torch.int64
    for at, row in enumerate(table.itertuples()):
        marked = {"image_id": row.image_id, "annotations": coco.imgToAnns[row.image_id]}
        theirs, ours = processor(Image.open(row.filename), marked, return_tensors="pt"), batch["labels"][at]
        padding = 0, 64 - row.width, 0, 64 - row.height
        for key in ("pixel_values", "pixel_mask"):
            torch.testing.assert_close(batch[key][at], torch.nn.functional.pad(theirs[key][0], padding))
        for key in ("boxes", "orig_size"):
            torch.testing.assert_close(ours[key], theirs["labels"][0][key])
        assert ours["class_labels"].dtype == torch.int64 and ours["class_labels"].tolist() == [at % 2]
    assert detector()(**batch).loss.isfinite()
    served = kb.Preprocessor(loader.get_config())(tmp_path / "000.png")
    assert all(np.array_equal(served[key][0], batch[key][0]) for key in ("pixel_values", "pixel_mask"))
    assert list(kb.BucketLoader.from_config(loader.get_config(), table)[0]) == list(batch)


def test_a_pack_rounds_as_the_format_does(tmp_path):
    table, options = noisy(tmp_path, [(30, 49)]), {"min_side": 20, "batch_format": "transformers"}
    kb.build_pack(table, tmp_path / "usual.pack", min_side=20)
    kb.build_pack(table, tmp_path / "own.pack", **options)
    with pytest.raises(kb.PackError, match="same batch_format"):
        formatted(table, pack=tmp_path / "usual.pack", **options)
    batches = [formatted(table, rescale=1, pack=pack, **options)[0] for pack in (None, tmp_path / "own.pack")]
    assert torch.equal(*(batch["pixel_values"] for batch in batches))


def test_what_must_not_count_is_marked_or_left_out(tmp_path):
    table = painted(tmp_path, [(8, 8), (8, 8), (6, 8)]).assign(mask=lambda rows: rows["filename"], age=7)
    filled = formatted(table, remainder="fill", batch_size=4, max_shapes=1, inputs=["age"], **HALVES)[0]
    assert filled["labels"].tolist() == [0, 1, 2, -100] and filled["age"].tolist() == [7] * 4
    masks = formatted(table, y_col="mask", label_mode="segmentation", ignore_class=1, max_shapes=1, **HALVES)[0]
    assert masks["labels"][:, :, 0].tolist() == [[0] * 8, [255] * 8, [2] * 6 + [255] * 2]
    assert formatted(table, label_mode="raw", **HALVES)[0]["labels"].dtype == torch.float32
    (tmp_path / "000.png").write_bytes(b"")
    loader = formatted(table, on_error="skip", max_shapes=1, rescale=1)
    with pytest.warns(kb.BucketsWarning, match="Skipped"):
        assert loader[0]["labels"].tolist() == loader.rows(0).tolist() == [1, 2]
    found = loader.predict(lambda x: x["pixel_values"])
    assert found[0] is None and [each.shape for each in found[1:]] == [(3, 8, 8), (3, 6, 8)]


def test_a_tokenizers_ids_come_from_map_batch(tmp_path):
    ids = np.array([[5, 6, -100], [7, 8, 9]], np.int32)
    loader = formatted(
        painted(tmp_path, [(8, 8)] * 2), label_mode=None, map_batch=lambda x, y, info: (x, ids[info.rows]), **HALVES
    )
    assert loader[0]["labels"].dtype == torch.int64 and loader[0]["labels"].tolist() == ids.tolist()


def test_a_classifier_predicts_a_table_and_its_embedding_ignores_the_other_images(tmp_path):
    table, model = noisy(tmp_path, [(20, 30), (40, 12), (16, 16)]), classifier(3).eval()
    loader = formatted(table, shapes=[(16, 16)], shape_mode="stretch", **HALVES)
    chances = model(loader[0]["pixel_values"]).logits.softmax(1).detach().numpy()
    result = loader.predict_table(model)
    assert result["predicted"].tolist() == chances.argmax(1).tolist()
    np.testing.assert_allclose(result["confidence"], chances.max(1), atol=1e-6)
    alone = loader.like(table[1:2]).predict(model.vit)["last_hidden_state"]
    np.testing.assert_allclose(loader.predict(model.vit)["last_hidden_state"][1], alone[0], atol=1e-5)


def score(file, results, kind="bbox"):
    truth = COCO(file)
    scorer = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), kind)
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[0]


def replaying(loader, outputs):
    """A model that gives for each batch what `outputs` makes of it."""
    batches = iter(loader)
    return lambda x: outputs(next(batches))


@pytest.mark.parametrize("suffix", [".pkl", ".csv", ".parquet"])
def test_torchvisions_targets_come_back_as_coco_results(tmp_path, suffix):
    table, file = objects(tmp_path)
    kb.write_index(table, tmp_path / f"index{suffix}")
    table = kb.read_index(tmp_path / f"index{suffix}")[::-1]
    options = {"label_mode": "instances", "batch_format": "torchvision", "max_shapes": 1, "min_side": 90}
    loader = formatted(table, **options)
    images, targets = loader[0]
    assert images.dtype == torch.float32 and (images.min(), images.max()) == (0, 1)
    assert sorted({int(each["labels"]) for each in targets}) == [1, 2] and set(targets[0]) == {
        "boxes",
        "labels",
        "masks",
    }
    assert targets[0]["masks"].shape == (1, *images.shape[2:]) and targets[0]["masks"].dtype == torch.uint8

    def detections(batch):
        return [each | {"masks": each["masks"][:, None].float(), "scores": torch.ones(1)} for each in batch[1]]

    results = kb.to_coco(loader.predict(replaying(loader, detections), original_size=True), table)
    assert {each["category_id"] for each in results} == {7, 3}
    assert score(file, results) == pytest.approx(1) and score(file, results, "segm") > 0.9
    with pytest.raises(kb.InputError, match="original_size=True"):
        kb.to_coco(loader.predict(replaying(loader, detections)), table)


@pytest.mark.parametrize("scores", [2, 3])
def test_detrs_outputs_come_back_as_coco_results_in_the_classes_of_training(tmp_path, scores):
    table, file = objects(tmp_path)
    loader = formatted(table, label_mode="boxes", class_names=["dog", "cat"], max_shapes=1, max_side=40, **HALVES)

    def outputs(batch):
        classes, boxes = (torch.stack([each[key] for each in batch["labels"]]) for key in ("class_labels", "boxes"))
        return {"logits": 9 * torch.eye(scores)[classes], "pred_boxes": boxes}

    assert score(file, kb.to_coco(loader.predict(replaying(loader, outputs), original_size=True), table)) > 0.999


def test_detrs_own_postprocessing_agrees(tmp_path):
    table, model = objects(tmp_path)[0], detector().eval()
    loader = formatted(table, label_mode="boxes", max_shapes=1, **HALVES)
    batch, sizes = loader[0], table[["height", "width"]].to_numpy().tolist()
    theirs = transformers.DetrImageProcessorPil().post_process_object_detection(model(**batch), 0, sizes)
    for ours, each, size in zip(loader.predict(model, original_size=True), theirs, sizes, strict=True):
        np.testing.assert_allclose(ours["boxes"], each["boxes"].detach().numpy().clip(0, size[::-1] * 2), atol=1e-3)
        np.testing.assert_allclose(ours["scores"], each["scores"].detach(), atol=1e-5)
        assert ours["labels"].tolist() == each["labels"].tolist()


def test_keras_style_results_and_tables_without_ids(tmp_path):
    table, file = objects(tmp_path)
    loader = kb.BucketLoader(table, label_mode="boxes", bounding_box_format="rel_yxyx", max_shapes=1, shuffle=False)
    found = loader.predict(
        replaying(loader, lambda batch: batch[1] | {"confidence": batch[1]["labels"] * 0 + 1}), original_size=True
    )
    assert score(file, kb.to_coco(found, table)) == pytest.approx(1)
    bare = table.copy()
    bare.attrs = {}
    assert kb.to_coco(found, bare, category_ids={"dog": 3, "cat": 7}) == kb.to_coco(found, table)
    for other, words in (
        (bare, "category_ids"),
        (table[1:], "results for"),
        (table.drop(columns="image_id"), "image_id"),
    ):
        with pytest.raises(kb.InputError, match=words):
            kb.to_coco(found, other)


def test_a_real_files_own_boxes_score_one(data):
    file = next((data / "tasks/boxes/tiny_coco/annotations").glob("instances*.json"))
    table = kb.build_index(data / "tasks/boxes/tiny_coco/train2017", annotations=file)
    loader = formatted(table, label_mode="boxes", batch_format="torchvision", max_side=128, max_shapes=2)
    model = replaying(loader, lambda batch: [each | {"scores": each["labels"] * 0 + 1} for each in batch[1]])
    assert score(file, kb.to_coco(loader.predict(model, original_size=True), table)) == pytest.approx(1)


def test_a_formatted_batch_is_drawn_through_like(tmp_path):
    loader = formatted(painted(tmp_path, [(8, 8)] * 2), rescale=1 / 255)
    with pytest.raises(kb.InputError, match="batch_format=None"):
        kb.plot.batch(loader)
    assert len(kb.plot.batch(loader.like(loader.table, batch_format=None)).axes) >= 2
