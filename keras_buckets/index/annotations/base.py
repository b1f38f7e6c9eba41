"""What every reader of annotations gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.sources import source_for


@dataclass
class Annotated:
    """The objects of one image.

    Attributes:
        names: What the image may be called, the likeliest first. A name need not have a suffix.
        where: The file, and the place in it, for messages.
        size: The (height, width) that the annotation states, if it does.
        boxes: Each as x1, y1, x2, y2.
        keypoints: For each box a list of [x, y, visibility], or nothing if the format has none.
        outlines: For each box its outline, which may be empty; see `checked_outlines`.
        crowds: The outlines of regions whose objects are not marked one by one.
        flip_pairs: Each way in which a mirror swaps the keypoints of some object.
        relative: Whether coordinates are shares of the width and height.
        in_parts: Whether other entries may hold further objects of the same image, as the rows of a table do.
        more: Further columns for the image's row.
    """

    names: list[str]
    where: str
    size: tuple[float, float] | None = None
    boxes: list[list[float]] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    keypoints: list[list[list[float]]] = field(default_factory=list)
    outlines: list[Any] = field(default_factory=list)
    crowds: list[Any] = field(default_factory=list)
    flip_pairs: set[tuple[tuple[int, int], ...]] = field(default_factory=set)
    relative: bool = False
    in_parts: bool = False
    more: Mapping[str, Any] = field(default_factory=dict)


def read_bytes(name: str, storage: files.StorageOptions) -> bytes:
    try:
        return source_for(name, storage).read(name)
    except OSError as error:
        raise InputError(f"The annotations {name} cannot be read: {files.reason(error)}.") from error


def swapped_pairs(order: list[int]) -> tuple[tuple[int, int], ...]:
    """The pairs of keypoints that change places, given the one that takes each one's place."""
    return tuple((number, other) for number, other in enumerate(order) if number < other)


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Some tools write 0, or nothing, where they do not know the size."""
    size = float(height or 0), float(width or 0)
    return size if size[0] > 0 and size[1] > 0 else None
