"""Reading the headers of many files."""

import os
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from keras_buckets import files
from keras_buckets.checks import finite_number, one_of, whole_number
from keras_buckets.errors import InputError
from keras_buckets.formats.headers import read_pages

DEFAULT_DPI = 200


@dataclass(frozen=True)
class ScanOptions:
    """How files become rows. An unreadable file is left out if `excuse` says that its caller will report it."""

    on_error: str = "raise"
    exif: str = "apply"
    dpi: float = DEFAULT_DPI
    workers: int | None = None
    storage_options: files.StorageOptions = None
    excuse: Callable[[str, Exception], bool] | None = None

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("raise", "skip"))
        one_of("exif", self.exif, ("apply", "ignore"))
        if finite_number("dpi", self.dpi) <= 0:
            raise InputError(f"dpi must be above 0, not {self.dpi!r}.")
        if self.workers is not None:
            whole_number("workers", self.workers, minimum=0)


class Scanned(NamedTuple):
    """A file, with (height, width, orientation) as displayed for each of its pages."""

    name: str
    size: int
    mtime: float
    pages: tuple[tuple[int, int, int], ...]


def scan(names: list[str], options: ScanOptions, known: Mapping[str, Scanned]) -> list[Scanned | Exception]:
    """What each file's header says, or why it cannot be read. A `known` file is opened only if it changed."""
    return files.map_files(
        lambda name: _scan_leniently(name, options, known), names, "Reading sizes", workers=options.workers
    )


def _scan_leniently(name: str, options: ScanOptions, known: Mapping[str, Scanned]) -> Scanned | Exception:
    try:
        try:
            return _scan(name, options, known)
        except FileNotFoundError:
            for spelling in _other_spellings(name):
                try:
                    return _scan(spelling, options, known)
                except FileNotFoundError:
                    continue
            raise
    except ImportError:
        raise
    except Exception as error:  # Pillow and the object stores raise many kinds.
        return error.with_traceback(None)


def _other_spellings(name: str) -> list[str]:
    """What the name may have been before it passed through a spreadsheet or another system."""
    plain = "/".join(part.strip() for part in name.replace("\\", "/").split("/"))
    if not files.is_url(plain):
        plain = os.path.normpath(plain)
    folder, slash, base = plain.rpartition("/")
    forms = [plain]
    for form in ("NFC", "NFD"):
        forms += [unicodedata.normalize(form, plain), folder + slash + unicodedata.normalize(form, base)]
    return [form for form in dict.fromkeys(forms) if form != name]


def _scan(name: str, options: ScanOptions, known: Mapping[str, Scanned]) -> Scanned:
    size, mtime = files.stat(name, options.storage_options)
    before = known.get(name)
    # The tolerance is for times that have been through a text format.
    if before is not None and before.size == size and abs(before.mtime - mtime) < 1e-5:
        return before

    def read() -> Scanned:
        with files.open_ranges(name, options.storage_options) as file:
            headers = read_pages(file, dpi=options.dpi)
        pages = []
        for height, width, orientation, _, _ in headers:
            orientation = orientation if options.exif == "apply" else 1
            pages.append((width, height, orientation) if orientation > 4 else (height, width, orientation))
        return Scanned(name, size, mtime, tuple(pages))

    return files.retrying(name, read)
