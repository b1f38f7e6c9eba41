"""Labels that the files themselves give: the names of their folders, and captions beside them."""

import os

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index import columns
from keras_buckets.index.names import NameFinder
from keras_buckets.index.scan import ScanOptions
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for
from keras_buckets.sources.locations import is_member, member_of
from keras_buckets.tables.cells import caption

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


def with_inferred_labels(table: pd.DataFrame, folder: str | None, way_out: str = "") -> pd.DataFrame:
    """Under a folder the class is the first sub-folder, as in Keras; in a list, the file's own folder.

    In containers it is the first folder in which the images differ, since an archive often wraps all in one.
    """
    if "label" in table.columns:
        raise InputError("The table has a column 'label' already. Leave out labels=\"inferred\", or rename it.")
    names = table["filename"].tolist()
    if all(map(is_member, names)):
        folders = [member_of(name).split("/")[:-1] for name in names]
        shared = min(len(os.path.commonprefix(folders)), min(map(len, folders)) - 1)  # noqa: RUF071
        classes = [each[max(shared, 0) :][:1] for each in folders]
    elif folder is not None:
        start = len(files.own_path(files.join(folder, "_"))) - 1
        classes = [files.own_path(name)[start:].split("/")[:-1][:1] for name in names]
    else:
        classes = [(member_of(name) if is_member(name) else files.own_path(name)).split("/")[-2:-1] for name in names]
    if loose := [name for name, each in zip(names, classes, strict=True) if not each]:
        raise InputError(f"There must be a sub-folder for each class, but these lie in none:{listing(loose)}{way_out}")
    labels = [each[0] for each in classes]
    splits = sorted(label for label in set(labels) if label.lower() in _SPLITS)
    if len(splits) > 1 or len(splits) == len(set(labels)):
        warn(f"The folders {splits} are taken for classes. If they are splits of the data, index each by itself.")
    return table.assign(label=columns.text_column(labels, table))


def with_captions(table: pd.DataFrame, options: ScanOptions) -> pd.DataFrame:
    """The column `text`, from the `.txt` file beside each image. In a container those have been read already."""
    names = table["filename"].tolist()
    loose = list(dict.fromkeys(name for name in names if not is_member(name)))
    if "text" in table.columns and len(loose) == len(set(names)):
        raise InputError("The table has a column 'text' already. Leave out labels=\"captions\", or rename it.")
    finder = NameFinder(options.storage_options)

    def read(name: str) -> str | None:
        before, inner, after = files.split_chain(name)
        for stem in (os.path.splitext(inner)[0], inner):
            try:
                beside = finder.find(f"{before}{stem}.txt{after}")
                return caption(source_for(beside, options.storage_options).read(beside), beside)
            except FileNotFoundError:
                continue
        return None

    found = dict(zip(loose, map_files(read, loose, "Reading captions", workers=options.workers), strict=True))
    stored = table["text"].tolist() if "text" in table.columns else [None] * len(table)
    texts = [found.get(name, text) for name, text in zip(names, stored, strict=True)]
    if missing := [name for name, text in zip(names, texts, strict=True) if not isinstance(text, str)]:
        if options.on_error == "raise" or len(missing) == len(names):
            raise InputError(
                f"{len(missing):,} of {counted(len(names), 'image')} have no .txt file beside them:{listing(missing)}\n"
                'Add one, even if it is empty, or leave those images out with on_error="skip" (--on-error skip).'
            )
        warn(f"Left out {counted(len(missing), 'image')} with no .txt file beside them:{listing(missing)}")
    return table.assign(text=columns.text_column(texts, table))[[isinstance(text, str) for text in texts]]
