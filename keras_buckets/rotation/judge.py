"""Asking a saved model how far pages are turned."""

import functools
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

import keras_buckets as kb
from keras_buckets.index.derive import ANGLES
from keras_buckets.rotation.journal import FAILED, TURNED, UNSURE, UPRIGHT, Verdict


class Judge:
    """A model, its config and a threshold. The model is loaded only when there is a page to judge."""

    def __init__(self, model: Path, threshold: float) -> None:
        self._path, self._config, self._threshold = model, model.with_suffix(".buckets.json"), threshold
        if not 0 <= threshold <= 1:
            raise kb.InputError(f"--threshold is a confidence from 0 to 1, not {threshold}.")
        for kind, path in (("model", model), ("config", self._config)):
            if not path.is_file():
                raise kb.InputError(f"There is no {kind} {path}. `keras-buckets rotation train` writes both files.")
        classes = kb.Preprocessor(self._config).class_names
        if not isinstance(classes, list) or not set(classes) <= set(ANGLES):
            raise kb.InputError(f"The classes in {self._config} are {classes}, not the angles 0, 90, 180 and 270.")
        self.stamp = f"{xxhash.xxh3_64_hexdigest(model.read_bytes() + self._config.read_bytes())} {threshold}"

    @functools.cached_property
    def _model(self) -> Any:
        from keras_buckets.saved_model import load_model

        return load_model(self._path)

    def verdicts(self, pages: pd.DataFrame) -> list[Verdict]:
        """A verdict for each row of an index."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kb.BucketsWarning)  # Unreadable pages are reported in their verdicts.
            with kb.BucketSequence.from_config(self._config, pages, on_error="skip") as seq:
                result = seq.predict_table(self._model)
        if (result["predicted"].notna() & result["confidence"].isna()).any():
            raise kb.InputError(f"{self._path} gives no confidence. Let its last layer be a softmax or a plain Dense.")
        numbers = pages["page"].tolist() if "page" in pages.columns else [0] * len(pages)
        answers = zip(numbers, result["predicted"], result["confidence"], strict=True)
        return [
            Verdict(page, FAILED, error=self._why_unreadable(pages.iloc[[row]]))
            if pd.isna(confidence)
            else Verdict(page, self._action(angle, confidence), int(angle), round(float(confidence), 4))
            for row, (page, angle, confidence) in enumerate(answers)
        ]

    def _action(self, angle: int, confidence: float) -> str:
        return UNSURE if confidence < self._threshold else TURNED if angle else UPRIGHT

    def _why_unreadable(self, page: pd.DataFrame) -> str:
        try:
            kb.BucketLoader.from_config(self._config, page, workers=0)[0]
        except kb.InputError as error:
            return str(error.__cause__ or error)
        return "the model gave no answer for it"
