"""The columns that annotations give to an index, after they have been through a file."""

from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column
from keras_buckets.tables.lists import as_list


def with_annotations_restored(table: pd.DataFrame) -> pd.DataFrame:
    """After reading: `boxes`, `label` and `keypoints` as `build_index` gives them, if that is what they are."""
    of_labels = "box_label" if "box_label" in table.columns else "label"
    if not {"boxes", of_labels, "wxh"} <= set(table.columns):
        return table
    labels = [as_list(cell) for cell in table[of_labels].tolist()]
    restored: dict[str, list[Any]] = {of_labels: labels}
    try:
        for name in {"boxes", "keypoints"} & set(table.columns):
            arrays = [np.array(as_list(cell), np.float64) for cell in table[name].tolist()]
            item = next((array.shape[1:] for array in arrays if array.size), (4,) if name == "boxes" else (0, 3))
            restored[name] = [array.reshape(len(names), *item) for array, names in zip(arrays, labels, strict=True)]  # type: ignore[arg-type]
    except (ValueError, TypeError):  # They are columns of the user's own.
        return table
    return table.assign(**{name: object_column(cells) for name, cells in restored.items()})
