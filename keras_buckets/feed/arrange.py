"""A batch of named fields as users get it: as `(x, y, weights)` after their `map_batch`, or in a `batch_format`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, BoolArray, Size, mapped, to_numpy
from keras_buckets.box_formats import from_xyxy, to_xyxy
from keras_buckets.errors import InputError
from keras_buckets.feed.ranks import Engine, running_engine
from keras_buckets.fields.base import Weights
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.restoring import Scoring
from keras_buckets.load.assemble import Batch, BatchInfo
from keras_buckets.options import IMAGE_KEY, TORCHVISION, TRANSFORMERS, Options

_IGNORED_CLASS, _IGNORED_PIXEL = -100, 255
_OBJECTS = ("boxes", "instances")
_MODES = {TORCHVISION: _OBJECTS, TRANSFORMERS: (*_OBJECTS, "int", "multi", "raw", "segmentation")}


class Arranged(NamedTuple):
    x: Any
    y: Any
    weights: Any

    def as_tuple(self) -> Any:
        """`(x, y)` or `(x, y, weights)`. Without either it is `x`, in a tuple of one if `x` is itself a pair."""
        if self.weights is not None:
            return tuple(self)
        return (self.x, self.y) if self.y is not None else (self.x,) if isinstance(self.x, tuple | list) else self.x


def arrange(batch: Batch, options: Options, finish: Callable[[Array, Weights], Array] | None = None) -> Arranged:
    """Weights that `map_batch` gives multiply the loader's, so filler keeps none. `finish` may change the product."""
    x: Any = batch.inputs
    if not options.fields.inputs and options.plan.patch_size is None:
        x = tuple(x.values()) if options.batch.return_mask else x[IMAGE_KEY]
    several, own = options.fields.several and bool(batch.targets), None
    y = batch.targets if several else batch.targets.get(SINGLE)
    if options.batch.map_batch is not None:
        x, y, own = _mapped_by_user(options.batch.map_batch, x, y, batch.info())
    if options.plan.batch_format is not None:
        if own is not None:
            raise InputError("A batch_format has no place for weights. Let map_batch return (x, y).")
        return Arranged(*in_format(batch, x, y, options), weights=None)

    def weights_of(name: Any, given: Any) -> Any:
        if (ours := batch.weights.get(name if several else SINGLE, batch.row_weights)) is None:
            return given if given is None else mapped(lambda each: each.astype(np.float32), given)
        # They are transposed, so that their first axes meet.
        values = ours.values
        if given is not None:
            values = mapped(lambda each: (each.T * ours.values.T).T.astype(np.float32, order="C"), given)
        return values if finish is None else mapped(lambda each: finish(each, ours), values)

    if y is None and options.fields.weight_col is None:
        return Arranged(x, None, None)
    if several and isinstance(y, dict) and (own is not None or batch.row_weights is not None):
        each = own if isinstance(own, dict) else dict.fromkeys(y, own)
        return Arranged(x, y, {name: weights_of(name, given) for name, given in each.items()})
    return Arranged(x, y, weights_of(None, own))


def _mapped_by_user(function: Callable[..., Any], x: Any, y: Any, info: BatchInfo) -> list[Any]:
    result = function(x, y, info)
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        found = f"{len(result)} things" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise InputError(f"map_batch must return (x, y) or (x, y, weights), but it returned {found}.")

    def checked(value: Any) -> Any:
        array = to_numpy(value)
        if array.shape[:1] != info.rows.shape[:1]:
            problem = f"map_batch returned an array of shape {array.shape} for a batch of {len(info.rows)} rows."
            raise InputError(f"{problem} Each array must keep one entry for each row.")
        return array

    def converted(part: Any) -> Any:
        # A list that has an entry for each row, and holds no arrays, is a column and not a container of them.
        if isinstance(part, list) and len(part) == len(info.rows) and not any(hasattr(p, "shape") for p in part):
            return checked(np.array(part, object if isinstance(part[0], str) else None))
        if isinstance(part, dict):
            return {key: converted(each) for key, each in part.items()}
        return None if part is None else mapped(checked, part)

    return [converted(part) for part in (*result, None)[:3]]


