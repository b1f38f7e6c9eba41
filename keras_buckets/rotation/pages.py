"""The user's upright pages, divided into those to train on and those to test on."""

from pathlib import Path

import pandas as pd

import keras_buckets as kb


def split_pages(folder: Path, *, validate: bool, on_error: str = "raise") -> tuple[pd.DataFrame, pd.DataFrame]:
    """The pages to train on and those held out. With `validate`, both come from the training pages."""
    listed = folder / "pages.csv"
    pages = kb.build_index(folder, labels=listed if listed.exists() else None, on_error=on_error)
    if on_error == "skip":  # Damaged pixels show only when the pages are decoded.
        pages = kb.ImageDataset(pages, label_mode=None, color_mode="grayscale", max_side=64, on_error="skip").table
    if (column := {str(name).strip().lower(): name for name in pages.columns}.get("split")) is None:
        training, held_out = kb.split_index(pages, test_size=0.2)
    elif set(sides := pages[column].astype(str).str.strip().str.lower()) == {"train", "test"}:
        training, held_out = pages[sides == "train"], pages[sides == "test"]
    else:
        found = ", ".join(map(repr, pages[column].unique().tolist()[:20]))
        raise kb.InputError(f"The column split in {listed} must hold train and test, and nothing else. It has {found}.")
    return kb.split_index(training, test_size=0.2) if validate else (training, held_out)


def shape_baseline(training: pd.DataFrame, held_out: pd.DataFrame) -> float:
    """The accuracy on turned pages of guessing from whether a page is wider than it is tall."""
    answers = training.groupby(training["width"] > training["height"])["rotation"].agg(lambda each: each.mode()[0])
    return float(((held_out["width"] > held_out["height"]).map(answers) == held_out["rotation"]).mean())
