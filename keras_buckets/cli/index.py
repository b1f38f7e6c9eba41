"""`keras-buckets index`: read the sizes of images into an index."""

from argparse import Namespace

from keras_buckets.cli.common import Result, output_name
from keras_buckets.errors import counted, listing
from keras_buckets.index import tables
from keras_buckets.index.build import build
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import read_index, write_index
from keras_buckets.index.update import update_index
from keras_buckets.sources import exists
from keras_buckets.sources.places import warn_if_slow


def run(options: Namespace) -> Result:
    output = output_name(options, options.source, options.labels, options.annotations)
    tables.check_writable(output)
    scan = ScanOptions(options.on_error, options.exif, options.dpi, options.workers, options.storage_options)
    how = {name: getattr(options, name) for name in ("directory", "x_col", "page_col", "annotations")}
    how["text_cols"] = options.text_col
    changes: dict[str, list[str]] = {}
    if options.update and exists(output, options.storage_options):
        old = read_index(output, storage_options=options.storage_options)
        table, changes = update_index(old, options.source, options.labels, scan, batch_size=options.batch_size, **how)
    else:
        table = build(options.source, options.labels, scan, batch_size=options.batch_size, **how)
    warn_if_slow(table["filename"].to_numpy(object))
    write_index(table, output, storage_options=options.storage_options)
    values = {"rows": len(table), "sizes": table["wxh"].nunique(), "batches": table["batch_idx"].nunique()}
    counts = f"{counted(len(table), 'row')}, {counted(values['sizes'], 'size')}, {counted(values['batches'], 'batch')}"
    text = f"Wrote {options.output}: {counts}."
    if changes:
        text += (
            "\n" + ", ".join(f"{len(names):,} {kind}" for kind, names in changes.items()) + listing(changes["vanished"])
        )
    return Result(text, {"output": output, **values, **changes})
