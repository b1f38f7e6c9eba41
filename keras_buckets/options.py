"""All options of a loader, in one small dataclass for each topic. Each checks its own values."""

import dataclasses
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from keras_buckets import errors, files
from keras_buckets.arrays import Size
from keras_buckets.box_formats import BOX_FORMATS
from keras_buckets.errors import InputError, finite_number, height_and_width, limit, one_of, whole_number

AUTO = "auto"
IMAGE_KEY, MASK_KEY, PATCH_KEYS = "image", "padding_mask", ("patches", "positions", "segments")
TRANSFORMS = ("transform", "batch_transform", "map_batch")
OF_EACH_PICTURE = ("color_mode", "dtype", "interpolation")  # Each may be a dict with an entry for each picture.
MEASURES = ("height", "min_side", "area")
RESAMPLING = ("resize", "stretch")
SHAPE_MODES = ("pad", "crop", *RESAMPLING)
REPEAT, BACKGROUND = FILLS = ("repeat", "background")
MEAN = "mean"  # The padding that is 0 after normalising.
TORCHVISION, TRANSFORMERS = BATCH_FORMATS = ("torchvision", "transformers")
AFTER_TRANSFORM = "after_transform"  # As the key of a dict, it marks a pad_value that is in the transform's units.
AREA_WEIGHT = 0.01  # In the choice of a shape, nine times the area counts as much as 2% of aspect.
_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
_INTERPOLATIONS = ("fast", "nearest", "box", "bilinear", "bicubic", "lanczos")
_DTYPES = "uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()
_BYTES = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)
_LONGEST_SIDE, _LARGEST_SCALE, _MOST_TOKENS = 2**30, 16, 2**20
_T = TypeVar("_T")


def option(default: _T, *, saved: bool = False, kept: bool = False, hashed: bool = True, public: bool = True) -> _T:
    """Declare an option.

    A `saved` one is written to the config, and `like` passes on the `saved` and the `kept` ones. The others but the
    `kept` are `hashed` into the fingerprint of a state, unless the plan or a field covers them, or they are functions.
    One that is not `public` is no keyword of the constructors, and comes only from a config.
    """
    metadata = {"saved": saved, "kept": kept, "hashed": hashed and not kept, "public": public}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How the table's names lead to files, and how files that are not indexed yet are read."""

    directory: files.PathLike | None = option(None, kept=True)
    x_col: Any = option("filename", saved=True, hashed=False)
    storage_options: files.StorageOptions = option(None, kept=True)
    exif: str | None = option(None, saved=True, hashed=False)
    dpi: float | str | None = option(None, saved=True, hashed=False)


@dataclass(frozen=True, kw_only=True)
class FieldOptions:
    """Which columns are targets, weights and further inputs. If `y_col` is a dict of outputs, others may be too.
    `settled` holds a dict for each field, with its own pixel options and with what training's table has shown of it."""

    y_col: Any = option("label", saved=True, hashed=False)
    weight_col: str | None = option(None, hashed=False)
    class_weight: Mapping[Any, float] | None = option(None, hashed=False)
    label_mode: Any = option("int", saved=True)
    class_names: Any = option(None, saved=True, hashed=False)
    label_separator: str | None = option(None, saved=True)
    bounding_box_format: str = option("xyxy", saved=True)
    ignore_class: Any = option(None, saved=True)
    text_stride: int | None = option(None, saved=True)
    text_order: str = option("visual", saved=True)
    ignore_value: Any = option(None, saved=True)
    map_kind: Any = option(None, saved=True)
    mask_stride: int = option(1, saved=True)
    flip_pairs: Any = option(None, saved=True)
    inputs: Any = option(None, saved=True)
    settled: Any = option(None, saved=True, hashed=False, public=False)

    def __post_init__(self) -> None:
        if isinstance(self.label_mode, Mapping) and (not self.several or set(self.label_mode) != set(self.y_col)):
            raise InputError("A dict as label_mode needs a dict with the same keys as y_col.")
        if self.several and self.class_weight is not None:
            raise InputError("class_weight needs a single output. Put the weights in a column, as weight_col.")
        one_of("bounding_box_format", self.bounding_box_format, BOX_FORMATS)
        if self.label_separator is not None and not (isinstance(self.label_separator, str) and self.label_separator):
            raise InputError(f'label_separator must be text such as " " or ";", not {self.label_separator!r}.')
        if self.text_stride is not None:
            whole_number("text_stride", self.text_stride)
        one_of("text_order", self.text_order, ("visual", "logical"))
        whole_number("mask_stride", self.mask_stride)
        if not isinstance(self.inputs, Mapping):
            object.__setattr__(
                self, "inputs", dict.fromkeys(errors.column_names("inputs", self.inputs), "column") or None
            )
        if {IMAGE_KEY, MASK_KEY} & set(self.inputs or ()):
            raise InputError(f"x has the keys {IMAGE_KEY!r} and {MASK_KEY!r} already. Rename that column of inputs.")

    @property
    def several(self) -> bool:
        return isinstance(self.y_col, Mapping)


