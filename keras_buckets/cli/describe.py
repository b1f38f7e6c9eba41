"""The commands that work on an index: `info`, `plan`, `plot`, `pack` and `verify`."""

import io
import os
from argparse import Namespace
from dataclasses import asdict

import numpy as np
import pandas as pd

import keras_buckets as kb
from keras_buckets import files
from keras_buckets.arrays import group_sizes
from keras_buckets.cli.common import Result, classes_of, open_source, output_name, plan_for
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.index import columns
from keras_buckets.options import AUTO, MEASURES, PixelOptions, PlanOptions
from keras_buckets.plan.summary import summarise
from keras_buckets.rows import Rows
from keras_buckets.sources import storage_for
from keras_buckets.store.writer import build_pack, find_faults

_LISTED = 10
_SHAPE_COUNTS = (1, 2, 4, 8, 16, 32)


def info(options: Namespace) -> Result:
    table = open_source(options.index, options)
    planned = Rows(table).make_plan(PlanOptions(max_shapes=None))
    figures, (column, codes, names) = (summarise(planned, None), classes_of(table, options.y_col))
    counts = np.bincount(planned.size_ids)
    commonest = np.argsort(-counts, kind="stable")[:_LISTED]
    common = {"{1}x{0}".format(*planned.sizes[size]): int(counts[size]) for size in commonest}
    classes = {} if codes is None else dict(zip(map(str, names), np.bincount(codes).tolist(), strict=True))
    values = {name: getattr(figures, name) for name in ("rows", "sizes", "batches", "batch_size", "fill")}
    values.update(files=table["filename"].nunique(), columns=list(map(str, table.columns)))
    values.update(commonest_sizes=common, classes=classes)
    lines = [
        f"{counted(figures.rows, 'row')} from {counted(values['files'], 'file')}, in {counted(figures.sizes, 'size')}",
        f"{figures.batches:,} batches of up to {figures.batch_size}, {figures.fill:.0%} full",
        f"columns: {', '.join(values['columns'])}",
        "commonest sizes (width x height):" + listing([f"{size}: {count:,}" for size, count in common.items()]),
    ]
    if classes:
        lines.append(f"{column}:" + listing([f"{name}: {count:,}" for name, count in classes.items()]))
    return Result("\n".join(lines), values)


def plan(options: Namespace) -> Result:
    table = open_source(options.index, options)
    _, codes, _ = classes_of(table, options.y_col)
    sizes = len(group_sizes(columns.integers(table, "height"), columns.integers(table, "width"))[1])
    usual = [AUTO, *(count for count in _SHAPE_COUNTS if count < sizes)]
    choices = [None, *(usual if options.max_shapes is None else [options.max_shapes])]
    if options.patch_size is not None:  # All batches then have one shape, so there is nothing to compare.
        choices = [options.max_shapes]
    plans, shown = [], []
    for count in choices:
        try:
            planned = plan_for(table, options, count)
        except InputError:
            if count in (None, AUTO) and options.remainder == "drop" and len(choices) > 1:
                continue  # Exact shapes may leave no full batch, where fewer shapes do.
            raise
        figures = summarise(planned, codes, (PixelOptions(color_mode=options.color_mode).channels, 0))
        chosen = None if planned.chosen is None else planned.chosen.tolist()
        plans.append({"max_shapes": count, **asdict(figures), "chosen_shapes": chosen})
        row = {"max_shapes": count or ("exact" if options.patch_size is None else "packed")}
        row |= {"shapes": f"{figures.shapes:,}", "batches": f"{figures.batches:,}", "fill": f"{figures.fill:.0%}"}
        row |= {"padding": f"{figures.padding:.1%}", "cropped": f"{figures.cropped:.1%}"}
        row |= {"dropped": f"{figures.dropped_rows:,}", "compiled": f"{figures.compiled_shapes:,}"}
        row |= {"largest batch": f"{figures.largest_batch_bytes / 1e6:,.1f} MB"}
        shown.append(row | {"shape tells label": "-" if codes is None else f"{figures.shape_accuracy:.0%}"})
    text = pd.DataFrame(shown).to_string(index=False)
    if codes is not None:
        text += f"\nAlways giving the commonest label scores {figures.majority_accuracy:.0%}."
    if options.max_shapes is not None:
        text += f"\nshapes (height, width): {[tuple(shape) for shape in chosen or ()]}"
    return Result(text, {"plans": plans})


def plot(options: Namespace) -> Result:
    output, picture = output_name(options, options.index), io.BytesIO()
    if files.suffix(output) not in (".png", ".svg", ".pdf"):
        raise InputError(f"{options.output}: the picture's name must end in .png, .svg or .pdf.")
    figure = kb.plot.sizes(plan_for(open_source(options.index, options), options, options.max_shapes))
    figure.savefig(picture, format=files.suffix(output)[1:], dpi=120)
    storage_for(output, options.storage_options).write(output, picture.getvalue())
    return Result(f"Wrote {options.output}.", {"output": output})


def pack(options: Namespace) -> Result:
    output = output_name(options, options.index)
    names = ("color_mode", "max_side", "interpolation", "dtype", "workers", "storage_options", *MEASURES)
    build_pack(options.index, output, **{name: getattr(options, name) for name in names})
    size = os.path.getsize(output)
    return Result(f"Wrote {options.output}: {size / 1e6:,.1f} MB.", {"output": output, "bytes": size})


def verify(options: Namespace) -> Result:
    report = find_faults(options.indexes, workers=options.workers, storage_options=options.storage_options)
    lines, unknown = [], report.pop("unknown")
    for kind, faults in report.items():
        for fault in faults:
            members = fault if isinstance(fault, list) else []
            group = [f"{each['filename']} ({each['index']}, row {each['row']})" for each in members]
            lines.append(f"{kind}: {' = '.join(group) or fault['message']}")
    lines += [f"{index} does not hold the earlier time of each file, so changes cannot be seen." for index in unknown]
    lines.append(", ".join(f"{len(x):,} {kind}" for kind, x in report.items() if x or kind != "changed" or not unknown))
    return Result("\n".join(lines), report | {"unknown": unknown}, int(any(report.values())))
