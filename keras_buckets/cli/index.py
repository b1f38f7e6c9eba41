"""`keras-buckets index`: read the sizes of images into an index."""

from argparse import Namespace

import pandas as pd

from keras_buckets.cli.common import Result, output_name
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.index.build import build
from keras_buckets.index.measure import is_index
from keras_buckets.index.scan import ScanOptions, chosen_reading, reading_of
from keras_buckets.index.store import read_index, update_index, write_index
from keras_buckets.sources import exists, source_for
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.tables import files as tables


def _index_at(output: str, options: Namespace) -> pd.DataFrame | None:
    """The index to update, if there is one. Any other file in its place is refused, unless it is empty."""
    storage = options.storage_options
    if not exists(output, storage) or not source_for(output, storage).stat(output)[0]:
        return None
    refusal = f"{options.output} exists and is no index, so it is not overwritten. Choose another name, or remove it."
    try:
        found = tables.read_table(output, "filename", storage)
    except InputError as error:
        raise InputError(f"{refusal}\n{error}") from error
    if not is_index(found):
        raise InputError(refusal)
    return read_index(output, storage_options=storage) if options.update else None


def index(options: Namespace) -> Result:
    output = output_name(options, options.source, options.labels, options.annotations)
    tables.check_writable(output)
    old = _index_at(output, options)
    reading = chosen_reading({} if old is None else reading_of(old), exif=options.exif, dpi=options.dpi)
    reading |= {"encoding": options.encoding, "bounding_box_format": options.bounding_box_format}
    scan = ScanOptions(options.on_error, workers=options.workers, storage_options=options.storage_options, **reading)
    names = "labels", "batch_size", "directory", "x_col", "page_col", "annotations"
    how = {name: getattr(options, name) for name in names}
    how["text_cols"] = options.text_col
    changes: dict[str, list[str]] = {}
    if old is not None:
        table, changes = update_index(old, options.source, scan, **how)
    else:
        table = build(options.source, options=scan, **how)
    warn_if_slow(table["filename"].to_numpy(object))
    write_index(table, output, storage_options=options.storage_options)
    values = {"rows": len(table), "sizes": table["wxh"].nunique(), "batches": table["batch_idx"].nunique()}
    counts = f"{counted(len(table), 'row')}, {counted(values['sizes'], 'size')}, {counted(values['batches'], 'batch')}"
    text = f"Wrote {options.output}: {counts}."
    if changes:
        counts = ", ".join(f"{len(names):,} {kind}" for kind, names in changes.items())
        text += f"\n{counts}{listing(changes['vanished'])}"
    return Result(text, {"output": output, **values, **changes})
