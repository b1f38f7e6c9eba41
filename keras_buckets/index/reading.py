"""The `exif` and `dpi` with which an index's files were read. A column records each, unless it had its default."""

from typing import TYPE_CHECKING, Any

from keras_buckets import files
from keras_buckets.checks import finite_number, one_of
from keras_buckets.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_DPI = 200
COLUMNS = {"exif": "exif_mode", "dpi": "pdf_dpi"}
DEFAULTS: dict[str, Any] = {"exif": "apply", "dpi": DEFAULT_DPI}
MIXED = "mixed"  # The table joins indexes that were read in different ways.


def check_values(exif: str, dpi: float) -> None:
    """Refuse an `exif` or `dpi` that means nothing."""
    one_of("exif", exif, ("apply", "ignore"))
    if finite_number("dpi", dpi) <= 0:
        raise InputError(f"dpi must be above 0, not {dpi!r}.")


def record_reading(table: "pd.DataFrame", *, exif: str, dpi: float) -> None:
    """Note in `table` how its files were read."""
    for name, value in (("exif", exif), ("dpi", float(dpi))):
        if value != DEFAULTS[name]:
            table[COLUMNS[name]] = value
        elif COLUMNS[name] in table.columns:
            del table[COLUMNS[name]]


def reading_of(table: "pd.DataFrame", x_col: Any = "filename") -> dict[str, Any]:
    """The `exif` and `dpi` that the table records."""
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
