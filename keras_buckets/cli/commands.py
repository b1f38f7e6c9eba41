"""One function for each command."""

import io
import json
import os
from argparse import Namespace
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.index import columns, tables
from keras_buckets.index.build import build
from keras_buckets.index.classes import encode, label_column
from keras_buckets.index.numbering import IntArray, group_sizes
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index, read_index, write_index
from keras_buckets.index.update import update_index
from keras_buckets.load.rows import Rows
from keras_buckets.load.spec import PixelOptions
from keras_buckets.plan.buckets import Plan, PlanOptions
from keras_buckets.plan.summary import summarise

_SHAPE_COUNTS = (1, 2, 4, 8, 16, 32)
_LISTED = 10


class Result(NamedTuple):
    """What to print for a person and for a script."""

    text: str
    values: dict[str, Any]
    status: int = 0


def _open(source: str, options: Namespace, on_error: str = "raise") -> pd.DataFrame:
    scan = ScanOptions(
        on_error,
        getattr(options, "exif", "apply"),
        getattr(options, "dpi", 200),
        None,
        options.storage_options,
    )
    table, _ = open_index(source, x_col="filename", directory=None, options=scan)
    if table.empty:
        raise InputError(f"{source} has no rows.")
    return table


def _output(options: Namespace, *inputs: str | None) -> str:
    name = files.absolute(options.output)
    if any(os.path.realpath(name) == os.path.realpath(other) for other in inputs if other is not None):
        raise InputError(f"The output {options.output} is also an input. Choose another name.")
    return name


def _classes(table: pd.DataFrame, y_col: str | None) -> tuple[Any, IntArray | None, list[Any]]:
    column = label_column(table) if y_col is None else columns.require_column(table, y_col, "--y-col")
    return (None, None, []) if column is None else (column, *encode(table, column, None))


def index(options: Namespace) -> Result:
    output = _output(options, options.source, options.labels)
    tables.check_writable(output)
    scan = ScanOptions(options.on_error, options.exif, options.dpi, options.workers, options.storage_options)
    how = {"directory": options.directory, "x_col": options.x_col, "page_col": options.page_col}
    changes: dict[str, list[str]] = {}
    if options.update and files.exists(output, options.storage_options):
        old = read_index(output, storage_options=options.storage_options)
        table, changes = update_index(old, options.source, options.labels, scan, batch_size=options.batch_size, **how)
    else:
        table = build(options.source, options.labels, scan, batch_size=options.batch_size, **how)
    write_index(table, output, storage_options=options.storage_options)
    values = {"rows": len(table), "sizes": table["wxh"].nunique(), "batches": table["batch_idx"].nunique()}
    counts = f"{counted(len(table), 'row')}, {counted(values['sizes'], 'size')}, {counted(values['batches'], 'batch')}"
    text = f"Wrote {options.output}: {counts}."
    if changes:
        text += (
            "\n" + ", ".join(f"{len(names):,} {kind}" for kind, names in changes.items()) + listing(changes["vanished"])
        )
    return Result(text, {"output": output, **values, **changes})


def info(options: Namespace) -> Result:
    table = _open(options.index, options)
    planned = Plan(
        columns.integers(table, "height"),
        columns.integers(table, "width"),
        PlanOptions(),
        stored=columns.stored_batches(table),
    )
    figures, (column, codes, names) = (
        summarise(planned, None, bytes_per_pixel=1),
        _classes(table, options.y_col),
    )
    counts = np.bincount(planned.size_ids)
    common = {
        "{1}x{0}".format(*planned.sizes[size]): int(counts[size])
        for size in np.argsort(-counts, kind="stable")[:_LISTED]
    }
    classes = {} if codes is None else dict(zip(map(str, names), np.bincount(codes).tolist(), strict=True))
    values = {name: getattr(figures, name) for name in ("rows", "sizes", "batches", "batch_size", "fill")}
    values.update(
        files=table["filename"].nunique(),
        columns=list(map(str, table.columns)),
        commonest_sizes=common,
        classes=classes,
    )
    lines = [
        f"{counted(figures.rows, 'row')} from {counted(values['files'], 'file')}, in {counted(figures.sizes, 'size')}",
        f"{figures.batches:,} batches of up to {figures.batch_size}, {figures.fill:.0%} full",
        f"columns: {', '.join(values['columns'])}",
        "commonest sizes (width x height):" + listing([f"{size}: {count:,}" for size, count in common.items()]),
    ]
    if classes:
        lines.append(f"{column}:" + listing([f"{name}: {count:,}" for name, count in classes.items()]))
    return Result("\n".join(lines), values)


def verify(options: Namespace) -> Result:
    from keras_buckets.load.verify import find_faults

    report = find_faults(options.indexes, workers=options.workers, storage_options=options.storage_options)
    lines = []
    for kind, faults in report.items():
        for fault in faults:
            group = (
                [f"{each['filename']} ({each['index']}, row {each['row']})" for each in fault]
                if isinstance(fault, list)
                else []
            )
            lines.append(f"{kind}: {' = '.join(group) or fault['message']}")
    lines.append(", ".join(f"{len(faults):,} {kind}" for kind, faults in report.items()))
    return Result("\n".join(lines), report, int(any(report.values())))


