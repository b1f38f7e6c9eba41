"""`keras-buckets plan`: show what batching would cost."""

from argparse import Namespace
from dataclasses import asdict

import pandas as pd

from keras_buckets.arrays import group_sizes
from keras_buckets.cli.common import Result, classes_of, open_source, plan_for
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.options import AUTO, PixelOptions
from keras_buckets.plan.summary import summarise

_SHAPE_COUNTS = (1, 2, 4, 8, 16, 32)


def run(options: Namespace) -> Result:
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
        shown.append(
            {
                "max_shapes": count or ("exact" if options.patch_size is None else "packed"),
                "shapes": f"{figures.shapes:,}",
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
