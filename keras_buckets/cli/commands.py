"""The commands that make or use an index."""

import io
import json
import os
import shutil
from argparse import Namespace
from dataclasses import asdict

import numpy as np
import pandas as pd

import keras_buckets as kb
from keras_buckets import files
from keras_buckets.arrays import group_sizes
from keras_buckets.cli.common import Result, classes_of, open_source, output_name, plan_for
from keras_buckets.config import keywords_from
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.index import columns
from keras_buckets.index.build import build
from keras_buckets.index.measure import is_index
from keras_buckets.index.scan import ScanOptions, chosen_reading, reading_of
from keras_buckets.index.store import read_index, update_index, write_index
from keras_buckets.options import AUTO, MEASURES, TRANSFORMS, PixelOptions, PlanOptions
from keras_buckets.plan.summary import summarise
from keras_buckets.rows import Rows
from keras_buckets.sources import exists, source_for, storage_for
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.store.writer import build_pack, find_faults
from keras_buckets.tables import files as tables
from keras_buckets.tables.cells import find_column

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


def predict(options: Namespace) -> Result:
    config = options.config or os.path.splitext(options.model)[0] + ".buckets.json"
    if not os.path.isfile(options.model):
        raise InputError(f"There is no model {options.model}.")
    if not os.path.isfile(config):
        raise InputError(f"There is no config {config}. Save seq.get_config() there as JSON, or pass --config.")
    if options.world_size and options.output is None:
        raise InputError("Several processes need --output, beside which they keep their parts.")
    if options.output is not None:
        tables.check_writable(output_name(options, options.source, config))
    passed = "on_error", "workers", "storage_options", "exif", "dpi", "rank", "world_size"
    overrides = {name: getattr(options, name) for name in passed}
    overrides.update({"batch_size": options.batch_size} if options.batch_size is not None else {})
    overrides.update(dict.fromkeys(TRANSFORMS) if options.no_transform else {})
    keywords = keywords_from(config, overrides)
    reading = chosen_reading({}, exif=keywords.get("exif"), dpi=keywords.get("dpi"))
    table = open_source(options.source, options, options.on_error, **reading)
    inputs = [find_column(table, name) for name in (*(keywords.get("inputs") or ()), options.per)]
    table = table[[column for column in table.columns if column in ("filename", *columns.RESERVED, *inputs)]]

    from keras_buckets.feed.keras.buckets import BucketSequence
    from keras_buckets.layers import load_model

    out, model = options.output and files.absolute(options.output) + ".parts", load_model(options.model)
    with BucketSequence.from_config(config, table, x_col="filename", **overrides) as sequence:
        if options.world_size and not sequence.predict(model, out=out).complete:
            return Result(f"Wrote this rank's parts to {out}.", {"output": None, "parts": out})
        how = {name: getattr(options, name) for name in ("top_k", "from_logits", "per")}
        result = sequence.predict_table(model, out=out, **how)
    named = ("filename", "page", "turn", inputs[-1])
    result = result[[column for column in result.columns if column in named or column not in sequence.table.columns]]
    if options.output is None:
        text = tables.as_csv(result).replace("\r\n", "\n").rstrip("\n")
        return Result(text, {"rows": len(result), "predictions": json.loads(result.to_json(orient="records"))})
    tables.write_table(result, files.absolute(options.output), storage_options=options.storage_options)
    if not options.world_size and not files.is_url(out):  # Other ranks may still be reading them.
        shutil.rmtree(out)
    rows = len(result)
    return Result(f"Wrote {options.output}: {counted(rows, 'row')}.", {"output": options.output, "rows": rows})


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
