"""Reading the headers of many files."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, NamedTuple

from keras_buckets import files
from keras_buckets.arrays import oriented_size
from keras_buckets.box_formats import BOX_FORMATS
from keras_buckets.checks import one_of, whole_number
from keras_buckets.errors import ImageError, InputError
from keras_buckets.formats.registry import read_headers
from keras_buckets.index.names import NameFinder
from keras_buckets.index.reading import DEFAULT_DPI, check_values
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for

SAME_TIME = 1e-5  # Times that differ by fewer seconds are equal, since a CSV or JSON index may round them.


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
        """The same for an image that has been read already."""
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

        def read() -> Scanned:
            with source.open(name) as file:
                return Scanned(name, *source.stat(name, file), *self.pages(file))

        return source.retrying(read)

    def pages(self, file: IO[bytes]) -> tuple[tuple[tuple[int, int, int], ...], bool]:
        """The `pages` and `stretched` of a `Scanned`."""
        pages = read_headers(file, dpi=self._dpi)
        if not self._apply_exif:
            return tuple((page.height, page.width, 1) for page in pages), False
        shown = tuple([(*oriented_size(page.shown_size, page.orientation), page.orientation) for page in pages])
        return shown, any(page.aspect != 1 for page in pages)
