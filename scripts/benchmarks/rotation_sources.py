"""Rotation on collections that the model never saw, and its speed, with Tesseract beside it on the same pages.

    python scripts/benchmarks/rotation_sources.py --pages DIR [--only unseen seen speed] [--photos DIR]

DIR/pages.csv has the columns filename, source and split. "unseen" trains once for each source, on the training pages of
the other sources, and scores all pages of that one. "seen" trains on all sources and scores the test pages. The model
sees pages at four angles. "speed" times whole commands on the test pages as they are stored. Models and Tesseract's
answers are kept in the work folder, so a second call runs only the rest.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from common import WORKERS, linked, parser, show, show_race
from PIL import Image

import keras_buckets as kb
from keras_buckets.files import write_bytes
from keras_buckets.index.derive import ANGLES
from keras_buckets.rotation import THRESHOLD
from keras_buckets.rotation.process import tune_process

HEADER = ["pages", "count", "accuracy", f"reach {THRESHOLD}", "of those, wrong", "wrong turns", "Tesseract's accuracy"]


def trained(name: str, pages: pd.DataFrame, options: Namespace) -> Path:
    """The model that `keras-buckets rotation train` makes of these pages."""
    from keras_buckets.rotation.train import Recipe, for_predicting, save, train_model

    path = options.work / "rotation" / f"{name}, seed {options.seed}.keras"
    if not path.exists():
        recipe = Recipe(options.work, crop_epochs=options.crop_epochs, seed=options.seed)
        model = train_model(pages, recipe, lambda text: print(text, file=sys.stderr))
        save(model, for_predicting(pages, recipe.max_side), path)
    return path


def predicted(model: Path, pages: pd.DataFrame) -> pd.DataFrame:
    import keras

    with kb.BucketSequence.from_config(model.with_suffix(".buckets.json"), kb.add_rotations(pages)) as seq:
        return seq.predict_table(keras.saving.load_model(model))


def tesseract(name: str, *settings: str) -> list[int]:
    """How far Tesseract finds each page turned anticlockwise."""
    command = ["tesseract", name, "-", "--psm", "0", *settings]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_THREAD_LIMIT": "1"})
    return [int(angle) for angle in re.findall(r"Rotate: (\d+)", done.stdout)]


def tesseract_answer(name: str) -> int:
    """If it finds too few letters, it is asked again with a lower limit. No answer leaves the page as it is."""
    return (tesseract(name) or tesseract(name, "-c", "min_characters_to_try=5") or [0])[0]


def tesseract_accuracy(pages: pd.DataFrame, work: Path) -> float:
    """Tesseract is slow, so it gets each page at one angle that follows from its name, at full size."""
    path = work / "rotation" / "tesseract.json"
    known = json.loads(path.read_text()) if path.exists() else {}

    def is_right(name: str) -> bool:
        angle = ANGLES[zlib.crc32(Path(name).name.encode()) % len(ANGLES)]
        with Image.open(name) as page, tempfile.NamedTemporaryFile(suffix=".png") as file:
            turned = (page if page.mode in ("1", "L") else page.convert("RGB")).rotate(angle, expand=True)
            turned.save(file.name, dpi=page.info.get("dpi"), compress_level=1)
            return tesseract_answer(file.name) == angle

    if missing := [name for name in pages["filename"] if name not in known]:
        with ThreadPoolExecutor(WORKERS) as threads:
            known.update(zip(missing, threads.map(is_right, missing), strict=True))
        write_bytes(str(path), json.dumps(known).encode())
    return float(np.mean([known[name] for name in pages["filename"]]))


def scores(name: str, result: pd.DataFrame, work: Path) -> list[object]:
    right, sure = result["predicted"] == result["rotation"], result["confidence"] >= THRESHOLD
    turns, pages = sure & (result["predicted"] != 0), result[result["rotation"] == 0]
    shares = [f"{each.mean():.1%}" for each in (right, sure, ~right[sure])]
    wrong_turns = f"{(turns & ~right).sum()} of {turns.sum()}"
    return [name, len(pages), *shares, wrong_turns, f"{tesseract_accuracy(pages, work):.1%}"]


def compare_speed(title: str, model: Path, pages: pd.DataFrame, options: Namespace) -> None:
    """Time both tools on two cores.

    Ours takes seconds to start Keras, so it is timed on the pages alone and on a larger folder of links to them.
    Tesseract needs a process for each page, since it gives up a list at the first page that has too few letters. Its
    time therefore grows in step with the pages, and it reads each of them once.
    """
    names = pages["filename"].tolist()

    def ours(count: int) -> Callable[[], int]:
        folder = options.work / "rotation" / f"{title}, {count} files"
        linked(names, count, folder)
        command = [sys.executable, "-m", "keras_buckets", "rotation", "fix", model, folder, f"{folder} out"]

        def run() -> int:
            subprocess.run([*command, "--dry-run"], check=True, capture_output=True)
            return count

        return run

    def theirs() -> int:
        with ThreadPoolExecutor(WORKERS) as threads:
            return len(list(threads.map(tesseract, names)))

    counts = len(names), len(names) * math.ceil(options.files / len(names))
    contenders = {**{f"rotation fix --dry-run, {count:,} files": ours(count) for count in counts}, "Tesseract": theirs}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            rates[name].append(contender() / (time.perf_counter() - start))
    show_race(title, rates, "Tesseract", "pages/s")


def main() -> None:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--pages", type=Path, required=True, help="a folder of upright scans, with pages.csv")
    add("--photos", type=Path, help="a folder of photos, to count how many of them would be turned")
    add("--only", nargs="+", choices=["unseen", "seen", "speed"], default=["unseen", "seen", "speed"])
    add("--crop-epochs", type=int, help="as for keras-buckets rotation train")
    add("--files", type=int, default=1000, help="for speed, the least number of files in the larger folder (1000)")
    add("--seed", type=int, default=0)
    arguments.set_defaults(rounds=3)
    options = arguments.parse_args()
    tune_process()
    pages = kb.build_index(options.pages, labels=options.pages / "pages.csv")
    training, test = pages[pages["split"] == "train"], pages[pages["split"] == "test"]
    if "unseen" in options.only:
        results = {
            source: predicted(trained(f"without {source}", training[training["source"] != source], options), own)
            for source, own in pages.groupby("source")
        }
        results["all"] = pd.concat(results.values())
        show("Sources left out of training", HEADER, [scores(*each, options.work) for each in results.items()])
    if "seen" in options.only:
        model = trained("all sources", training, options)
        show("Sources in training", HEADER, [scores("test pages", predicted(model, test), options.work)])
        if options.photos:
            photos = predicted(model, kb.build_index(options.photos))
            turns = (photos["confidence"] >= THRESHOLD) & (photos["predicted"] != 0)
            print(f"\n{turns.sum()} of {len(photos)} photos, each at four angles, would be turned.")
    if "speed" in options.only:
        model = trained("all sources", training, options)
        compare_speed("Test pages", model, test, options)
        if len(large := test[test["height"] * test["width"] > 5e6]):
            compare_speed("Test pages of 300 dpi", model, large, options)


if __name__ == "__main__":
    main()
