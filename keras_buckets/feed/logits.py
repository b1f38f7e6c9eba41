"""Whether a model's outputs are logits or probabilities. The model says so, or nobody does: values are no evidence."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from keras_buckets.arrays import by_path, leaves

# For each output, by its position and by any name: True for logits, False for probabilities, or None.
Kinds = dict[int | str, bool | None]

_PROBABILITIES = {"softmax", "sigmoid", "hard_sigmoid", "hardsigmoid"}
_LOGITS = {"log_softmax", "logsoftmax"}
_LINEAR = {"Dense", "EinsumDense", "Conv1D", "Conv2D", "Linear", "LazyLinear", "Conv1d", "Conv2d"}
_KEEP_VALUES = {"Activation", "Cast", "Dropout", "ExpandDims", "Flatten", "GetItem", "Identity", "Permute", "Reshape"}
_KEEP_VALUES |= {"Squeeze", "Transpose"}


@contextlib.contextmanager
def watching(model: Any) -> Iterator[Kinds]:
    """Give the kinds of the model's outputs. For a PyTorch module they are known once it has run within this."""
    keras, torch, kinds = sys.modules.get("keras"), sys.modules.get("torch"), Kinds()
    if keras is not None and isinstance(model, keras.Model):
        yield _of_keras(model)
    elif torch is not None and isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        with _hooked(model, kinds):
            yield kinds
    else:
        yield kinds


def _of_keras(model: Any) -> Kinds:
    """A last activation decides, or else the loss, or else a last layer that has no activation."""
    from keras_buckets.feed import keras_internals

    outputs, loss = keras_internals.symbolic_outputs(model), getattr(model, "loss", None)
    structure = getattr(model, "output", None) if outputs and len(outputs) > 1 else None
    names = [name for name, _ in sorted(structure.items())] if isinstance(structure, Mapping) else None
    names = names or list(getattr(model, "output_names", None) or ()) or list(loss if isinstance(loss, Mapping) else [])
    kinds = Kinds()
    for position in range(max(len(outputs), len(names), len(leaves(loss)), 1)):
        name = names[position] if position < len(names) else ""
        last = _by_last_layer(keras_internals.made_by(outputs[position])) if position < len(outputs) else None
        own = loss[position] if isinstance(loss, list | tuple) else loss
        own = loss.get(name) if isinstance(loss, Mapping) else own
        by_loss = _by_loss(own)
        kinds[position] = kinds[name] = last if last is False or by_loss is None else by_loss
    return kinds


def _by_last_layer(operations: Iterator[Any]) -> bool | None:
    for operation in operations:
        operation = operation.layer if type(operation).__name__ == "TimeDistributed" else operation
        kind = type(operation).__name__
        activation = getattr(getattr(operation, "activation", None), "__name__", "linear")
        if (stated := _by_name(kind.lower(), activation)) is not None:
            return stated
        if activation != "linear" or kind not in _KEEP_VALUES:
            return True if activation == "linear" and kind in _LINEAR else None
    return None


def _by_name(*names: str) -> bool | None:
    return False if _PROBABILITIES.intersection(names) else True if _LOGITS.intersection(names) else None


def _by_loss(loss: Any) -> bool | None:
    name = (loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)).lower()
    stated = getattr(loss, "from_logits", None)
    return bool(stated) if stated is not None else True if name == "ctc" else False if "crossentropy" in name else None


@contextlib.contextmanager
def _hooked(model: Any, kinds: Kinds) -> Iterator[None]:
    """Note the kind of each output that is the very tensor which a known layer gave, or a view of it."""
    made: list[tuple[weakref.ref[Any], int, bool]] = []

    def after_a_layer(layer: Any, inputs: Any, output: Any) -> None:
        kind = _by_name(type(layer).__name__.lower())
        base = output if output._base is None else output._base
        made.append((weakref.ref(base), base._version, kind is not False))

    def after_the_model(layer: Any, inputs: Any, outputs: Any) -> None:
        for position, (path, output) in enumerate(by_path(outputs).items()):
            base: Any = output if getattr(output, "_base", None) is None else output._base
            found = (kind for tensor, version, kind in made if id(tensor()) == id(base) and base._version == version)
            kinds[position] = kinds[next((key for key in path[::-1] if isinstance(key, str)), "")] = next(found, None)
        made.clear()

    named = ((each, type(each).__name__) for each in model.modules())
    known = (each for each, name in named if name in _LINEAR or _by_name(name.lower()) is not None)
    hooks = [each.register_forward_hook(after_a_layer) for each in known]
    hooks.append(model.register_forward_hook(after_the_model))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
