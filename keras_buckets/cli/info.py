"""`keras-buckets info`: describe an index."""

from argparse import Namespace

import numpy as np

from keras_buckets.cli.common import Result, classes_of, open_source
from keras_buckets.errors import counted, listing
from keras_buckets.options import PlanOptions
from keras_buckets.plan.summary import summarise
from keras_buckets.rows import Rows

_LISTED = 10


def run(options: Namespace) -> Result:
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
