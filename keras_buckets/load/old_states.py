"""The migration of a loader's state from version 1, whose fingerprint left much out, and whose plans differed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets.arrays import stable_order
from keras_buckets.config import old_area_weight
from keras_buckets.errors import InputError, warn
from keras_buckets.fields.collection import Fields
from keras_buckets.fields.objects import Boxes
from keras_buckets.load.loader import Loader
from keras_buckets.options import AUTO, BACKGROUND
from keras_buckets.plan.base import Plan
from keras_buckets.plan.patches import PatchPlan
from keras_buckets.state import State, fingerprint


def migrated(loader: Loader, state: State) -> State:
    """The state with the loader's own fingerprint, if the release would have taken it. Otherwise it stays as it is."""
    options, plan = loader.options, loader.plan
    then = replace(plan.options, area_weight=old_area_weight(vars(options.pixels)))
    then = replace(then, max_shapes=None) if then.max_shapes == AUTO else then
    rows = plan.rows._replace(left_out=None, sizes=plan.rows.sizes if plan.rows.fixed else loader.table_rows.sizes)
    with contextlib.suppress(InputError):  # Exact sizes may leave no full batch, and then no state was saved.
        old = type(plan)(rows, then, plan.ranks, fill_rare=plan.fill_rare)
        padding = 0 if options.sample.padding == BACKGROUND else options.sample.padding
        parts = *_of_plan(old), loader.table_rows.identity(), *_of_fields(loader.fields)
        # "bilinear" stood for "fast" too, and for the filter of a pack.
        filters = [options.pixels.filter.replace("fast", "bilinear"), *["bilinear"] * (options.store.pack is not None)]
        sample = options.sample
        rest = ((options.pixels.color_mode, name, padding, sample.rescale, sample.on_error) for name in filters)
        if state.get("fingerprint") in [fingerprint(*parts, list(map(str, each))) for each in rest]:
            state = {**state, "fingerprint": loader.fingerprint()}
            if fingerprint(*old.identity()) != fingerprint(*plan.identity()):
                finished = state["batch"] == len(old)
                warn(
                    f"The state was saved by a version that planned other batches. So training resumes at the start of "
                    f"epoch {state['epoch'] + finished}. If it was saved at exact sizes, max_shapes=None keeps those."
                )
                return {**state, "batch": len(plan) if finished else 0}
    return state


def _of_plan(plan: Plan) -> tuple[Any, ...]:
    options = plan.options
    placing = [] if (each := (options.scales, options.crop, options.align)) == (None, None, "center") else [each]
    if not isinstance(plan, PatchPlan):
        return *plan.identity(), *placing
    shares = np.diff(np.arange(len(plan) + 1) * plan.expected_rows // len(plan))
    steps = np.zeros(len(plan), np.int64), shares, plan.batch_length, plan.draw_counts, stable_order(plan.shape_ids)
    return *plan.identity()[:4], *steps, *placing, plan.patch_size, plan.tokens_per_row, plan.slots, *plan.bins


def _of_fields(fields: Fields) -> Iterator[Any]:
    for field in fields.targets.values():
        if isinstance(field, Boxes):
            boxes, labels, counts = field.identity()
            yield from (np.column_stack([boxes, labels]), counts, field.options.bounding_box_format)
        elif not field.per_pixel:
            yield from field.identity()
        elif field.options.ignore_class is not None:
            yield int(field.options.ignore_class)
    yield from (fields.row_weights, *list(fields.inputs)[1:])
