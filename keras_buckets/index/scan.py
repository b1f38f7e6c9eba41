"""Reading the headers of many files, and noting in an index with which `exif` and `dpi` that was done."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from keras_buckets import files
from keras_buckets.arrays import oriented_size
from keras_buckets.box_formats import BOX_FORMATS
from keras_buckets.errors import ImageError, InputError, finite_number, one_of, whole_number
from keras_buckets.formats.registry import read_headers
from keras_buckets.index.names import NameFinder
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_DPI = 200
COLUMNS = {"exif": "exif_mode", "dpi": "pdf_dpi"}
DEFAULTS: dict[str, Any] = {"exif": "apply", "dpi": DEFAULT_DPI}
MIXED = "mixed"  # The table joins indexes that were read in different ways.
SAME_TIME = 1e-5  # Times that differ by fewer seconds are equal, since a CSV or JSON index may round them.


def check_values(exif: str, dpi: float) -> None:
    one_of("exif", exif, ("apply", "ignore"))
    if finite_number("dpi", dpi) <= 0:
        raise InputError(f"dpi must be above 0, not {dpi!r}.")


def record_reading(table: "pd.DataFrame", *, exif: str, dpi: float) -> None:
    for name, value in (("exif", exif), ("dpi", float(dpi))):
        if value != DEFAULTS[name]:
            table[COLUMNS[name]] = value
        elif COLUMNS[name] in table.columns:
            del table[COLUMNS[name]]


def reading_of(table: "pd.DataFrame", x_col: Any = "filename") -> dict[str, Any]:
    found = {}
    for name, column in COLUMNS.items():
        if column in table.columns:
            cells = table[column].astype(object).where(table[column].notna() & (table[column] != ""), DEFAULTS[name])
            if name == "dpi" and cells.nunique() > 1:
                cells = cells[_are_pdf(table, x_col)]
            if values := cells.unique().tolist():
                found[name] = values[0] if len(values) == 1 else MIXED
    return found


def chosen_reading(recorded: dict[str, Any], **given: Any) -> dict[str, Any]:
    """The `exif` and `dpi` for further files: those that are `given`, or else the `recorded` ones, or the defaults."""
    chosen = DEFAULTS | recorded | {name: value for name, value in given.items() if value is not None}
    for name, value in chosen.items():
        if value == MIXED:
            raise InputError(f"The index's files were not all read with one {name}. Pass the {name} for new files.")
    check_values(**chosen)
    return chosen


def check_reading(table: "pd.DataFrame", x_col: Any, *, exif: Any, dpi: Any) -> None:
    """Refuse an index whose images look otherwise than `exif` and `dpi` would give them."""
    recorded = DEFAULTS | reading_of(table, x_col)
    turned = "orientation" in table.columns and bool((table["orientation"] > 1).any())
    for name, wanted in (("exif", exif), ("dpi", dpi)):
        if wanted not in (None, MIXED, recorded[name]) and (turned if name == "exif" else any(_are_pdf(table, x_col))):
            problem = f"The index was not built with {name}={wanted!r}, so its images differ from those expected."
            raise InputError(f"{problem} Build it with that {name}, or pass {name}={recorded[name]!r} here.")


def _are_pdf(table: "pd.DataFrame", x_col: Any) -> list[bool]:
    return [files.suffix(name) == ".pdf" for name in table[x_col].tolist()]


@dataclass(frozen=True)
class ScanOptions:
    """How files become rows. An unreadable file is left out without a word if `ignore_error` says that the caller will
    report it. With `keep_rows`, one that is skipped keeps its row, so that positions stay those of the user's table."""

    on_error: str = "raise"
    exif: str = "apply"
    dpi: float = DEFAULT_DPI
    workers: int | None = None
    storage_options: files.StorageOptions = None
    encoding: str | None = None
    bounding_box_format: str | None = None
    keep_rows: bool = False
    ignore_error: Callable[[str, Exception], bool] | None = None

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("raise", "skip"))
        check_values(self.exif, self.dpi)
        one_of("bounding_box_format", self.bounding_box_format, (*BOX_FORMATS, None))
        try:
            " ".encode(self.encoding or "ascii")
        except (LookupError, TypeError):
            raise InputError(f'encoding must be a name such as "cp1250" or "gbk", not {self.encoding!r}.') from None
        if self.workers is not None:
            whole_number("workers", self.workers, minimum=0)


class Scanned(NamedTuple):
    """A file, with each page's displayed (height, width, orientation). A fax may be displayed `stretched`."""

    name: str
    size: int
    mtime: float
    pages: tuple[tuple[int, int, int], ...]
    stretched: bool = False


Scans = dict[str, Scanned | Exception]  # What each file's header says, or why it cannot be read.
Known = Mapping[str, Scanned]  # The files of an earlier index.


def scan(names: list[str], options: ScanOptions, known: Known) -> Scans:
    """A `known` file is opened only if it changed."""
    distinct = list(dict.fromkeys(names))
    results = map_files(Scanner(options, known).scan_or_fault, distinct, "Reading sizes", workers=options.workers)
    return dict(zip(distinct, results, strict=True))


class Scanner:
    """Reads headers. A fault is returned and not raised, so that all of them can be reported together."""

    def __init__(self, options: ScanOptions, known: Known) -> None:
        self._storage, self._dpi, self._known = options.storage_options, options.dpi, known
        self._apply_exif = options.exif == "apply"
        self._finder = NameFinder(options.storage_options)

    def scan_or_fault(self, name: str) -> Scanned | Exception:
        """The result bears the name of the file that was found; see `names.py`."""
        try:
            try:
                return self._scan(name)
            except FileNotFoundError:
                if (found := self._finder.find(name)) == name:
                    raise
                return self._scan(found)
        except ImportError:
            raise
        except Exception as error:  # Pillow and the object stores raise many kinds.
            return error.with_traceback(None)

    def scan_bytes(self, name: str, data: bytes, mtime: float) -> Scanned | Exception:
        try:
            return Scanned(name, len(data), mtime, *self.pages(io.BytesIO(data)))
        except ImportError:
            raise
        except Exception as error:
            return ImageError(files.reason(error))  # A new error, since the old one's frames hold the data.

    def _scan(self, name: str) -> Scanned:
        source = source_for(name, self._storage)
        if (before := self._known.get(name)) is not None:
            size, mtime = source.stat(name)
            if before.size == size and abs(before.mtime - mtime) < SAME_TIME:
                return before
        with source.open(name) as file:
            return Scanned(name, *source.stat(name, file), *self.pages(file))

    def pages(self, file: IO[bytes]) -> tuple[tuple[tuple[int, int, int], ...], bool]:
        pages = read_headers(file, dpi=self._dpi)
        if not self._apply_exif:
            return tuple((page.height, page.width, 1) for page in pages), False
        shown = tuple([(*oriented_size(page.shown_size, page.orientation), page.orientation) for page in pages])
        return shown, any(page.aspect != 1 for page in pages)
