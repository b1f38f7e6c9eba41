"""A table's columns as checked, plain values. Fields are built from these, so they need no pandas."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import Array, BoolArray, FloatArray, IntArray, first_true, object_column
from keras_buckets.errors import InputError, finite_number
from keras_buckets.index import classes
from keras_buckets.index.annotations.outlines import checked_outlines
from keras_buckets.index.classes import class_numbers, declared_classes, encode, encode_cells
from keras_buckets.index.columns import absolute_names, integers
from keras_buckets.index.scan import Scanned, ScanOptions, scan
from keras_buckets.options import FieldOptions
from keras_buckets.tables.cells import (
    as_list,
    find_column,
    is_empty,
    label_lists,
    noted,
    require_column,
    row_name,
    to_numbers,
)

_PAIRS_TRIED = 8
_NEARLY_ALL, _ENOUGH_ROWS = 0.8, 50


class Columns:
    """`folder` is what relative file names resolve against. `argument` is the option that named a column."""

    def __init__(self, table: pd.DataFrame, folder: str, x_col: Any = "filename", storage_options: Any = None) -> None:
        self._table, self._folder, self._x_col, self._storage = table, folder, x_col, storage_options

    def has(self, name: Any) -> bool:
        return find_column(self._table, name) is not None

    def row_name(self, row: int) -> str:
        return f"{row_name(self._table, row)}, {self._table[self._x_col].iloc[row]}"

    def _one(self, name: Any, argument: str) -> Any:
        if isinstance(name, list | tuple):
            raise InputError('Several columns as y_col need label_mode="raw"; several outputs need a dict.')
        return require_column(self._table, name, argument)

    def _cells(self, name: Any, argument: str = "y_col") -> list[Any]:
        return list(self._table[self._one(name, argument)].tolist())

    def file_names(self, name: Any, argument: str) -> Array:
        return object_column(absolute_names(self._table, self._one(name, argument), self._folder))

    def serves_several_pages(self, names: Array) -> BoolArray:
        """For each row, whether its file among `names` is also that of another page of its image."""
        pages = pd.Series(integers(self._table, "page"))
        if not pages.any():
            return np.zeros(len(pages), bool)
        return np.asarray(pages.groupby([self._table[self._x_col].to_numpy(), names]).transform("nunique") > 1)

    def _outlines_by_row(self, name: Any) -> list[list[Any]]:
        cells, sides = self._cells(name), np.array([integers(self._table, side) for side in ("height", "width")])
        sizes = np.where(integers(self._table, "turn") % 180, sides[::-1], sides).T.tolist()
        for row, cell in enumerate(cells):
            try:
                cells[row] = checked_outlines(cell)
                if not all(map(len, cells[row])):
                    raise ValueError('an object has no outline that can be read. Add one, or use label_mode="boxes"')
                if any(each["size"] != sizes[row] for each in cells[row] if isinstance(each, dict)):
                    raise ValueError("its run lengths are for an image of another size")
            except ValueError as error:
                raise InputError(f"{self.row_name(row)}: the column {name!r} cannot be used: {error}.") from None
        return cells

    def outlines(self, name: Any) -> tuple[IntArray, dict[str, Array]]:
        """How many outlines each row has, and those of all rows end to end."""
        cells = self._outlines_by_row(name)
        return np.array(list(map(len, cells))), {name: object_column([each for cell in cells for each in cell])}

    def crowds(self) -> Array:
        """A list of outlines for each row."""
        return object_column(self._outlines_by_row("crowds") if self.has("crowds") else [[]] * len(self._table))

    def flip_pairs(self, name: Any) -> list[Any]:
        """Each list of pairs that the annotations gave for these keypoints."""
        return noted(self._table, self._one(name, "y_col"), "flip_pairs")

    def weights(self, options: FieldOptions, names: list[Any] | None) -> tuple[Array | None, Array | None]:
        """The weight of each row, and of each of the classes `names`, if the user gave any."""
        of_rows = None if options.weight_col is None else self.amounts(options.weight_col, "weight_col")
        if options.class_weight is not None and names is None:
            problem = "class_weight needs classes: a label_mode that has them, or class_names for masks."
            raise InputError(f"{problem} Otherwise put the weights in a column, as weight_col.")
        of_classes = None if options.class_weight is None else classes.class_weights(options.class_weight, names or [])
        return of_rows, of_classes

    def balance(self, given: Any, y_col: Any) -> tuple[IntArray, FloatArray | None]:
        """A number for each row's value in the column that is to be balanced, and any shares that those are given."""
        name, shares = (y_col, given) if isinstance(given, Mapping) else (given, None)
        if shares and len(shares) == 1 and isinstance(next(iter(shares.values())), Mapping):
            ((name, shares),) = shares.items()
        if isinstance(name, Mapping | None):
            raise InputError("balance needs the column that these shares are of: balance={column: {value: share}}.")
        numbers, names = encode(self._table, self._one(name, "balance"), None)
        present, numbers = np.unique(numbers, return_inverse=True)
        if shares is None:
            return numbers, None
        places = class_numbers(list(shares), names := [names[number] for number in present])
        if None in places or len(places) != len(names) or len(set(places)) != len(names):
            raise InputError(f"balance needs a share for each of {names}, the values of {name!r}, not {list(shares)}.")
        values = np.array([finite_number(f"balance[{key!r}]", share) for key, share in shares.items()])
        if values.min() <= 0:
            raise InputError(f"The shares of balance must be above 0, unlike {values.min()}. Remove those rows.")
        return numbers, values[np.argsort(np.array(places))]

    def amounts(self, name: Any, argument: str) -> Array:
        if (values := self.numbers(name, argument)).ndim != 1:
            raise InputError(f"{argument} must be one column with one number in each row.")
        if (row := first_true(values < 0)) is not None:
            raise InputError(f"row {row}: the {argument.removesuffix('_col')} {values[row]} is negative.")
        return values.astype(np.float32)

    def classes(self, name: Any, class_names: Sequence[Any] | None) -> tuple[IntArray, list[Any]]:
        """Each row's class number, and the classes. A part of a split has those of the whole table."""
        column = self._one(name, "y_col")
        numbers, names = encode(self._table, column, class_names)
        if class_names is None and not declared_classes(self._table, column):
            values = to_numbers(pd.Series(names, dtype=object)).to_numpy(np.float64, na_value=np.nan)
            few = min(max(8 if isinstance(names[0], str) else 2, len(numbers) / 2), _ENOUGH_ROWS)  # Text may be codes.
            measured = np.isfinite(values).all() and (values % 1).any() and len(names) > few
            if measured or len(names) >= _NEARLY_ALL * len(numbers) >= _NEARLY_ALL * _ENOUGH_ROWS:
                problem = f"The {len(numbers):,} rows have {len(names):,} different labels in {name!r}."
                way_out = 'For measurements pass label_mode="raw", and for transcripts "text".'
                raise InputError(f"{problem} {way_out} If they are classes, list them as class_names.")
        return numbers, names

    def refuse_two_labels(self, name: Any, take: Callable[[IntArray], Any]) -> None:
        classes.refuse_two_labels(self._table, self._x_col, self._one(name, "y_col"), take)

    def vectors(self, name: Any) -> Array | None:
        """The column as (rows, classes), if every cell is a list of as many zeros and ones."""
        lists: list[Any] = list(itertools.takewhile(bool, map(as_list, self._cells(name))))
        alike = len(lists) == len(self._table) and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        return np.array(lists, bool) if alike and all(x in (0, 1) for each in lists for x in each) else None

    def class_lists(self, name: Any, class_names: Any, separator: str | None) -> tuple[IntArray, IntArray, list[Any]]:
        """The class numbers of all rows end to end, how many each row has, and the classes."""
        column, cells = self._one(name, "y_col"), self._cells(name)
        declared, items = declared_classes(self._table, column), noted(self._table, column, "items")
        whole = noted(self._table, column, "classes") if class_names is None else []  # The cells before a split.
        try:
            lists = label_lists(cells + whole, separator, declared if class_names is None else class_names)
        except ValueError as error:
            raise InputError(f"The column {name!r} cannot be read as classes: {error}.") from None
        items += [label for labels in lists[len(cells) :] for label in labels]
        counts = np.array([len(labels) for labels in lists[: len(cells)]], np.int64)
        rows, known = np.repeat(np.arange(len(cells)), counts), [declared]
        known += [encode_cells(pd.Series(items, dtype=object), name, None, self.row_name)[1]] if items else []
        labels = pd.Series([label for labels in lists[: len(cells)] for label in labels], dtype=object)
        numbers, names = encode_cells(labels, name, class_names, lambda at: self.row_name(rows.item(at)), known)
        return numbers, counts, names

    def classes_of_objects(self, name: Any, given: list[Any] | None, counts: IntArray) -> tuple[IntArray, list[Any]]:
        """The class numbers of all objects, of which each row has so many, and the classes."""
        if name == "label" and self.has("box_label") and not self._first_list(name):
            name = "box_label"  # The images have a label of their own.
        if name == "label" and not self.has(name):
            if len(given or ()) > 1:
                raise InputError("The table has objects, but no column 'label' of classes. Name it with y_col=.")
            return np.zeros(counts.sum(), np.int64), given or ["object"]
        labels, found, names = self.class_lists(name, given, "\0")  # A cell that is no list is one class.
        if (row := first_true(found != counts)) is not None:
            problem = f"{self.row_name(row)} has {counts[row]} boxes but {found[row]} classes in {name!r}."
            raise InputError(f"{problem} Give a list with one class for each box.")
        return labels, names

    def alphabet(self, name: Any) -> list[str]:
        """The characters of the whole table, if this is a part of a split."""
        return noted(self._table, self._one(name, "y_col"), "characters")

    def _first_list(self, name: Any) -> list[Any]:
        """The first cell with anything in it, if that is a list."""
        cells = self._cells(name) if self.has(name) else []
        return as_list(next((cell for cell in cells if as_list(cell) != []), None)) or []

    def holds_arrays(self, name: Any) -> bool:
        """Whether the first cell with anything in it is a list of lists."""
        return any(np.ndim(part) for part in self._first_list(name))

    def arrays(self, name: Any, shape: tuple[int | None, ...], what: str) -> tuple[FloatArray, IntArray]:
        """The items of all rows end to end, and how many each row has. Each has this `shape`, in which `None` is
        a length on which all must agree. A row with one item need not put it in a list."""
        found = []
        for row, cell in enumerate(self._cells(name)):
            try:
                numeric = isinstance(cell, np.ndarray) and cell.dtype.kind != "O"
                items = np.array(cell if numeric else as_list(cell), np.float64)
                items = items[None] if items.ndim == len(shape) and items.size else items
                fits = not items.size or all(n in (None, m) for n, m in zip(shape, items.shape[1:], strict=True))
            except (ValueError, TypeError):
                fits = False
            if not fits or not np.isfinite(items).all():
                way_out = f"It must hold a list of {what}, of finite numbers and all of one length; or [] for none."
                raise InputError(f"{self.row_name(row)}: the column {name!r} holds {cell!r:.200}. {way_out}")
            shape = items.shape[1:] if items.size else shape
            found.append(items)
        filled = [items for items in found if items.size] or [np.zeros((0, *(side or 0 for side in shape)))]
        return np.concatenate(filled), np.array([len(items) if items.size else 0 for items in found], np.int64)

    def texts(self, name: Any, argument: str) -> list[str]:
        cells = self._cells(name, argument)
        for row, cell in enumerate(cells):
            if not isinstance(cell, str):
                raise InputError(
                    f"{self.row_name(row)}: the column {name!r} holds {cell!r:.200}, not text. To keep cells like 007 "
                    f"and NA as they are written, give build_index or read_index text_cols=[{name!r}], or "
                    "pandas.read_csv dtype=str and keep_default_na=False."
                )
        return cells

    def numbers_or_texts(self, name: Any, argument: str) -> Array:
        """Strings as objects if the column begins with one, and otherwise as `numbers`."""
        cells = self._cells(name, argument)
        is_text = isinstance(next((cell for cell in cells if not is_empty(cell)), None), str)
        return np.array(self.texts(name, argument), dtype=object) if is_text else self.numbers(name, argument)

    def whole_multiple(self, names: list[str]) -> int:
        """Tell how many times as high and wide these files are as their images, from the first few headers."""
        areas = integers(self._table, "height") * integers(self._table, "width")
        found = scan(names[:_PAIRS_TRIED], ScanOptions(storage_options=self._storage), {})
        for file, area in zip(map(found.get, names[:_PAIRS_TRIED]), areas.tolist(), strict=False):
            if isinstance(file, Scanned):
                factor = round((file.pages[0][0] * file.pages[0][1] / area) ** 0.5)
                if file.pages[0][0] * file.pages[0][1] == area * factor**2:
                    return int(factor)
        return 1  # Each file is checked against this when it is read.

    def numbers(self, name: Any, argument: str) -> Array:
        """One or several columns as float32. A single column of integers stays as it is."""
        if isinstance(name, list | tuple):
            return np.column_stack([self.numbers(each, argument) for each in name]).astype(np.float32)
        column = require_column(self._table, name, argument)
        cells = self._table[column]
        values: Array
        if pd.api.types.is_scalar(cells.iloc[0]):
            values = to_numbers(cells).to_numpy()
        else:
            for row, cell in enumerate(cells):
                if np.shape(cell) != np.shape(cells.iloc[0]):
                    raise InputError(f"row {row}: {column!r} holds {cell!r}, which differs in length from row 0.")
            values = np.array(cells.tolist())
            if values.dtype.kind in "US":
                raise InputError(f'The column {column!r} holds lists of text. For classes, pass label_mode="multi".')
        if values.dtype.kind in "iu":
            return values
        values = np.where(pd.isna(values), np.nan, values).astype(np.float32)
        if (bad := first_true(np.any(~np.isfinite(values).reshape(len(values), -1), axis=1))) is not None:
            problem = f"{self.row_name(bad)}: the column {column!r} holds {cells.iloc[bad]!r}, not a finite number."
            raise InputError(f"{problem} Correct or remove the row.")
        return values
