"""Reading text lines with CTC, for the same time however the lines are batched."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import common  # noqa: F401  (it makes the scripts importable)
import keras
import numpy as np
import pandas as pd
import torch
from timed_training import Curve, Run, fit_for
from train_ocr import HEIGHT, STRIDE, build_model, edit_distance

import keras_buckets as kb

TITLE, SCORE, HIGHER_IS_BETTER = "Text lines of unseen books, at equal time", "characters wrong", False
SHAPES, WIDEST, SQUASHED = WAYS = "8 shapes", "padded to the batch's widest", "squashed to one width"
SHORTER = {SHAPES: 2 / 3}  # This way also runs for a share of the time.
RATES = (2e-3, 5e-3)


def settings(way: str) -> list[dict[str, Any]]:
    """Squashing has a width to choose, as a multiple of the mean width, where the others choose their batch size."""
    others = [{"batch": 4, "width": 1}, {"batch": 4, "width": 1.5}] if way == SQUASHED else [{"batch": 4}, {"batch": 8}]
    return [{"rate": rate, **other} for rate in RATES for other in others]


@functools.cache
def tables(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Lines for training, validation and testing. Each collection gives about a fifth of its books to the last two."""
    parts = []
    for listed in sorted(folder.rglob("labels.csv")):
        lines = kb.build_index(listed, text_cols=["text"])
        lines["book"] = [Path(name).relative_to(listed.parent.absolute()).parts[0] for name in lines["filename"]]
        rest, test = kb.split_index(lines, test_size=0.2, group="book")
        parts.append((*kb.split_index(rest, test_size=0.25, group="book"), test))
    training, validation, test = (pd.concat(each, ignore_index=True) for each in zip(*parts, strict=True))
    return training, validation, test


def cut_to_the_widest(x: np.ndarray, y: np.ndarray, info: Any) -> tuple[np.ndarray, np.ndarray]:
    widest = (info.original_size[:, 1] * info.scale[:, 0]).max()
    return x[:, :, : STRIDE * int(np.ceil(widest / STRIDE))], y


def batching(run: Run, lines: pd.DataFrame) -> dict[str, Any]:
    widths = lines["width"] * HEIGHT / lines["height"]
    if run.way == SHAPES:
        return {"max_shapes": 8, "map_batch": None}
    if run.way == WIDEST:
        return {"shapes": [(HEIGHT, STRIDE * int(widths.max() / STRIDE + 1))], "map_batch": cut_to_the_widest}
    width = STRIDE * round(run.get("width") * widths.mean() / STRIDE)
    return {"shapes": [(HEIGHT, width)], "shape_mode": "resize", "map_batch": None}


def ctc(codes: Any, logits: Any) -> Any:
    """A line with more characters than steps teaches nothing, where `keras.losses.CTC` would ruin the weights."""
    steps = torch.full((len(logits),), logits.shape[1])
    scores, codes = logits.log_softmax(-1).transpose(0, 1), codes.long()
    return torch.nn.functional.ctc_loss(scores, codes, steps, (codes > 0).sum(1), reduction="none", zero_infinity=True)


def error_rate(model: keras.Model, seq: kb.BucketSequence) -> float:
    texts = seq.table["text"]
    wrong = sum(
        sum(map(edit_distance, seq.decode_text(model.predict_on_batch(seq[index][0])), texts.iloc[seq.rows(index)]))
        for index in range(len(seq))
    )
    return float(wrong / texts.str.len().sum())


def train(run: Run, options: Namespace) -> Curve:
    training, validation, test = tables(options.lines)
    lines = pd.concat([training, validation, test])
    how = batching(run, lines)
    seq = kb.BucketSequence(
        training if run.validate else pd.concat([training, validation], ignore_index=True),
        y_col="text",
        label_mode="text",
        height=HEIGHT,
        multiple_of=STRIDE,
        align="top_left",
        pad_value=255,
        color_mode="grayscale",
        batch_size=run.get("batch"),
        workers=0,
        seed=run.seed,
        **how,
    )
    model = build_model(len(seq.class_names))
    model.compile(keras.optimizers.Adam(global_clipnorm=5), ctc)
    with seq, seq.like(validation if run.validate else test, map_batch=how["map_batch"], cache="1GB") as unseen:
        return fit_for(run.share * options.ocr_seconds, model, seq, run, lambda: error_rate(model, unseen))