@dataclass(frozen=True, kw_only=True)
class PixelOptions:
    """All that a cache or pack depends on. An `interpolation` of `None` has not been chosen.
    A number as `color_mode` stands for arrays with that many channels, whose values pass through as `dtype`."""

    color_mode: str | int = option("rgb", saved=True)
    max_side: int | None = option(None, saved=True)
    interpolation: str | None = option(None, saved=True)
    dtype: str = option("uint8", saved=True)
    height: int | None = option(None, saved=True)
    min_side: int | None = option(None, saved=True)
    area: int | None = option(None, saved=True)
    round_down: bool = option(False, public=False)  # `min_side` rounds the long side as transformers does.

    def __post_init__(self) -> None:
        if isinstance(self.color_mode, numbers.Integral):
            object.__setattr__(self, "color_mode", whole_number("color_mode", self.color_mode))
        else:
            one_of("color_mode", self.color_mode, _CHANNELS)
        one_of("interpolation", self.interpolation, (*_INTERPOLATIONS, None))
        one_of("dtype", self.dtype, _DTYPES)
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        if self.max_side is not None:
            object.__setattr__(self, "max_side", whole_number("max_side", self.max_side))
        for name, value in self.measures().items():
            object.__setattr__(self, name, whole_number(name, value, maximum=limit("MAX_PIXELS")))
        if len(self.measures()) > 1:
            raise InputError(f"Give only one of {' and '.join(self.measures())}: each of them decides the size.")

    def measures(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in MEASURES if getattr(self, name) is not None}

    @property
    def resizes(self) -> bool:
        return bool(self.max_side or self.measures())

    @property
    def channels(self) -> int:
        return _CHANNELS[self.color_mode] if isinstance(self.color_mode, str) else self.color_mode

    @property
    def keeps_values(self) -> bool:
        """Whether the images are arrays of numbers, and not pictures."""
        return not isinstance(self.color_mode, str)

    @property
    def filter(self) -> str:
        return self.interpolation or "fast"


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """What happens to each image after a cache or pack."""

    transform: Any = option(None, hashed=False)
    output_size: Size | None = option(None, saved=True)
    pad_value: Any = option(None, saved=True)
    rescale: float | None = option(None, saved=True)
    mean: Any = option(None, saved=True)
    std: Any = option(None, saved=True)
    on_error: str = option("raise")

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("raise", "skip"))
        if isinstance(self.pad_value, str):
            one_of("pad_value, if it is no number,", self.pad_value, FILLS)
        elif self.pad_value is not None:
            finite_number("pad_value", self.padding)
        for name in ("mean", "std") if self.normalises else ():
            given = float(name == "std") if getattr(self, name) is None else getattr(self, name)
            values = tuple(finite_number(f"Each value of {name}", each) for each in np.ravel(given).tolist())
            if not values or (name == "std" and min(values) <= 0):
                raise InputError(f"{name} needs a number, or one for each channel, and std is above 0; got {given!r}.")
            object.__setattr__(self, name, values)
        if self.rescale is not None and finite_number("rescale", self.rescale) <= 0:
            raise InputError(f"rescale is a factor above 0, such as 1 / 255, not {self.rescale!r}.")
        if self.transform is not None:
            errors.takes_rng("transform", self.transform)
        if self.output_size is not None:
            object.__setattr__(self, "output_size", height_and_width("output_size", self.output_size))
            if self.transform is None:
                problem = "output_size declares the size that a transform gives, but there is no transform."
                raise InputError(f'{problem} To resize, pass shapes=[(height, width)] and shape_mode="resize".')

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def padding(self) -> Any:
        """`pad_value` as a number or the name of a fill."""
        if self.pad_value is None:
            return MEAN if self.normalises else BACKGROUND
        return self.pad_value.get(AFTER_TRANSFORM) if isinstance(self.pad_value, Mapping) else self.pad_value

    @property
    def pads_in_file_units(self) -> bool:
        """Whether `pad_value` is a number that means a shade of the files."""
        return not isinstance(self.pad_value, str | Mapping | None)


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """What happens to a whole batch. A `data_format` of `None` is left to the framework."""

    batch_transform: Any = option(None, hashed=False)
    return_mask: bool = option(False, saved=True)
    data_format: str | None = option(None, saved=True, hashed=False)
    map_batch: Any = option(None, hashed=False)
    batch_norm: str = option("auto", kept=True)

    def __post_init__(self) -> None:
        one_of("batch_norm", self.batch_norm, ("auto", "as_is"))
        one_of("return_mask", self.return_mask, (True, False))
        one_of("data_format", self.data_format, ("channels_first", "channels_last", None))
        if self.batch_transform is not None:
            errors.takes_rng("batch_transform", self.batch_transform)
        if self.map_batch is not None and not callable(self.map_batch):
            raise InputError(f"map_batch must be a function of (x, y, info), not {type(self.map_batch).__name__}.")

    @property
    def channels_first(self) -> bool:
        return self.data_format == "channels_first"


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """How rows become batches. `batch_size` and `pixels_per_batch` are for each rank.

    Under `"resize"`, an image gets the shape that is nearest in the logarithms of its aspect and, times `area_weight`,
    of its area. At a weight of 1, that aspect is the one after sizing, and otherwise the file's. Without
    `keep_detail`, an image is enlarged from its size after sizing. Older configs set both.
    """

    batch_size: int | None = option(None, saved=True, hashed=False)
    shuffle: bool = option(True)
    seed: int = option(0, saved=True)
    max_shapes: int | str | None = option(AUTO, hashed=False)
    shapes: Any = option(None, saved=True, hashed=False)
    shape_mode: str = option("pad", saved=True)
    area_weight: float = option(AREA_WEIGHT, saved=True, hashed=False, public=False)
    keep_detail: bool = option(True, saved=True, public=False)
    multiple_of: int = option(1, saved=True)
    pixels_per_batch: int | None = option(None, saved=True)
    remainder: str = option("keep")
    balance: Any = option(None)
    repeat_col: Any = option(None)
    batch_format: str | None = option(None, saved=True, public=False)  # Only `BucketLoader` takes it.
    scales: Any = option(None)
    crop: Size | None = option(None)
    align: str = option("center", saved=True)
    patch_size: int | None = option(None, saved=True)
    tokens_per_row: int | None = option(None, saved=True)
    images_per_row: int | None = option(None, saved=True, hashed=False)

    def __post_init__(self) -> None:
        if isinstance(self.max_shapes, str):
            if self.max_shapes != AUTO:
                raise InputError(f'max_shapes must be "auto", None or a whole number, not {self.max_shapes!r}.')
            if not self.shuffle or any(each is not None for each in (self.shapes, self.crop, self.patch_size)):
                object.__setattr__(self, "max_shapes", None)
        for name in ("batch_size", "max_shapes", "pixels_per_batch"):
            if (value := getattr(self, name)) is not None and (name, value) != ("max_shapes", AUTO):
                whole_number(name, value)
        whole_number("seed", self.seed, minimum=0)
        whole_number("multiple_of", self.multiple_of, maximum=_LONGEST_SIDE)
        one_of("shuffle", self.shuffle, (True, False))
        one_of("shape_mode", self.shape_mode, SHAPE_MODES)
        one_of("remainder", self.remainder, ("keep", "drop", "fill"))
        one_of("align", self.align, ("center", "top_left", "random"))
        one_of("batch_format", self.batch_format, (*BATCH_FORMATS, None))
        if self.balance is not None and self.repeat_col is not None:
            raise InputError("balance and repeat_col both say how often a row comes. Give only one of them.")
        if self.shapes is not None:
            self._check_shapes()
        if self.scales is not None:
            self._check_scales()
        if self.crop is not None:
            object.__setattr__(self, "crop", self._checked_shape("crop", self.crop))
        if (self.patch_size, self.tokens_per_row, self.images_per_row) != (None, None, None):
            self._check_packing()

    def _check_packing(self) -> None:
        for name in ("patch_size", "tokens_per_row"):
            if getattr(self, name) is None:
                raise InputError(f"Patch packing needs both patch_size and tokens_per_row, but {name} is missing.")
            whole_number(name, getattr(self, name), maximum=_MOST_TOKENS)
        if self.images_per_row is not None:
            whole_number("images_per_row", self.images_per_row, maximum=self.tokens_per_row)
        for name in ("max_shapes", "shapes", "pixels_per_batch", "scales", "batch_format"):
            if getattr(self, name) is not None:
                raise InputError(f"With patch_size, all batches have one shape, so {name} does not apply. Omit it.")

    def _check_scales(self) -> None:
        if np.ndim(self.scales) != 1 or not len(self.scales):
            raise InputError(f"scales must be a list of factors, such as (0.5, 0.75, 1), not {self.scales!r}.")
        scales = tuple(finite_number("Each of scales", scale) for scale in self.scales)
        if min(scales) <= 0 or max(scales) > _LARGEST_SCALE:
            raise InputError(f"scales are factors above 0 and up to {_LARGEST_SCALE}, not sizes; got {self.scales!r}.")
        object.__setattr__(self, "scales", scales)

    def _check_shapes(self) -> None:
        if self.max_shapes is not None:
            raise InputError("Give max_shapes to have shapes chosen, or shapes to give them by hand; not both.")
        if not hasattr(self.shapes, "__len__") or not len(self.shapes):
            raise InputError(f"shapes must be a list of (height, width), not {self.shapes!r}.")
        for shape in self.shapes:
            self._checked_shape("each of shapes", shape)

    def _checked_shape(self, name: str, shape: Any) -> Size:
        sides = height_and_width(name, shape)
        whole_number(f"Each side in {name}", max(sides), maximum=_LONGEST_SIDE)
        if any(side % self.multiple_of for side in sides):
            raise InputError(f"The shape {sides} is not a multiple of multiple_of={self.multiple_of}.")
        return sides


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """Where decoded images are kept. It never changes the bytes of a batch."""

    cache: int | str | None = option(AUTO, kept=True)
    pack: files.PathLike | None = option(None, hashed=False)

    def __post_init__(self) -> None:
        if self.cache not in (None, AUTO) and self.pack is not None:
            raise InputError("A pack is already decoded, and the system keeps it in memory. Leave out cache.")
        self.cache_bytes()

    def cache_bytes(self) -> int | None:
        """The size of the cache, if the user gave one."""
        if self.cache in (None, AUTO) or not isinstance(self.cache, str | bool):
            return None if self.cache in (None, AUTO) else whole_number("cache", self.cache)
        if (size := _BYTES.fullmatch(str(self.cache))) is None:
            raise InputError(f'cache must be "auto", None, a size such as "2GB", or bytes, not {self.cache!r}.')
        power = " kmgt".index((size[2] or " ").lower())
        return whole_number("cache", int(float(size[1]) * (1024 if size[3] else 1000) ** power))


