"""Patch packing: how full the rows are, how long planning takes, and where packing beats padding each image.

    python scripts/benchmarks/packing.py [--sizes CSV] [--only plan steps]

The CSV has the columns width, height and count. Without it, sizes are drawn at random. "steps" times the training
step of a small transformer on JAX, and weighs it by the share of real tokens. Padding each image is packing with one
image in a row, which is then as long as the largest image.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import parser, race, show

import keras_buckets as kb

PATCH, TOKENS_PER_STEP = 16, 4096


def table_of(sizes: Path | None, rows: int) -> pd.DataFrame:
    """An index whose files are never opened."""
    rng = np.random.default_rng(0)
    if sizes is None:
        drawn = rng.integers(100, 600, (rows, 2))
    else:
        counted = pd.read_csv(sizes)
        drawn = rng.permutation(
            np.resize(np.repeat(counted[["height", "width"]].to_numpy(), counted["count"], 0), (rows, 2))
        )
    return pd.DataFrame({"filename": "/none.png", "height": drawn[:, 0], "width": drawn[:, 1], "wxh": ""})


def tokens_of(table: pd.DataFrame, max_side: int, **options: Any) -> kb.BucketLoader:
    return kb.BucketLoader(table, label_mode=None, max_side=max_side, patch_size=PATCH, **options)


def planning(sizes: Path | None, rows: int) -> None:
    table, found = table_of(sizes, rows), []
    for tokens, most in ((576, 1), (1024, None), (4096, None)):
        start = time.perf_counter()
        loader = tokens_of(table, 384, tokens_per_row=tokens, images_per_row=most)
        planned = time.perf_counter()
        loader.rows(0)
        times = f"{planned - start:.1f}", f"{time.perf_counter() - planned:.2f}"
        found.append((tokens, loader.summary().images_per_row, f"{loader.summary().fill:.1%}", *times))
    header = ["tokens in a row", "most images in a row", "real tokens", "construction, s", "each epoch, s"]
    show(f"{rows:,} images at max_side=384, in patches of {PATCH}", header, found)


def training_step(tokens: int, slots: int, width: int) -> Callable[[], int]:
    """A step costs the same whatever the tokens hold. Two layers stand for any depth, as the ratios do not change."""
    import keras

    shapes = {"patches": (tokens, 3 * PATCH**2), "positions": (tokens, 2), "segments": (tokens,)}
    x = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    features = keras.layers.Dense(width)(x["patches"]) + kb.layers.GridPositions(width)(x["positions"])
    mask = kb.layers.SegmentAttentionMask()(x["segments"])
    for _ in range(2):
        normed = keras.layers.LayerNormalization()(features)
        features += keras.layers.MultiHeadAttention(width // 64, 64)(normed, normed, attention_mask=mask)
        features += keras.layers.Dense(width)(
            keras.layers.Dense(4 * width, "gelu")(keras.layers.LayerNormalization()(features))
        )
    model = keras.Model(x, keras.layers.Dense(1)(kb.layers.SegmentPooling(slots)([features, x["segments"]])))
    model.compile("sgd", "mse")
    rows = max(TOKENS_PER_STEP // tokens, 1)
    batch = {name: np.ones((rows, *shape), np.float32) for name, shape in shapes.items()}, np.zeros((rows, slots, 1))
    return lambda: model.train_on_batch(*batch) is not None


def steps(sizes: Path | None, max_side: int, widths: list[int], rounds: int, seconds: float) -> None:
    table, longest = table_of(sizes, 20_000), (max_side // PATCH) ** 2
    layouts = {
        "each image padded": (longest, 1),
        **{f"rows of {n * longest}": (n * longest, None) for n in (1, 2, 4, 8)},
    }
    figures = {
        name: tokens_of(table, max_side, tokens_per_row=tokens, images_per_row=most, batch_size=1).summary()
        for name, (tokens, most) in layouts.items()
    }
    columns = [list(layouts), [f"{each.fill:.0%}" for each in figures.values()]]
    for width in widths:
        contenders = {name: training_step(layouts[name][0], figures[name].images_per_row, width) for name in layouts}
        rates = race(contenders, rounds, seconds=seconds, patience=np.inf)
        real = [
            np.median(rates[name]) * max(TOKENS_PER_STEP // tokens, 1) * tokens * figures[name].fill
            for name, (tokens, _) in layouts.items()
        ]
        columns.append([f"{each / real[0]:.2f}" for each in real])
    header = ["", "real tokens", *(f"width {width}" for width in widths)]
    show(
        f"Images a second at max_side={max_side}, times those of padding each image", header, zip(*columns, strict=True)
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--sizes", type=Path, help="a CSV of width, height and count")
    arguments.add_argument("--rows", type=int, default=1_000_000, help="images to plan (%(default)s)")
    arguments.add_argument("--max-side", type=int, default=256, help="for the steps (%(default)s)")
    arguments.add_argument("--widths", type=int, nargs="+", default=[192, 768], help="of the transformer (192 768)")
    arguments.add_argument("--only", nargs="+", choices=["plan", "steps"], default=["plan", "steps"])
    options = arguments.parse_args()
    os.environ["KERAS_BACKEND"] = "jax"
    if "plan" in options.only:
        planning(options.sizes, options.rows)
    if "steps" in options.only:
        steps(options.sizes, options.max_side, options.widths, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
