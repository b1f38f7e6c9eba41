"""`keras-buckets rotation train` and `keras-buckets rotation fix`."""

import ctypes
import os
import platform
import sys
import time
from argparse import Namespace
from typing import Any

import pandas as pd

import keras_buckets as kb
from keras_buckets.cli.common import Result
from keras_buckets.errors import InputError, listing, printable, shortened, whole_number
from keras_buckets.index.split import ANGLES
from keras_buckets.rotation import THRESHOLD, report
from keras_buckets.rotation.folder import Fixer
from keras_buckets.rotation.judge import ACTIONS, FAILED, TURNED, UNSURE, Judge, as_table, shape_baseline, split_pages
from keras_buckets.rotation.scoring import Weights

_MALLOC_MIB = {-1: 512, -2: 64, -3: 32}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD of glibc's malloc.h.


def rotation(options: Namespace) -> Result:
    # TensorFlow uses its faster convolutions by itself only on recent processors, but older ones gain from them too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # By default glibc returns every large array to the kernel, and the next page has to fault it in again.
    for setting, size in _MALLOC_MIB.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(setting, size * 2**20)
    return _train(options) if options.step == "train" else _fix(options)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _check_training_options(options: Namespace) -> None:
    """Training takes minutes, so whatever can be refused is refused before it."""
    if options.out.suffix != ".keras" or options.out.is_dir():
        raise InputError(f"--out must be a file that ends in .keras, not {options.out}.")
    for name, least in {"crop_epochs": 0, "max_side": 1, "seed": 0}.items():
        if getattr(options, name) is not None:
            whole_number(f"--{name.replace('_', '-')}", getattr(options, name), minimum=least)
    if options.pages is not None and options.work.resolve().is_relative_to(options.pages.resolve()):
        raise InputError(f"--work {options.work} lies in --pages, where its files would count as pages. Move it.")
    options.out.parent.mkdir(parents=True, exist_ok=True)


def _train(options: Namespace) -> Result:
    start = time.perf_counter()
    _check_training_options(options)
    from keras_buckets.rotation.train import Recipe, save, trained_weights  # It starts Keras, which takes seconds.

    if options.pages is None:
        save(Weights.read(), options.out)
        return Result(f"saved the included model as {options.out}", {"output": str(options.out)})
    training, held_out = split_pages(options.pages, validate=options.validate, on_error=options.on_error)
    test = kb.add_rotations(held_out)
    recipe = Recipe(options.work, options.max_side or Recipe.max_side, options.crop_epochs, options.seed)
    save(trained_weights(training, recipe, _say), options.out)
    result = as_table(zip(test["filename"], Judge(options.out, THRESHOLD).verdicts(test), strict=True))
    result["rotation"] = test["rotation"].to_numpy()
    right, sure = result["angle"] == result["rotation"], result["confidence"] >= THRESHOLD
    values: dict[str, Any] = {"output": str(options.out), "accuracy": float(right.mean())}
    values["shape_baseline"] = shape_baseline(kb.add_rotations(training), test)
    values |= {"sure": float(sure.mean()), "sure_and_wrong": int((sure & ~right).sum())}
    lines = [
        f"{len(training)} pages to train on and {len(held_out)} held out, each at four angles",
        str(pd.crosstab(result["rotation"], result["angle"]).reindex(columns=ANGLES, fill_value=0)),
        f"shape-only baseline: {values['shape_baseline']:.1%}",
        f"{'validation' if options.validate else 'test'} accuracy: {right.mean():.1%}",
        f"{sure.mean():.1%} of the answers reach a confidence of {THRESHOLD}, and {values['sure_and_wrong']} are wrong",
        f"saved {options.out}, after {time.perf_counter() - start:.0f} s",
    ]
    return Result("\n".join(lines), values)


def _line_for_each_file(table: pd.DataFrame) -> list[str]:
    words: dict[Any, list[str]] = {}
    for page in table.itertuples():
        confidence = "" if page.action == FAILED else f" ({page.confidence:.2f})"
        verdict: Any = page.angle if page.action == TURNED else page.action
        words.setdefault(page.filename, []).append(f"{verdict}{confidence}")
    return [f"{name}: {', '.join(each)}" for name, each in words.items()]


def _fix(options: Namespace) -> Result:
    table = Fixer(Judge(options.model, options.threshold), options.source, options.out, dry_run=options.dry_run).run()
    failed = table[table["action"] == FAILED].drop_duplicates("filename")
    for name, error in zip(failed["filename"], failed["error"], strict=True):
        _say(shortened(f"error: {name} was not fixed: {error}"))
    unsure = table.loc[table["action"] == UNSURE, "filename"].unique().tolist()
    lines = []
    if options.list or options.dry_run:
        lines = _line_for_each_file(table)
    elif unsure:
        lines = [f"The model is unsure of pages in these files, so those pages were not turned:{listing(unsure)}"]
    if not options.dry_run:
        lines.append(f"The reports are {options.out / report.TABLE} and {options.out / report.SHEET}.")
    counts = {action: int((table["action"] == action).sum()) for action in ACTIONS}
    return Result("\n".join([*lines, report.summary(table, dry_run=options.dry_run)]), counts, int(len(failed) > 0))
