"""Asking a model how far pages are turned, and the upright pages on which it is trained and tested."""

import contextlib
import functools
import warnings
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import pandas as pd
import xxhash
from threadpoolctl import threadpool_limits

import keras_buckets as kb
from keras_buckets import files
from keras_buckets.index.build import build
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.split import ANGLES
from keras_buckets.machine import available_cores
from keras_buckets.rotation.scoring import MAX_SIDE, SHIPPED, TURNS, Scorer, Weights

ACTIONS = TURNED, UPRIGHT, UNSURE, BLANK, FAILED = "turned", "upright", "unsure", "blank", "failed"
UNCALIBRATED = "the model was never calibrated"
Result = TypeVar("Result")
# A page is blank if, at this size and without its margins, so few pixels differ so much from its paper.
_BLANK_SIDE, _MARGIN, _SPECKS, _FAINTEST_MARK = 800, 0.04, 1e-4, 20


class Verdict(NamedTuple):
    """What became of a page. `angle` is how far the model finds it turned anticlockwise."""

    page: int | None
    action: str
    angle: int | None = None
    confidence: float | None = None
    error: str = ""
    note: str = ""


def as_table(verdicts: Iterable[tuple[str, Verdict]]) -> pd.DataFrame:
    rows = [(name, *each) for name, each in verdicts]
    table = pd.DataFrame(rows, columns=["filename", *Verdict._fields], dtype=object)
    return table.astype({"page": "Int64", "angle": "Int64", "confidence": float})


def for_each_page(pages: pd.DataFrame, work: Callable[[int, np.ndarray], Result], **options: Any) -> list[Result | str]:
    """Call `work` in threads with the number and the pixels of each row. An unreadable row gives the reason instead."""
    images, options = None, {"label_mode": None, "verify": False, **options}
    with contextlib.suppress(kb.InputError):  # If some kind of page is refused, each is read by itself.
        images = None if pages.empty else kb.ImageDataset(pages, **options)

    def one(row: int) -> Result | str:
        try:
            pixels = images[row] if images else kb.ImageDataset(pages.iloc[[row]], **options)[0]
        except kb.InputError as error:
            return str(error.__cause__ or error)
        return work(row, pixels) if pixels.dtype == np.uint8 else "it is an array of numbers, and no picture"

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(available_cores()) as threads:
        return list(threads.map(one, range(len(pages))))


def _is_blank(page: np.ndarray) -> bool:
    size = np.ceil(np.array(page.shape[1::-1]) * min(_BLANK_SIDE / max(page.shape), 1)).astype(int)
    left, top = (size * _MARGIN).astype(int)
    inner = cv2.resize(page, size.tolist(), interpolation=cv2.INTER_AREA)[top : size[1] - top, left : size[0] - left]
    return bool(np.mean(np.abs(inner - np.median(inner)) > _FAINTEST_MARK) <= _SPECKS)


class Judge:
    """A model and a threshold. Keras is started only for a model whose file lacks the package's plain weights."""

    def __init__(self, model: files.PathLike | None, threshold: float) -> None:
        if not 0 <= threshold <= 1:
            raise kb.InputError(f"The threshold is a confidence from 0 to 1, not {threshold}.")
        self._path, self._threshold = SHIPPED if model is None else Path(model), threshold
        self._config = self._path.with_suffix(".buckets.json")
        weights = Weights.read() if model is None else self._own_weights()
        self._scorer, self._max_side = weights and Scorer(weights), weights.max_side if weights else MAX_SIDE
        settings = b"" if model is None else self._config.read_bytes()
        self.stamp = f"{xxhash.xxh3_64_hexdigest(self._path.read_bytes() + settings)} {threshold}"

    def _own_weights(self) -> Weights | None:
        for kind, path in (("model", self._path), ("config", self._config)):
            if not path.is_file():
                raise kb.InputError(f"There is no {kind} {path}. `keras-buckets rotation train` writes both files.")
        classes = kb.Preprocessor(self._config).class_names
        if not isinstance(classes, list) or not set(classes) <= set(ANGLES):
            raise kb.InputError(f"The classes in {self._config} are {classes}, not the angles 0, 90, 180 and 270.")
        with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(self._path) as archive:
            return Weights.read(archive.open(SHIPPED.name))
        return None

    @functools.cached_property
    def _model(self) -> Any:
        from keras_buckets.layers import load_model

        return load_model(self._path)

    def _keras_answers(self, pages: pd.DataFrame) -> tuple[list[tuple[Any, Any]], str]:
        """Each page's angle and confidence, and a note on the model. Calibration ends a model with one factor."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kb.BucketsWarning)  # Unreadable pages are reported in their verdicts.
            with kb.BucketSequence.from_config(self._config, pages, on_error="skip") as seq:
                result = seq.predict_table(self._model)
        if (result["predicted"].notna() & result["confidence"].isna()).any():
            raise kb.InputError(f"{self._path} gives no confidence. Let its last layer be a softmax or a plain Dense.")
        last = self._model.layers[-1].get_weights()
        calibrated = len(last) == 1 and np.array_equal(last[0], last[0].flat[0] * np.eye(TURNS))
        return list(zip(result["predicted"], result["confidence"], strict=True)), "" if calibrated else UNCALIBRATED

    def verdicts(self, pages: pd.DataFrame) -> list[Verdict]:
        numbers = pages["page"].tolist() if "page" in pages.columns else [0] * len(pages)
        answers, note = ([], "") if self._scorer or pages.empty else self._keras_answers(pages)

        def verdict(row: int, pixels: np.ndarray) -> Verdict:
            angle, confidence = self._scorer.answer(pixels[:, :, 0]) if self._scorer else answers[row]
            if pd.isna(confidence):
                return Verdict(numbers[row], FAILED, error="the model gave no answer for it")
            action = TURNED if angle else UPRIGHT
            if confidence < self._threshold:
                action = BLANK if _is_blank(pixels) else UNSURE
            return Verdict(numbers[row], action, int(angle), round(float(confidence), 4), note=note)

        found = for_each_page(pages, verdict, color_mode="grayscale", max_side=self._max_side)
        return [Verdict(numbers[row], FAILED, error=it) if isinstance(it, str) else it for row, it in enumerate(found)]

    def table(self, source: Any) -> pd.DataFrame:
        """The verdicts on whatever `build_index` takes. Files whose headers cannot be read come last."""
        unreadable: list[tuple[str, Verdict]] = []

        def note(name: str, error: Exception) -> bool:
            unreadable.append((name, Verdict(None, FAILED, error=files.reason(error))))
            return True

        pages = build(source, None, ScanOptions(ignore_error=note), batch_size=None)
        return as_table([*zip(pages["filename"], self.verdicts(pages), strict=True), *unreadable])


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
