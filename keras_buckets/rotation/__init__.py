"""Finding and fixing the rotation of scanned pages, as `keras-buckets rotation` does."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_buckets.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["detect", "fix"]

THRESHOLD = 0.9


def detect(source: Any, model: PathLike | None = None, *, threshold: float = THRESHOLD) -> "pd.DataFrame":
    """Find how far each page is turned. Nothing is written, and the included model needs no Keras.

    Args:
        source: Anything that `build_index` takes.
        model: A `.keras` file with its config beside it, in place of the model that comes with the package.
        threshold: Below this confidence, the action is `unsure` or `blank`.

    Returns:
        A row for each page, with `filename`, `page`, `action`, `angle`, `confidence`, `error` and `note`. The page is
        turned anticlockwise by `angle`. A file that cannot be read has the action `failed`.
    """
    from keras_buckets.rotation.judge import Judge

    return Judge(model, threshold).table(source)


def fix(
    source: PathLike, out: PathLike, model: PathLike | None = None, *, threshold: float = THRESHOLD
) -> "pd.DataFrame":
    """Write an upright copy of a folder, or of one file, into the folder `out`, with two reports.

    Args:
        source: A folder of pages, or one file. It is never changed.
        out: The folder for the copies. A second call goes on where the first ended.
        model: As in `detect`.
        threshold: A page is turned only if the confidence reaches this.

    Returns:
        The table of `detect`, with the names relative to `out`. A file that could not be turned without harm has the
        action `failed`, and was copied as it is.
    """
    from keras_buckets.rotation.folder import Fixer
    from keras_buckets.rotation.judge import Judge

    return Fixer(Judge(model, threshold), Path(source), Path(out), dry_run=False).run()