@dataclass(frozen=True, kw_only=True)
class ProcessOptions:
    """The workers, and this process's place among others. `None` leaves a choice to the loader or the framework."""

    workers: int | None = option(None, kept=True)
    use_multiprocessing: bool | None = option(None, kept=True)
    max_queue_size: int = option(10, kept=True)
    rank: int | None = option(None, kept=True)
    world_size: int | None = option(None, kept=True)

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number("workers", self.workers, minimum=0)
        one_of("use_multiprocessing", self.use_multiprocessing, (None, True, False))
        whole_number("max_queue_size", self.max_queue_size)
        if (self.rank is None) != (self.world_size is None):
            raise InputError("Give both rank and world_size, or neither to have them found from the running engine.")


@dataclass(frozen=True)
class Options:
    table: TableOptions = TableOptions()
    fields: FieldOptions = FieldOptions()
    pixels: PixelOptions = PixelOptions()
    sample: SampleOptions = SampleOptions()
    batch: BatchOptions = BatchOptions()
    plan: PlanOptions = PlanOptions()
    store: StoreOptions = StoreOptions()
    processes: ProcessOptions = ProcessOptions()

    def __post_init__(self) -> None:
        round_down = self.plan.batch_format == TRANSFORMERS and self.pixels.min_side is not None
        object.__setattr__(self, "pixels", replace(self.pixels, round_down=round_down))
        if self.plan.patch_size is None:
            return
        if self.batch.return_mask:
            raise InputError('With patch_size, x["segments"] marks the padding. Leave out return_mask.')
        if self.batch.batch_transform is not None:
            raise InputError("Patches are no whole images for batch_transform. Use transform= or map_batch=.")
        if taken := set(PATCH_KEYS).intersection(self.fields.inputs or ()):
            raise InputError(f"With patch_size, x has the key {taken.pop()!r} already. Rename that column of inputs.")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        return cls().override(**keywords)

    def override(self, **keywords: Any) -> "Options":
        grouped: dict[str, dict[str, Any]] = {}
        layers = [keywords.get("settled") or {}, self.fields.settled or {}]
        for name in (name for name in OF_EACH_PICTURE if isinstance(keywords.get(name), Mapping)):
            layers.append({key: {name: value} for key, value in keywords[name].items() if key != IMAGE_KEY})
            keywords[name] = keywords[name].get(IMAGE_KEY, getattr(self.pixels, name))
        for key, values in (item for layer in layers for item in layer.items()):
            settled = keywords["settled"] = dict(keywords.get("settled") or {})
            settled[key] = {**settled.get(key, {}), **values}
        for name, value in keywords.items():
            if name not in _OWNERS:
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            grouped.setdefault(_OWNERS[name][0], {})[name] = value
        return replace(self, **{topic: replace(getattr(self, topic), **values) for topic, values in grouped.items()})

    def transforms(self) -> dict[str, Any]:
        """The user's functions that are given, in the order in which they run."""
        given = self.sample.transform, self.batch.batch_transform, self.batch.map_batch
        return {name: function for name, function in zip(TRANSFORMS, given, strict=True) if function is not None}

    def keywords(self, trait: str) -> dict[str, Any]:
        """The options that are `"saved"`, `"kept"` or `"hashed"`; see `option`."""
        return {name: getattr(getattr(self, _OWNERS[name][0]), name) for name in options_that_are(trait)}


_OWNERS = {each.name: (topic.name, each) for topic in fields(Options) for each in fields(topic.type)}  # type: ignore[arg-type]


def options_that_are(trait: str) -> list[str]:
    return [name for name, (_, each) in _OWNERS.items() if each.metadata[trait]]
