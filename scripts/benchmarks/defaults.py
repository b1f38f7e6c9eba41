"""Whether the default options train as good a model as one padded square does, and what the padding should hold.

    python scripts/benchmarks/defaults.py [--pages DIR] [--photos DIR] [--lines DIR] [--only TASK ...]

In a task, every way of batching trains the same model for the same epochs, with three seeds. Each model is scored on
test images that are padded as in training, and on the same images at their exact sizes. Two runs go side by side on
PyTorch, with one thread each. Results are kept in the work folder, and a second call runs only the rest.
"""

import json
import multiprocessing
import os
import warnings
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(KERAS_BACKEND="torch", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import keras
import numpy as np
import ocr_task
import torch
from common import WORKERS, pages_or_forms, parser, show
from rendered import text_lines
from resnet import resnet18
from train_ocr import HEIGHT
from train_ocr import build_model as line_reader
from train_pages import build_model as page_net

import keras_buckets as kb
from keras_buckets.files import write_bytes
from keras_buckets.rotation.judge import split_pages

PAGE_SIDE, PHOTO_SIDE = 224, 160
FILLS = {"black": 0, "white": 255, "background": "background", "repeats": "repeat"}
COMMON = {"workers": 0, "cache": "1GB"}


def scores(source: Any, test: Any, score: Callable[[Any], float]) -> list[float]:
    """The score with the padding of training, and without any."""
    return [score(source.like(test, cache=None, **changes)) for changes in ({}, {"max_shapes": None})]


def accuracy(model: Any, column: str) -> Callable[[Any], float]:
    return lambda source: float((source.predict_table(model)["predicted"] == source.table[column]).mean())


def train_pages(how: dict[str, Any], seed: int, options: Namespace) -> list[float]:
    training, test = map(kb.add_rotations, split_pages(options.pages, validate=False))
    pixels = {"color_mode": "grayscale", "rescale": 1 / 255, "max_side": PAGE_SIDE}
    seq = kb.BucketSequence(training, y_col="rotation", batch_size=16, seed=seed, **pixels, **COMMON, **how)
    model, epochs = page_net(), options.epochs or 10
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(seq))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    log = model.fit(seq, epochs=epochs, verbose=0).history["accuracy"][-1]
    return [seq.summary().shapes, log, *scores(seq, test, accuracy(model, "rotation"))]


def train_photos(how: dict[str, Any], seed: int, options: Namespace) -> list[float]:
    photos = kb.build_index(options.photos, labels="inferred")
    training, test = kb.split_index(photos, test_size=0.5, stratify="label")
    loader = kb.BucketLoader(
        training, framework="torch", batch_size=16, max_side=PHOTO_SIDE, seed=seed, **COMMON, **how
    )
    net = resnet18(len(loader.class_names), pretrained=options.pretrained).requires_grad_(False)
    optimizer = torch.optim.Adam([*net.layer4.requires_grad_().parameters(), *net.fc.requires_grad_().parameters()])
    for _ in range(options.epochs or 3):
        right = 0
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(outputs := net(images), labels).backward()
            optimizer.step()
            right += int((outputs.argmax(1) == labels).sum())
    return [loader.summary().shapes, right / len(training), *scores(loader, test, accuracy(net, "label"))]


def train_lines(how: dict[str, Any], seed: int, options: Namespace) -> list[float]:
    training, test = kb.split_index(kb.build_index(options.lines / "labels.csv", text_cols=["text"]), test_size=0.2)
    pixels = {"color_mode": "grayscale", "height": HEIGHT}
    seq = kb.BucketSequence(training, label_mode="text", batch_size=8, seed=seed, **pixels, **COMMON, **how)
    model, epochs = line_reader(len(seq.class_names)), options.epochs or 5
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(seq))
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), ocr_task.ctc)
    model.fit(seq, epochs=epochs, verbose=0)
    return [seq.summary().shapes, np.nan, *scores(seq, test, lambda lines: 1 - ocr_task.error_rate(model, lines))]


def squares(side: int) -> dict[str, dict[str, Any]]:
    return {f"a square, with {name}": {"shapes": [(side, side)], "pad_value": fill} for name, fill in FILLS.items()}


def default_shapes(*fills: str) -> dict[str, dict[str, Any]]:
    return {f"the default shapes, with {name}": {"pad_value": FILLS[name]} for name in fills}


class Task(NamedTuple):
    title: str
    train: Callable[[dict[str, Any], int, Namespace], list[float]]
    ways: dict[str, dict[str, Any]]


TASKS = {
    "pages": Task(
        "The rotation of pages, under fit",
        train_pages,
        {
            "the defaults": {},
            **default_shapes("repeats", "black"),
            **squares(PAGE_SIDE),
            "the defaults, as in your own loop": {"batch_norm": "as_is"},
        },
    ),
    "photos": Task(
        "Photos, with ResNet-18 in a PyTorch loop",
        train_photos,
        {"the defaults": {}, **default_shapes("repeats"), **squares(PHOTO_SIDE), "exact sizes": {"max_shapes": None}},
    ),
    "lines": Task(
        "Characters of text lines, under fit",
        train_lines,
        {
            "the defaults": {},
            "one shape, with background": {"max_shapes": 1},
            **default_shapes("black", "white"),
        },
    ),
}


def result(name: str, way: str, seed: int, options: Namespace) -> list[float]:
    """The number of shapes, the last epoch's log, and the two test scores."""
    data = f"{name} {getattr(options, name).name} {options.epochs}"
    path = options.work / "defaults" / data / f"{way}; seed {seed}.json"
    if not path.exists():
        warnings.simplefilter("ignore", kb.BucketsWarning)
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        write_bytes(str(path), json.dumps(TASKS[name].train(TASKS[name].ways[way], seed, options)).encode())
    return list(json.loads(path.read_text()))


def compare(name: str, pool: ProcessPoolExecutor, options: Namespace) -> None:
    jobs = {way: [pool.submit(result, name, way, seed, options) for seed in options.seeds] for way in TASKS[name].ways}
    rows = []
    for way, each in jobs.items():
        shapes, log, padded, exact = np.array([job.result() for job in each]).T
        seeds, logged = ", ".join(f"{100 * score:.1f}" for score in padded), f"{log.mean():.1%}".replace("nan%", "")
        rows.append((way, int(shapes[0]), logged, f"{padded.mean():.1%}", seeds, f"{exact.mean():.1%}"))
    show(TASKS[name].title, ["batches", "shapes", "the log", "test", "each seed", "test, unpadded"], rows)


def main() -> None:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--pages", type=Path, help="a folder of upright scans; without it, forms are rendered")
    add("--photos", type=Path, help="a sub-folder for each class; without it, an untrained net sorts rendered lines")
    add("--lines", type=Path, help="a folder of text lines with labels.csv; without it, lines are rendered")
    add("--epochs", type=int, help="by default 10 for pages, 3 for photos and 5 for lines")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--only", nargs="+", choices=TASKS, default=list(TASKS))
    options = arguments.parse_args()
    options.pages = pages_or_forms(options.pages, options.work, options.forms)
    options.lines = options.lines or text_lines(options.work / f"lines_{options.forms}", options.forms)
    options.pretrained, options.photos = options.photos is not None, options.photos or options.lines
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        for name in options.only:
            compare(name, pool, options)


if __name__ == "__main__":
    main()
