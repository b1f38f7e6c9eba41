"""An empty figure."""

import io
from typing import TYPE_CHECKING, Any

from keras_buckets.checks import optional_module

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """Return an empty figure of this size in inches."""
    base = optional_module("matplotlib.figure", extra="plot").Figure

    def as_png(self: Any) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()

    figure: Figure = base(figsize=(width, height), layout="constrained")
    vars(figure)["_repr_png_"] = as_png.__get__(figure)  # Notebooks draw figures only once pyplot is in use.
    return figure
