"""The files under a folder, in the same order on every system."""

import os
import unicodedata
from collections.abc import Iterable

from keras_buckets import files
from keras_buckets.sources import storage_for

_COMPANION_NAMES = frozenset({"license", "licence", "readme", "copying", "notice"})
_COMPANION_SUFFIXES = frozenset(
    """
    .csv .html .json .jsonl .keras .lock .md .pack .parquet .partial .pkl .py .tsv .txt .xlsx .xml .yaml .yml
    """.split()
)


def is_companion(name: str) -> bool:
    """Tell whether such a file usually lies beside images, so that it can be skipped without a warning."""
    return files.suffix(name) in _COMPANION_SUFFIXES or os.path.basename(name).lower() in _COMPANION_NAMES


def walk(folder: str, options: files.StorageOptions) -> list[str]:
    """The names, relative and with forward slashes, of all files but hidden ones and system litter."""
    return in_order(storage_for(folder, options).names(folder))


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: unicodedata.normalize("NFC", name))
