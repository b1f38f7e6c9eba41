"""Whether keeping the shape beats a square, and which cure for BatchNormalization is best.

    KERAS_BACKEND=torch python scripts/benchmarks/keeping_shape.py [--pages DIR] [--only cures rotation] [--chart FILE]

"cures" is scored on a fifth of the training pages. For "rotation", each way of batching tries the same settings on
those pages. Its best one then trains on all training pages with three seeds, and is scored on the test pages. Two runs
go side by side, on one thread each. Results are kept in the work folder, so a second call runs only what is missing.
"""

import json
import multiprocessing
import os
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import WORKERS, pages_or_forms, parser, show

from keras_buckets.files import write_bytes

SHAPES, SQUASHED, PADDED = "8 shapes", "squashed to a square", "padded to a square"
SHIPPED, IN_FOUR, AVERAGES = "measured, then frozen", "steps of four batches", "frozen at the moving averages"
EARLY = "measured, then frozen early"
AFTER = {"measured after training": 1, SHIPPED: 0.6, EARLY: 0.2}  # The share of the epochs before the callback acts.
CURES = ("none", IN_FOUR, AVERAGES, *AFTER)
RATES = (3e-3, 1e-2)


class Run(NamedTuple):
    way: str
    cure: str
    rate: float
    seed: int
    validate: bool


def callbacks_for(cure: str, seq: Any) -> list[Any]:
    from keras_buckets.feed.keras.batch_norm import FreezeBatchNorm

    if cure == AVERAGES:
        return [FreezeBatchNorm(list, 0.6)]
    return [seq.batch_norm_callback(after=AFTER[cure])] if cure in AFTER else []


def result_file(run: Run, options: Namespace) -> Path:
    setting = os.environ.get("KERAS_BACKEND", "default"), options.pages.name, options.side, options.epochs
    return options.work / "keeping_shape" / " ".join(map(str, setting)) / (" ".join(map(str, run)) + ".json")


def train(run: Run, options: Namespace) -> None:
    import rotation_task

    curve = rotation_task.train(
        options.pages,
        run.way,
        validate=run.validate,
        side=options.side,
        epochs=options.epochs,
        seed=run.seed,
        rate=run.rate,
        callbacks=lambda seq: callbacks_for(run.cure, seq),
        batches_in_a_step=4 if run.cure == IN_FOUR else 1,
    )
    write_bytes(str(result_file(run, options)), json.dumps(curve).encode())


def curves(runs: list[Run], pool: ProcessPoolExecutor, options: Namespace) -> dict[Run, np.ndarray]:
    """For each run, its seconds and accuracy after each epoch."""
    missing = [run for run in runs if not result_file(run, options).exists()]
    list(pool.map(train, missing, [options] * len(missing)))
    return {run: np.array(json.loads(result_file(run, options).read_text())) for run in runs}


def over_seeds(found: dict[Run, np.ndarray], way: str, cure: str) -> list[str]:
    seconds, scores = np.array([curve[-1] for run, curve in found.items() if run[:2] == (way, cure)]).T
    return [f"{scores.mean():.1%}", ", ".join(f"{100 * each:.1f}" for each in scores), f"{np.median(seconds):.0f}"]


def cures(pool: ProcessPoolExecutor, options: Namespace) -> None:
    rows = [*((SHAPES, cure) for cure in CURES), (SQUASHED, "none"), (SQUASHED, SHIPPED)]
    found = curves([Run(*row, RATES[0], seed, True) for seed in options.seeds for row in rows], pool, options)
    header = ["batches", "cure", "mean", "each seed", "seconds"]
    show("Accuracy on the validation pages", header, [(*row, *over_seeds(found, *row)) for row in rows])


def rotation(pool: ProcessPoolExecutor, options: Namespace) -> None:
    ways = SHAPES, SQUASHED, PADDED
    settings = [(cure, rate) for cure in ("none", SHIPPED, EARLY) for rate in RATES]
    tried = curves([Run(way, *each, options.seeds[0], True) for each in settings for way in ways], pool, options)
    rows = [(way, *(f"{curve[-1, 1]:.1%}" for run, curve in tried.items() if run.way == way)) for way in ways]
    show("Settings on the validation pages", ["batches", *(f"{cure}; rate {rate}" for cure, rate in settings)], rows)
    best = [max((run for run in tried if run.way == way), key=lambda run: tried[run][-1, 1]) for way in ways]
    found = curves([run._replace(seed=seed, validate=False) for seed in options.seeds for run in best], pool, options)
    header = ["batches", "cure", "rate", "mean", "each seed", "seconds"]
    show("Accuracy on the test pages", header, [(*run[:3], *over_seeds(found, *run[:2])) for run in best])
    if options.chart:
        draw(found, options.chart)


def draw(found: dict[Run, np.ndarray], path: Path) -> None:
    """The mean over the seeds, in a band from the worst to the best."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    axes = Figure((6.4, 3.8), layout="constrained").subplots()
    for way in dict.fromkeys(run.way for run in found):
        seconds, scores = np.array([curve for run, curve in found.items() if run.way == way]).transpose(2, 0, 1)
        axes.plot(seconds.mean(axis=0), 100 * scores.mean(axis=0), marker=".", label=way)
        axes.fill_between(seconds.mean(axis=0), 100 * scores.min(axis=0), 100 * scores.max(axis=0), alpha=0.15)
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %", title="Rotation of whole pages, at equal pixels")
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None})


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--pages", type=Path, help="a folder of upright scans; without it, forms are rendered")
    arguments.add_argument("--side", type=int, default=192, help="the side of a square with each page's area (192)")
    arguments.add_argument("--epochs", type=int, default=10)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments.add_argument("--only", nargs="+", choices=["cures", "rotation"], default=["cures", "rotation"])
    arguments.add_argument("--chart", type=Path, help="draw accuracy against time into this SVG file")
    options = arguments.parse_args()
    options.pages = pages_or_forms(options.pages, options.work, options.forms)
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        for part in options.only:
            {"cures": cures, "rotation": rotation}[part](pool, options)


if __name__ == "__main__":
    main()
