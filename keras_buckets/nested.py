"""Arrays in any nesting of tuples, lists and dicts, as batches and model outputs hold them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def rebuilt(like: Any, parts: list[Any]) -> Any:
    """A container of the same kind and keys as `like`, which holds `parts`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts, strict=True))
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` of each leaf that is not `None`."""
    if isinstance(tree, Mapping | tuple | list):
        parts = tree.values() if isinstance(tree, Mapping) else tree
        return rebuilt(tree, [mapped(function, part) for part in parts])
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    return list(by_path(tree).values())


def by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The leaves in the same order, each under the keys and positions that lead to it."""
    if not isinstance(tree, Mapping | tuple | list):
        return {} if tree is None else {path: tree}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {inner: leaf for key, part in parts for inner, leaf in by_path(part, (*path, key)).items()}


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSUT"


def to_numpy(value: Any) -> NDArray[Any]:
    """Any framework's array. NumPy has no bfloat16, so that becomes float32, which holds it exactly."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