class Framework:
    """What differs between the frameworks of `BucketLoader`. This one is NumPy."""

    data_format, compiles_each_shape = "channels_last", False

    def engine(self) -> Engine:
        return running_engine()

    def convert(self, batch: Arranged, fields: Fields) -> Any:
        """The batch as a tuple of the framework's arrays."""
        return batch.as_tuple()

    def ahead(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The same batches. The next one may move to the device while the caller uses the current one."""
        return batches

    def alone(self) -> "Framework":
        """This framework for batches that are not shared with other processes."""
        return self

    def call(self, function: Any, *x: Any, **named: Any) -> Any:
        return function(*x, **named)


def check_batch_format(options: Options) -> None:
    if (name := options.plan.batch_format) is None:
        return
    fields, detects = options.fields, name == TORCHVISION
    refused = {
        "weight_col": fields.weight_col is not None,
        "class_weight": fields.class_weight is not None,
        "return_mask": options.batch.return_mask,
        "data_format": options.batch.data_format == "channels_last",
        "bounding_box_format": fields.bounding_box_format != "xyxy",
        "mask_stride": fields.mask_stride != 1,
        "mean and std, since its models normalise": detects and options.sample.normalises,
        "inputs": detects and fields.inputs,
    }
    if given := [option for option, is_given in refused.items() if is_given]:
        raise InputError(f'batch_format="{name}" has no place for {given[0]}. Leave out one of the two.')
    makes_labels = options.batch.map_batch is not None and not detects
    if fields.y_col and not makes_labels and (fields.several or fields.label_mode not in (None, *_MODES[name])):
        way_out = "" if detects else " Other labels, such as a tokenizer's ids, come from map_batch."
        raise InputError(f'batch_format="{name}" takes one y_col, with a label_mode of {_MODES[name]}.{way_out}')


def kept_rows(options: Options, real: BoolArray) -> Any:
    """The rows that a batch holds. A format drops those that must not count, unless its labels can mark them."""
    marks = options.plan.remainder == "fill" and options.fields.label_mode in ("int", "segmentation")
    return slice(None) if options.plan.batch_format is None or marks or real.all() or not real.any() else real


def in_format(batch: Batch, x: Any, y: Any, options: Options) -> tuple[Any, Any]:
    rows, has_objects = kept_rows(options, batch.real), isinstance(y, dict) and "boxes" in y
    x, y, real, inside = mapped(lambda each: each[rows], (x, y, batch.real, batch.inside))
    inputs = dict(x) if isinstance(x, dict) else {IMAGE_KEY: x}
    if (images := inputs.pop(IMAGE_KEY)).dtype.kind != "f":
        raise InputError(f"These models take floats, not {images.dtype}. Pass rescale, and any mean and std of theirs.")
    objects = _objects(y, images, inside, options) if has_objects else None
    if options.plan.batch_format == TORCHVISION:
        return images, objects
    inputs = {"pixel_values": images, **({} if inside is None else {"pixel_mask": inside.astype(np.int64)}), **inputs}
    if objects is not None:
        y = [each | {"orig_size": size} for each, size in zip(objects, batch.info().original_size[rows], strict=True)]
    elif options.fields.label_mode == "segmentation" and (weights := batch.weights.get(SINGLE)) is not None:
        y = np.where(weights.values[rows] > 0, y.astype(np.int64), _IGNORED_PIXEL)
    elif options.fields.label_mode == "raw":
        y = mapped(lambda each: each.astype(np.float32), y)
    elif isinstance(y, np.ndarray) and y.dtype.kind in "iu":
        y = np.where(real, y.T.astype(np.int64), _IGNORED_CLASS).T
    return inputs | ({} if y is None else {"labels": y}), None


def _extents(images: Any, inside: Any) -> list[tuple[Array, Size]]:
    """Where each image lies in its batch: its first corner as (x, y, x, y), and its size."""
    if inside is None:
        return [(np.zeros(4), images.shape[2:])] * len(images)
    edges = ((each.any(axis=1), each.any(axis=0)) for each in to_numpy(inside))
    return [(np.array([across.argmax(), down.argmax()] * 2), (down.sum(), across.sum())) for down, across in edges]


def _objects(y: dict[str, Array], images: Array, inside: Any, options: Options) -> list[dict[str, Array]]:
    found = []
    for row, (corner, size) in enumerate(_extents(images, inside)):
        used = (y["labels"][row] >= 0) & (y["boxes"][row, :, 2:] > y["boxes"][row, :, :2]).all(axis=1)
        own = {key: each[row][used] for key, each in y.items() if key != "ignore"}
        own |= {"masks": own["masks"].view(np.uint8)} if "masks" in own else {}
        labels = own.pop("labels").astype(np.int64)
        if options.plan.batch_format == TORCHVISION:
            found.append(own | {"labels": labels + 1})
        else:
            boxes = from_xyxy(own["boxes"] - corner, "rel_center_xywh", size).astype(np.float32)
            found.append(own | {"class_labels": labels, "boxes": boxes, "size": np.array(size)})
    return found


def model_inputs(model: Any, batch: Mapping[str, Any], has_boxes: bool) -> dict[str, Any] | None:
    """The labels, and what else of a batch the model's `forward` names. It is `None` for a model of another kind."""
    while inner := next(filter(None, (getattr(model, name, None) for name in ("module", "_orig_mod"))), None):
        model = inner
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "pixel_values" not in (names := inspect.signature(getattr(model, "forward", model)).parameters):
        return None
    if has_boxes and "pixel_mask" in batch and "pixel_mask" not in names:
        raise InputError('This model takes no pixel_mask, so padding misplaces boxes. Use shape_mode="stretch".')
    return {key: value for key, value in batch.items() if key in names or key == "labels"}


def predict_in_format(call: Callable[..., Any], model: Any, options: Options, x: Any) -> Any:
    """A model's outputs. Those of detectors become corners in the pixels of the batch, with classes from 0."""
    if options.plan.batch_format == TORCHVISION:
        outputs = call(model, x)
        detects = isinstance(outputs, list) and all(isinstance(each, dict) and "labels" in each for each in outputs)
        return [each | {"labels": each["labels"] - 1} for each in outputs] if detects else outputs
    x = {key: value for key, value in x.items() if key != "labels"}
    named = model_inputs(model, x, options.fields.label_mode in _OBJECTS)
    outputs = call(model, x) if named is None else call(model, **named)
    if not isinstance(outputs, Mapping) or "pred_boxes" not in outputs:
        return outputs
    scores, found = to_numpy(outputs["logits"]), []
    classes = getattr(getattr(model, "config", None), "num_labels", None) or len(options.fields.class_names or ())
    exclusive = scores.shape[2] != classes  # Then the last score is that of no object.
    chances = Scoring(1, True).chances(scores.swapaxes(1, 2), exclusive=exclusive)[:, : scores.shape[2] - exclusive]
    extents = _extents(x["pixel_values"], x.get("pixel_mask"))
    for boxes, own, (corner, size) in zip(to_numpy(outputs["pred_boxes"]), chances, extents, strict=True):
        boxes = (to_xyxy(boxes, "rel_center_xywh", size) + corner).astype(np.float32)
        found.append({"boxes": boxes, "labels": own.argmax(axis=0), "scores": own.max(axis=0)})
    return found
