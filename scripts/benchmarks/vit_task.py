"""The rotation of whole pages with a small vision transformer, for the same time however the pages are batched."""

from argparse import Namespace
from typing import Any

import keras
import numpy as np
import page_tables
import pandas as pd
from keras import layers
from timed_training import Curve, Run, fit_for

import keras_buckets as kb

TITLE, SCORE, HIGHER_IS_BETTER = "A small ViT on the pages, at equal time", "accuracy", True
PACKED, EACH_PADDED = "packed", "each image padded"
WAYS = PACKED, EACH_PADDED, page_tables.SQUASHED, page_tables.PADDED
SHORTER: dict[str, float] = {}
PATCH, WIDTH, DEPTH, IMAGES_IN_A_STEP = 12, 64, 3, 32


def settings(way: str) -> list[dict[str, Any]]:
    """`side` is the long side of a page, or the side of the square."""
    return [{"rate": rate, "side": side} for rate in (1e-3, 3e-3) for side in (5 * PATCH, 8 * PATCH)]


def build_model(tokens: int, slots: int, *, masked: bool) -> keras.Model:
    """Squares need no attention mask, so they do not pay for one."""
    shapes = {"patches": (tokens, PATCH**2), "positions": (tokens, 2), "segments": (tokens,)}
    x = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    ink = layers.Rescaling(-1 / 255, offset=1)(x["patches"])
    features = layers.LayerNormalization()(layers.Dense(WIDTH)(ink)) + kb.layers.GridPositions(WIDTH)(x["positions"])
    mask = kb.layers.SegmentAttentionMask()(x["segments"]) if masked else None
    for _ in range(DEPTH):
        normed = layers.LayerNormalization()(features)
        features += layers.MultiHeadAttention(2, WIDTH // 2)(normed, normed, attention_mask=mask)
        features += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(features)))
    pooled = kb.layers.SegmentPooling(slots)([layers.LayerNormalization()(features), x["segments"]])
    return keras.Model(x, layers.Dense(4, "softmax")(pooled))


def rows_for(run: Run, pages: pd.DataFrame, common: dict[str, Any]) -> dict[str, int]:
    """Packed rows get the length that is fullest, up to twice the largest image. Longer ones cost too much."""
    tokens = (np.ceil(pages[["height", "width"]] / PATCH)).prod(axis=1)
    largest = (run.get("side") // PATCH) ** 2
    if run.way != PACKED:
        return {"tokens_per_row": largest, "images_per_row": 1, "batch_size": IMAGES_IN_A_STEP}

    def fill(length: int) -> float:
        return kb.BucketLoader(pages, tokens_per_row=length, batch_size=1, **common).summary().fill

    length = max(range(largest, 2 * largest + 1, run.get("side") // PATCH), key=fill)
    return {"tokens_per_row": length, "batch_size": round(IMAGES_IN_A_STEP * tokens.mean() / fill(length) / length)}


def accuracy(model: keras.Model, seq: kb.BucketSequence) -> float:
    result = seq.predict_table(model)
    return float((result["predicted"] == result["rotation"]).mean())


def train(run: Run, options: Namespace) -> Curve:
    fit = page_tables.FITS.get(run.way, page_tables.to_long_side)
    training, held_out = page_tables.tables(options.pages, fit, run.get("side"), validate=run.validate)
    common = {"y_col": "rotation", "color_mode": "grayscale", "patch_size": PATCH, "pad_value": 255, "workers": 0}
    rows = rows_for(run, training, common)
    seq = kb.BucketSequence(training, seed=run.seed, **rows, **common)
    model = build_model(rows["tokens_per_row"], seq.summary().images_per_row, masked=run.way in (PACKED, EACH_PADDED))
    model.compile(keras.optimizers.AdamW(weight_decay=0.05), "sparse_categorical_crossentropy")
    with seq, seq.like(held_out) as unseen:
        return fit_for(options.vit_seconds, model, seq, run, lambda: accuracy(model, unseen))
