"""Labels that the files themselves give: the names of their folders, and captions beside them."""

import contextlib
import os

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, listing
from keras_buckets.index import columns
from keras_buckets.index.measure import report_unreadable
from keras_buckets.index.names import SPLIT, NameFinder
from keras_buckets.index.scan import ScanOptions
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for
from keras_buckets.sources.locations import is_member, location_of, member_of
from keras_buckets.tables.cells import caption

_FORMS_OF_A_LINE = (".bin", ".nrm", ".raw")  # OCR tools put these before the suffix of a line's image.


def with_inferred_labels(table: pd.DataFrame, folder: str | None, way_out: str = "") -> pd.DataFrame:
    """Under a folder the class is the first sub-folder, as in Keras; in a list, the file's own folder.

    In containers it is the first folder in which the images differ, since an archive often wraps all in one.
    Failing that, it is the first in which the containers differ.
    """
    if "label" in table.columns:
        raise InputError("The table has a column 'label' already. Leave out labels=\"inferred\", or rename it.")
    names = table["filename"].tolist()
    if all(map(is_member, names)):
        classes = _first_that_differ([member_of(name) for name in names])
        containers = [files.own_path(location_of(name).container) for name in names]
        if len(set(map(tuple, classes))) == 1 < len(set(containers)):
            lie_apart = len(set(map(os.path.dirname, containers))) > 1
            classes = _first_that_differ(containers) if lie_apart else [[]] * len(names)
    elif folder is not None:
        start = len(files.own_path(files.join(folder, "_"))) - 1
        classes = [files.own_path(name)[start:].split("/")[:-1][:1] for name in names]
    else:
        classes = [(member_of(name) if is_member(name) else files.own_path(name)).split("/")[-2:-1] for name in names]
    if loose := [name for name, each in zip(names, classes, strict=True) if not each]:
        raise InputError(f"There must be a sub-folder for each class, but these lie in none:{listing(loose)}{way_out}")
    labels = [each[0] for each in classes]
    splits = sorted(label for label in set(labels) if SPLIT.fullmatch(label.rstrip("0123456789")))
    if len(splits) > 1 or len(splits) == len(set(labels)):
        raise InputError(f"The folders {splits} are splits of the data, and not classes. Index each by itself.")
    return table.assign(label=columns.text_column(labels, table))


def _first_that_differ(paths: list[str]) -> list[list[str]]:
    folders = [path.split("/")[:-1] for path in paths]
    shared = min(len(os.path.commonprefix(folders)), min(map(len, folders)) - 1)  # noqa: RUF071
    return [each[max(shared, 0) :][:1] for each in folders]


def with_captions(table: pd.DataFrame, options: ScanOptions) -> pd.DataFrame:
    """The column `text`, from the file beside each image. In a container those have been read already."""
    names = table["filename"].tolist()
    loose = list(dict.fromkeys(name for name in names if not is_member(name)))
    if "text" in table.columns and len(loose) == len(set(names)):
        raise InputError("The table has a column 'text' already. Leave out labels=\"captions\", or rename it.")
    finder = NameFinder(options.storage_options)

    owners: dict[tuple[str, str], str] = {}

    def read(name: str) -> str | None:
        before, inner, after = files.split_chain(name)
        line, form = os.path.splitext(stem := os.path.splitext(inner)[0])
        stems = [inner, stem, line][: 2 + (form in _FORMS_OF_A_LINE)]
        places = [finder.find(f"{before}{each}{suffix}{after}") for suffix in (".gt.txt", ".txt") for each in stems]
        for beside in [each for each in places if finder.exists(each)] or places:
            with contextlib.suppress(FileNotFoundError):
                text = caption(source_for(beside, options.storage_options).read(beside), beside, options.encoding)
                if (other := owners.setdefault((beside, stem.casefold()), name)) != name:
                    raise InputError(f"{beside} may describe {other} or {name}. Give each its own, as {name}.txt.")
                return text
        return None

    found = dict(zip(loose, map_files(read, loose, "Reading captions", workers=options.workers), strict=True))
    stored = table["text"].tolist() if "text" in table.columns else [None] * len(table)
    texts = [found.get(name, text) for name, text in zip(names, stored, strict=True)]
    missing = [name for name, text in zip(names, texts, strict=True) if not isinstance(text, str)]
    report_unreadable(missing, len(names), options, "cannot be paired with a .txt file", "Add one, even an empty one.")
    return table.assign(text=columns.text_column(texts, table))[[isinstance(text, str) for text in texts]]
