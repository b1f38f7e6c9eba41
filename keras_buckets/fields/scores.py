"""A model's scores as probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.errors import InputError


class Scoring(NamedTuple):
    """How many classes `predict_table` gives, and whether the scores are logits, if that is known."""

    top_k: int
    from_logits: bool | None

    def chances(self, scores: Array, *, exclusive: bool, needed: bool = False) -> Array:
        """The probabilities of classes that are `exclusive` or not. They are NaN if unknown and not `needed`."""
        if self.from_logits is None and needed:
            raise InputError(
                "The answer depends on whether the scores are logits or probabilities, and the model does not say. "
                "Pass from_logits=True or from_logits=False (--from-logits or --no-from-logits)."
            )
        if self.from_logits is None:
            return np.full_like(scores, np.nan)
        if self.from_logits and exclusive:
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
        if not self.from_logits and ((scores < -1e-3) | (scores > 1 + 1e-3)).any():
            raise InputError(
                f"The scores should be probabilities, but range from {scores.min():.3g} to {scores.max():.3g}. "
                "If they are logits, pass from_logits=True."
            )
        return 0.5 * (1 + np.tanh(scores / 2)) if self.from_logits else scores


def as_matrix(outputs: list[Array], widths: Sequence[int], what: str) -> Array:
    """The outputs of all rows, which must have one of these lengths."""
    shapes = {row.shape for row in outputs}
    if not any(shapes <= {(width,)} or (width == 1 and shapes == {()}) for width in widths):
        found = (len(outputs), *shapes.pop()) if len(shapes) == 1 else "outputs of varying size"
        raise InputError(f"predict_table needs {what}, but the model gave {found}. Use predict.")
    return np.array(outputs, np.float64).reshape(len(outputs), outputs[0].size if outputs else widths[0])
