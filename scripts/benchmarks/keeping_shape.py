"""Whether keeping the shape beats squashing and padding.

    python scripts/benchmarks/keeping_shape.py [--pages DIR] [--lines DIR] [--only TASK ...]

In each task, every way of batching tries the same number of settings on validation data. Its best setting then trains
with three seeds, and is scored on the test data. Two runs go side by side on the PyTorch backend, with one thread
each. Results are kept in the work folder, and a second call runs only the rest.
"""

import importlib
import json
import multiprocessing
import os
import warnings
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(KERAS_BACKEND="torch", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import keras
import numpy as np
from common import WORKERS, pages_or_forms, parser, show
from rendered import text_lines
from timed_training import Run

import keras_buckets as kb
from keras_buckets.files import write_bytes

TASKS = {name: importlib.import_module(f"{name}_task") for name in ("ocr", "vit")}
Curves = dict[Run, np.ndarray]


def result_file(task: str, run: Run, options: Namespace) -> Path:
    sizes = {
        "ocr": (options.lines.name, options.ocr_seconds),
        "vit": (options.pages.name, options.vit_seconds),
    }
    name = f"{run.way}; {described(run)}; seed {run.seed}; {'validation' if run.validate else 'test'}; {run.share:.2f}"
    return options.work / "keeping_shape" / " ".join(map(str, (task, *sizes[task]))) / f"{name}.json"


def described(run: Run) -> str:
    return ", ".join(f"{name} {value}" for name, value in run.setting)


def train(task: str, run: Run, options: Namespace) -> None:
    warnings.simplefilter("ignore", kb.BucketsWarning)
    keras.backend.clear_session()
    keras.utils.set_random_seed(run.seed)
    write_bytes(str(result_file(task, run, options)), json.dumps(TASKS[task].train(run, options)).encode())


def curves(task: str, runs: list[Run], pool: ProcessPoolExecutor, options: Namespace) -> Curves:
    """For each run, its seconds and its score at several points."""
    for job in [pool.submit(train, task, run, options) for run in runs if not result_file(task, run, options).exists()]:
        job.result()
    return {run: np.array(json.loads(result_file(task, run, options).read_text())) for run in runs}


def by_seed(found: Curves) -> Curves:
    """The curves of runs that differ only in their seed, as one array of (seed, point, seconds and score)."""
    kinds = dict.fromkeys(run._replace(seed=0) for run in found)
    return {kind: np.array([found[run] for run in found if run._replace(seed=0) == kind]) for kind in kinds}


def label(run: Run) -> str:
    return run.way if run.share == 1 else f"{run.way}, for {run.share:.0%} of the time"


def show_seeds(title: str, found: Curves) -> None:
    rows = []
    for run, each in by_seed(found).items():
        seconds, scores = each[:, -1].T
        spread = ", ".join(f"{100 * score:.1f}" for score in scores)
        rows.append((label(run), described(run), f"{scores.mean():.1%}", spread, f"{np.median(seconds):.0f}"))
    show(title, ["batches", "setting", "mean", "each seed", "seconds"], rows)


def compare_ways(name: str, pool: ProcessPoolExecutor, options: Namespace) -> None:
    task = TASKS[name]
    runs = [Run(way, tuple(each.items()), options.seeds[0], True) for way in task.WAYS for each in task.settings(way)]
    tried = {run: curve[-1, 1] for run, curve in curves(name, runs, pool, options).items()}
    rows = [(run.way, described(run), f"{score:.1%}") for run, score in tried.items()]
    show(f"{task.TITLE}: validation", ["batches", "setting", task.SCORE], rows)
    choose = max if task.HIGHER_IS_BETTER else min
    best = [choose((run for run in tried if run.way == way), key=tried.get) for way in task.WAYS]
    best += [run._replace(share=task.SHORTER[run.way]) for run in best if run.way in task.SHORTER]
    runs = [run._replace(seed=seed, validate=False) for seed in options.seeds for run in best]
    show_seeds(f"{task.TITLE}: test, {task.SCORE}", curves(name, runs, pool, options))


def main() -> None:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--pages", type=Path, help="a folder of upright scans; without it, forms are rendered")
    add("--lines", type=Path, help="a folder with labels.csv files of text lines; without it, lines are rendered")
    add("--ocr-seconds", type=float, default=75, help="the length of an OCR run (75)")
    add("--vit-seconds", type=float, default=40, help="the length of a ViT run (40)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--only", nargs="+", choices=TASKS, default=list(TASKS))
    options = arguments.parse_args()
    options.pages = pages_or_forms(options.pages, options.work, options.forms)
    options.lines = options.lines or text_lines(options.work / f"lines_{options.forms}", options.forms)
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        for name in options.only:
            compare_ways(name, pool, options)


if __name__ == "__main__":
    main()
