"""Pretrained models of transformers and torchvision: this loader against their own processors in a `DataLoader`.

    python scripts/benchmarks/pretrained.py --only agreement loading --photos DIR
    python scripts/benchmarks/pretrained.py --only detr torchvision --images DIR --annotations DIR

The models are downloaded by name. `agreement` and `loading` use a ViT, and the others train a detector.
"""

import contextlib
import functools
import io
import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
import peers
import torch
import transformers
from common import WORKERS
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader

import keras_buckets as kb

VIT, DETR = "google/vit-base-patch16-224", "facebook/detr-resnet-50"
SHARED = {"batch_format": "transformers", "rescale": 1 / 255, "workers": WORKERS}
FOR_VIT = SHARED | {"shapes": [(224, 224)], "shape_mode": "stretch", "mean": 0.5, "std": 0.5, "batch_size": 32}
FOR_DETR = SHARED | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "label_mode": "boxes"}


def tuned(count: int, collate: Any, batch_size: int, **options: Any) -> DataLoader:
    """Whole batches are loaded in persistent workers, ahead of their use."""
    return DataLoader(
        range(count),
        batch_size,
        collate_fn=collate,
        num_workers=WORKERS,
        persistent_workers=True,
        prefetch_factor=4,
        **options,
    )


def classified(processor: Any, decode: Any, names: list[str], rows: list[int]) -> dict[str, Any]:
    images = processor([decode(names[row]) for row in rows], return_tensors="pt")["pixel_values"]
    return {"pixel_values": images, "labels": torch.tensor(rows)}


def with_pillow(name: str) -> Any:
    return Image.open(name).convert("RGB")


def agreement(table: pd.DataFrame) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(VIT).eval()
    collate = functools.partial(
        classified, transformers.ViTImageProcessor.from_pretrained(VIT), with_pillow, list(table["filename"])
    )
    with torch.no_grad():
        theirs = torch.cat([model(batch["pixel_values"]).logits for batch in tuned(len(table), collate, 32)]).numpy()
    ours = kb.BucketLoader(table, label_mode=None, **FOR_VIT).predict(model)["logits"]
    same = ours.argmax(1) == theirs.argmax(1)
    row = f"{same.sum()} of {len(same)}", f"{same.mean():.1%}", f"{np.abs(ours - theirs).mean():.4f}"
    common.show("The ViT's top class, against its processor", ["same", "share", "mean gap of the logits"], [row])


def loading(table: pd.DataFrame, arguments: Any) -> None:
    names, table = list(table["filename"]), table.assign(label=range(len(table)))
    ways = {"processor, Pillow": (transformers.ViTImageProcessorPil(), with_pillow)}
    if peers.installed("torchvision"):
        from torchvision.io import decode_image

        ways["processor, Pillow and torchvision"] = transformers.ViTImageProcessor(), with_pillow
        ways["processor, torchvision"] = transformers.ViTImageProcessor(), functools.partial(decode_image, mode="RGB")
    loaders = {
        name: tuned(len(table), functools.partial(classified, *way, names), 32, shuffle=True)
        for name, way in ways.items()
    }
    options = FOR_VIT | {"class_names": range(len(table))}
    loaders["BucketLoader"] = kb.BucketLoader(table, **options)
    loaders["BucketLoader, no cache"] = kb.BucketLoader(table, cache=None, **options)
    runs = {
        name: peers.checked(lambda each=each: ((batch["pixel_values"], batch["labels"]) for batch in each), len(table))
        for name, each in loaders.items()
    }
    rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=10)
    common.show_race(f"{len(table):,} photos for the ViT", rates, max(ways, key=lambda name: np.median(rates[name])))


