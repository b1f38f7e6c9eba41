"""What every reader of annotations gives, and the pieces that several of them share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.index.names import plain_name
from keras_buckets.index.scan import ScanOptions
from keras_buckets.sources import source_for

NO_BOX = (math.nan,) * 4
_FAULTS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, SyntaxError, OSError


class Shape(NamedTuple):
    """One object, or with `is_crowd` a region whose objects are not marked one by one."""

    label: Any
    # Four numbers in the format of the annotations. By default it is the box around the outline or the points.
    box: Sequence[float] = NO_BOX
    outline: Any = ()  # See `outlines.py`. It is `None` if the box itself was drawn, and so can serve as the outline.
    points: Sequence[float] = ()  # The x, y and visibility of each keypoint, end to end.
    degrees: float = 0  # How far the box is turned clockwise about its centre.
    is_crowd: bool = False


@dataclass
class Annotated:
    names: list[str]  # What the image may be called, the likeliest first. A name need not have a suffix.
    where: str  # The file, and the place in it, for messages.
    size: tuple[float, float] | None = None  # The (height, width) that the annotation states, if it does.
    shapes: list[Shape] = field(default_factory=list)
    more: Mapping[str, Any] = field(default_factory=dict)  # Further columns for the image's row.


@dataclass
class Annotations:
    """What a file or a folder says."""

    images: list[Annotated]
    box_format: str = "xyxy"  # The usual one of its format. If it is relative, so are the outlines and the keypoints.
    classes: list[Any] = field(default_factory=list)  # Those that it declares, in their order.
    unused: list[str] = field(default_factory=list)  # The shapes that are no objects, as messages name them.
    # Each way in which a mirror swaps the keypoints of some object.
    flip_pairs: set[tuple[tuple[int, int], ...]] = field(default_factory=set)
    ids: list[list[Any]] = field(default_factory=list)  # Each class with the id that the file gives it.
    omits_empty: bool = False  # Whether the format has no entry for an image without objects.
    on_stored_pixels: bool = False  # Whether its tools ignore the orientation tag.


@contextlib.contextmanager
def reading(kind: str, where: Callable[[], str]) -> Iterator[None]:
    """Within this, whatever a malformed file causes is an error that names the place and the format."""
    try:
        yield
    except InputError:
        raise
    except _FAULTS as error:
        problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is not valid {kind}: {error}"
        raise InputError(f"{where()} {problem}. Correct it, or export the annotations again.") from None


def read_bytes(name: str, options: ScanOptions) -> bytes:
    try:
        return source_for(name, options.storage_options).read(name)
    except OSError as error:
        raise InputError(f"The annotations {name} cannot be read: {files.reason(error)}.") from error


def names_of_image(stem: str, stated: str | None) -> list[str]:
    """The stem of an image's own file of annotations comes first, since the name that it states may be out of date."""
    return [stem, stem[: stem.rfind("/") + 1] + plain_name(stated).rpartition("/")[2]] if stated else [stem]


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Some tools write 0, or nothing, where they do not know the size."""
    size = float(height or 0), float(width or 0)
    return size if size[0] > 0 and size[1] > 0 else None
