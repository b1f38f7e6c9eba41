"""What the benchmarks share: their pages, interleaved timing, and Markdown tables."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import keras_buckets as kb
from keras_buckets.options import PixelOptions
from keras_buckets.plan.sizing import sized

sys.path.append(str(Path(__file__).resolve().parent.parent))
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

WORKERS = 2
READS_AHEAD = ("Grain",)  # Contenders that begin the next epoch before it is asked for.


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--work", type=Path, default=Path("work"), help="a folder for prepared files (work)")
    arguments.add_argument("--rounds", type=int, default=9, help="turns that each contender gets (%(default)s)")
    arguments.add_argument("--seconds", type=float, default=0.6, help="the least length of a turn (%(default)s)")
    arguments.add_argument("--forms", type=int, default=800, help="forms to render if no pages are given (%(default)s)")
    return arguments


def pages_or_forms(pages: Path | None, work: Path, forms: int) -> Path:
    from forms import render_forms

    return pages or render_forms(work / f"forms_{forms}", forms)[0].parent


def linked(names: Sequence[str], count: int, folder: Path) -> list[str]:
    """`count` files in `folder` that are hard links to `names`, in turn."""
    links = []
    for number in range(count):
        source = names[number % len(names)]
        link = f"{folder}/{number // 1000:03}/{number:06}{os.path.splitext(source)[1]}"
        if number % 1000 == 0:
            os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.exists(link) and not os.path.samefile(source, link):
            os.unlink(link)
        if not os.path.exists(link):
            os.link(source, link)
        links.append(os.path.abspath(link))
    return links


def reduced(pages: Path, work: Path, suffix: str) -> pd.DataFrame:
    """The pages in grey, at most 900 pixels long, saved with Pillow's defaults as `suffix`."""
    from PIL import Image

    table, folder = kb.build_index(pages), work / f"{pages.name}_900{suffix.replace('.', '_')}"
    names = [folder / f"{row:05}{suffix}" for row in range(len(table))]
    if not all(name.exists() for name in names):
        folder.mkdir(parents=True, exist_ok=True)
        dataset = kb.ImageDataset(table, label_mode=None, color_mode="grayscale", max_side=900, verify=False)
        for row, name in enumerate(names):
            Image.fromarray(dataset[row][:, :, 0]).save(name)
    return kb.build_index(names)


def shrunk_sizes(table: pd.DataFrame, max_side: int) -> np.ndarray:
    """Each image's (height, width) after `max_side`."""
    return sized(table[["height", "width"]].to_numpy(), PixelOptions(max_side=max_side))


def race(
    contenders: dict[str, Callable[[], int]], rounds: int, *, seconds: float = 0.6, patience: float = 2
) -> dict[str, list[float]]:
    """Items a second in each round. After a warm-up the contenders take turns, in rotating order.

    One that needs over `patience` seconds for a single run sits out three rounds in four.
    """

    def turn(name: str, seconds: float) -> tuple[float, int]:
        for _ in range(
            min(round(25 * seconds), 15)
        ):  # Whatever the last one reads ahead must not run in this one's time.
            if psutil.cpu_percent(0.1) < 25:
                break
        if any(word in name for word in READS_AHEAD):  # It has filled its queue while the others were timed.
            contenders[name]()
        start, runs = time.perf_counter(), []
        while not runs or time.perf_counter() - start < seconds:
            runs.append(contenders[name]())
        taken = time.perf_counter() - start
        return sum(runs) / taken, runs[0]

    names = list(contenders)
    warm = {name: turn(name, 3 * seconds) for name in names}
    if len({items for _, items in warm.values()}) != 1:
        raise SystemExit(f"The contenders did unequal work: {warm}")
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if number % 4 == 0 or warm[name][1] / rates[name][-1] <= patience:
                rates[name].append(turn(name, seconds)[0])
    return rates


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def show_race(title: str, rates: dict[str, list[float]], baseline: str, unit: str = "images/s") -> dict[str, float]:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    rows = [
        (
            name,
            _rounded(medians[name]),
            f"{_rounded(min(each))} to {_rounded(max(each))}",
            f"{medians[name] / medians[baseline]:.2f}",
        )
        for name, each in rates.items()
    ]
    show(title, ["", unit, "range", f"times {baseline}"], rows)
    return medians
