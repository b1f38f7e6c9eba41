"""Whole training on the JAX backend under five ways of batching, each in a process of its own.

    python scripts/benchmarks/training.py [--pages DIR] [--epochs 9] [--max-side 128]

The model, optimizer and epochs are the same for all. This compares times; defaults.py compares accuracy.
"""

import json
import os
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import common
import cv2

import keras_buckets as kb
from keras_buckets.rotation.judge import split_pages


def ways(side: int) -> dict[str, dict[str, Any]]:
    square = side * 7 // 8  # About as many pixels as a page has.
    return {
        "batch size one": {"batch_size": 1, "max_shapes": None},
        "exact shapes": {"max_shapes": None},
        "8 shapes, filled": {"max_shapes": 8, "remainder": "fill"},
        "pad to largest": {"max_shapes": 1, "remainder": "fill"},
        "resized square": {
            "transform": lambda image: {"image": cv2.resize(image, (square, square), interpolation=cv2.INTER_AREA)},
            "output_size": (square, square),
            "remainder": "fill",
        },
    }


def train(way: str, pages: Path, arguments: Any) -> list[Any]:
    import jax
    import keras
    from train_pages import build_model

    training = kb.add_rotations(split_pages(pages, validate=False)[0])
    pixels = {"color_mode": "grayscale", "max_side": arguments.max_side}
    if not (pack := arguments.work / "training.pack").exists():
        kb.build_pack(training, pack, **pixels)
    options = {"batch_size": 16, "rescale": 1 / 255, "batch_norm": "as_is", **ways(arguments.max_side)[way]}
    seq = kb.BucketSequence(training, y_col="rotation", pad_value=255, pack=pack, **pixels, **options)
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile("adam", "sparse_categorical_crossentropy")
    compiles, times = [], []

    def count(event: str, seconds: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration") and "step" in str(details.get("fun_name")):
            compiles.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(count)
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.perf_counter()))
    start = time.perf_counter()
    model.fit(seq, epochs=arguments.epochs, verbose=0, callbacks=[clock])
    compiled, peak = len(compiles), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    later = (times[-1] - times[0]) / max(len(times) - 1, 1)
    return [way, f"{seq.summary().fill:.0%}", compiled, f"{times[0] - start:.0f}", f"{later:.0f}", f"{peak:.1f}"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pages", type=Path, help="a folder of upright scans; without it, forms are rendered")
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--max-side", type=int, default=128)
    parser.add_argument("--only", nargs="+", choices=list(ways(8)), default=list(ways(8)))
    parser.add_argument("--child", help="internal")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    pages = common.pages_or_forms(arguments.pages, arguments.work, arguments.forms)
    if arguments.child:
        print(json.dumps(train(arguments.child, pages, arguments)))
        return

    def run(way: str) -> Any:
        command = [sys.executable, *sys.argv, "--child", way]
        done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "jax"}, stdout=subprocess.PIPE)
        return (
            json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else [way, f"failed ({done.returncode})"]
        )

    (arguments.work / "training.pack").unlink(missing_ok=True)
    header = ["", "fill", "compiles", "first epoch, s", "later epochs, s", "peak GB"]
    common.show(f"Long side {arguments.max_side}, {arguments.epochs} epochs", header, [])
    for way in arguments.only:
        print(f"| {' | '.join(map(str, run(way)))} |", flush=True)


if __name__ == "__main__":
    main()
