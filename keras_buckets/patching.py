"""Reaching into a library: reading its frames, and giving attributes of its objects other values for a while."""

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

_MISSING = object()
Patch = tuple[Any, str, Any]  # An object, the name of one of its attributes, and the value that this is to have.


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Within this, the attributes have other values. Keras's tracking of attributes does not see them."""
    before = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in patches]
    try:
        for patch in patches:
            _set(*patch)
        yield
    finally:
        for patch in before:
            _set(*patch)


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _MISSING:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