def _plan(table: pd.DataFrame, options: Namespace, max_shapes: int | None) -> Plan:
    given = {
        name: getattr(options, name) for name in ("batch_size", "pixels_per_batch", "remainder") if name in options
    }
    if given.get("batch_size") is None:
        given["batch_size"] = columns.stored_batch_size(table)
    sources = Rows(table, "filename", PixelOptions(max_side=options.max_side).max_side)
    wanted = PlanOptions(max_shapes=max_shapes, shape_mode=options.shape_mode, multiple_of=options.multiple_of, **given)
    return Plan(sources.heights, sources.widths, wanted)


def plan(options: Namespace) -> Result:
    table = _open(options.index, options)
    _, codes, _ = _classes(table, options.y_col)
    sizes = len(group_sizes(columns.integers(table, "height"), columns.integers(table, "width"))[1])
    choices = (
        [None, *(count for count in _SHAPE_COUNTS if count < sizes)]
        if options.max_shapes is None
        else [None, options.max_shapes]
    )
    plans, shown = [], []
    for count in choices:
        try:
            planned = _plan(table, options, count)
        except InputError:
            if count is None and options.remainder == "drop" and len(choices) > 1:
                continue  # Exact shapes may leave no full batch, where fewer shapes do.
            raise
        figures = summarise(planned, codes, bytes_per_pixel=PixelOptions(options.color_mode).channels)
        chosen = None if planned.chosen is None else planned.chosen.tolist()
        plans.append({"max_shapes": count, **asdict(figures), "chosen_shapes": chosen})
        shown.append(
            {
                "max_shapes": count or "exact",
                "batches": f"{figures.batches:,}",
                "fill": f"{figures.fill:.0%}",
                "padding": f"{figures.padding:.1%}",
                "cropped": f"{figures.cropped:.1%}",
                "dropped": f"{figures.dropped_rows:,}",
                "compiled": f"{figures.compiled_shapes:,}",
                "largest batch": f"{figures.largest_batch_bytes / 1e6:,.1f} MB",
                "shape tells label": "-" if codes is None else f"{figures.shape_accuracy:.0%}",
            }
        )
    text = pd.DataFrame(shown).to_string(index=False)
    if codes is not None:
        text += f"\nAlways giving the commonest label scores {figures.majority_accuracy:.0%}."
    if options.max_shapes is not None:
        text += f"\nshapes (height, width): {[tuple(shape) for shape in chosen or ()]}"
    return Result(text, {"plans": plans})


def plot(options: Namespace) -> Result:
    from keras_buckets.plot import sizes

    output, picture = _output(options, options.index), io.BytesIO()
    if files.suffix(output) not in (".png", ".svg", ".pdf"):
        raise InputError(f"{options.output}: the picture's name must end in .png, .svg or .pdf.")
    sizes(_plan(_open(options.index, options), options, options.max_shapes)).savefig(
        picture, format=files.suffix(output)[1:], dpi=120
    )
    files.write_bytes(output, picture.getvalue(), options.storage_options)
    return Result(f"Wrote {options.output}.", {"output": output})


def pack(options: Namespace) -> Result:
    from keras_buckets.load.store.writer import build_pack

    output = _output(options, options.index)
    names = ("color_mode", "max_side", "interpolation", "dtype", "workers", "storage_options")
    build_pack(options.index, output, **{name: getattr(options, name) for name in names})
    size = os.path.getsize(output)
    return Result(f"Wrote {options.output}: {size / 1e6:,.1f} MB.", {"output": output, "bytes": size})


def predict(options: Namespace) -> Result:
    config = options.config or os.path.splitext(options.model)[0] + ".buckets.json"
    if not os.path.isfile(options.model):
        raise InputError(f"There is no model {options.model}.")
    if not os.path.isfile(config):
        raise InputError(f"There is no config {config}. Save seq.get_config() there as JSON, or pass --config.")
    if options.output is not None:
        tables.check_writable(_output(options, options.source, config))
    table = _open(options.source, options, options.on_error)
    table = table[[column for column in ("filename", *columns.RESERVED) if column in table.columns]]

    import keras

    import keras_buckets.layers  # noqa: F401  (it registers the layers that a model may hold)
    from keras_buckets.feed.keras.buckets import BucketSequence

    overrides = {name: getattr(options, name) for name in ("on_error", "workers", "storage_options")}
    overrides.update({"batch_size": options.batch_size} if options.batch_size is not None else {})
    overrides.update({"transform": None, "batch_transform": None} if options.no_transform else {})
    with BucketSequence.from_config(config, table, x_col="filename", **overrides) as sequence:
        try:
            model = keras.saving.load_model(options.model, compile=False)
        except (ValueError, TypeError, OSError) as error:
            raise InputError(f"The model {options.model} cannot be loaded: {error}") from error
        result = sequence.predict_table(model)
    result = result[
        [column for column in ("filename", "page", "turn", "predicted", "confidence") if column in result.columns]
    ]
    if options.output is None:
        text = tables.as_csv(result).replace("\r\n", "\n").rstrip("\n")
        return Result(text, {"rows": len(result), "predictions": json.loads(result.to_json(orient="records"))})
    tables.write_table(result, files.absolute(options.output), storage_options=options.storage_options)
    return Result(
        f"Wrote {options.output}: {counted(len(result), 'row')}.",
        {"output": options.output, "rows": len(result)},
    )