def annotations_of(row: Any) -> list[dict[str, Any]]:
    boxes = [[left, top, right - left, bottom - top] for left, top, right, bottom in np.asarray(row.boxes).tolist()]
    return [
        {"image_id": row.image_id, "category_id": 0, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for box in boxes
    ]


def mean_precision(table: pd.DataFrame, results: list[dict[str, Any]]) -> float:
    objects = [each for row in table.itertuples() for each in annotations_of(row)]
    truth = COCO()
    truth.dataset = {"images": [{"id": each} for each in table["image_id"]], "categories": [{"id": 0}], "info": {}}
    truth.dataset["annotations"] = [each | {"id": number} for number, each in enumerate(objects, 1)]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return float(scorer.stats[0])


def with_objects(processor: Any, table: pd.DataFrame, rows: list[int]) -> dict[str, Any]:
    own = list(table.iloc[rows].itertuples())
    marked = [{"image_id": row.image_id, "annotations": annotations_of(row)} for row in own]
    return dict(processor([with_pillow(row.filename) for row in own], marked, return_tensors="pt"))


def train(model: Any, loss_of: Any, batches: Any, steps: int, optimizer: Any, clip: float) -> list[float]:
    """The loss of each step. The learning rate falls to zero."""
    schedule, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps), []
    model.train()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), steps):
        (loss := loss_of(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return losses


def detr(known: pd.DataFrame, unseen: pd.DataFrame, seed: int, ours: bool, arguments: Any) -> tuple[float, float]:
    """The mAP and the seconds of training. Each model is scored on images that are prepared as in its training."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR, num_labels=1, ignore_mismatched_sizes=True)
    model.model.backbone.requires_grad_(False)
    short, long, start = arguments.side, arguments.side * 5 // 3, time.perf_counter()
    processor = transformers.DetrImageProcessor.from_pretrained(
        DETR, size={"shortest_edge": short, "longest_edge": long}
    )
    if ours:
        batches = kb.BucketLoader(known, min_side=short, max_side=long, batch_size=4, seed=seed, **FOR_DETR)
    else:
        batches = tuned(len(known), functools.partial(with_objects, processor, known), 4, shuffle=True)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    train(model, lambda batch: model(**batch).loss, batches, arguments.steps, optimizer, 0.1)
    seconds = time.perf_counter() - start
    if ours:
        found = batches.like(unseen).predict(model, original_size=True)
    else:
        found = []
        for batch in tuned(len(unseen), functools.partial(with_objects, processor, unseen), 4):
            with torch.no_grad():
                outputs = model(batch["pixel_values"], batch["pixel_mask"])
            found += processor.post_process_object_detection(
                outputs, 0, [each["orig_size"] for each in batch["labels"]]
            )
    return mean_precision(unseen, kb.to_coco(found, unseen, category_ids={known["label"].iloc[0][0]: 0})), seconds


def faster_rcnn(known: pd.DataFrame, unseen: pd.DataFrame, steps: int) -> None:
    """From random weights, on the smallest backbone."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=2, box_batch_size_per_image=64)
    batches = kb.BucketLoader(known, label_mode="boxes", batch_format="torchvision", max_side=320, batch_size=4)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
    losses = train(model, lambda batch: sum(model(*batch).values()), batches, steps, optimizer, 10)
    found = kb.to_coco(
        batches.like(unseen).predict(model, original_size=True), unseen, category_ids={batches.class_names[0]: 0}
    )
    row = steps, f"{losses[0]:.2f}", f"{np.mean(losses[-10:]):.2f}", f"{mean_precision(unseen, found):.3f}"
    common.show("torchvision's Faster R-CNN", ["steps", "first loss", "last ten", "mAP"], [row])


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=5, seconds=1.0)
    parser.add_argument("--only", nargs="+", choices=["agreement", "loading", "detr", "torchvision"], required=True)
    parser.add_argument("--photos", type=Path, help="a folder of photos; without it, forms are rendered")
    parser.add_argument("--copies", type=int, default=4, help="links to each photo, for loading (4)")
    parser.add_argument("--images", type=Path, help="a folder of images with objects of one class")
    parser.add_argument("--annotations", type=Path, help="their boxes")
    parser.add_argument("--side", type=int, default=240, help="the short side of the images for DETR (240)")
    parser.add_argument("--steps", type=int, default=160, help="of four images each (160)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    transformers.logging.set_verbosity_error()
    if {"agreement", "loading"} & set(arguments.only):
        photos = kb.build_index(common.pages_or_forms(arguments.photos, arguments.work, arguments.forms))
    if "agreement" in arguments.only:
        agreement(photos)
    if "loading" in arguments.only:
        links = common.linked(list(photos["filename"]), len(photos) * arguments.copies, arguments.work / "vit_links")
        loading(kb.build_index(links), arguments)
    if {"detr", "torchvision"} & set(arguments.only):
        table = kb.build_index(arguments.images, annotations=arguments.annotations)
        known, unseen = kb.split_index(table.assign(image_id=range(len(table))), test_size=0.2)
    if "detr" in arguments.only:
        runs = itertools.product(arguments.seeds, (True, False))
        results = ((seed, ours, *detr(known, unseen, seed, ours, arguments)) for seed, ours in runs)
        rows = (
            (seed, "BucketLoader" if ours else "processor", f"{score:.3f}", f"{taken:.0f}")
            for seed, ours, score, taken in results
        )
        common.show(f"DETR after {arguments.steps} steps", ["seed", "loader", "mAP", "seconds"], rows)
    if "torchvision" in arguments.only:
        faster_rcnn(known, unseen, arguments.steps)


if __name__ == "__main__":
    main()
