"""All options of a loader. Each one belongs to one small dataclass, which checks it."""

from dataclasses import Field, dataclass, fields, replace
from typing import Any

from keras_buckets import files
from keras_buckets.checks import one_of, option
from keras_buckets.errors import InputError
from keras_buckets.fields.options import FieldOptions
from keras_buckets.fields.raster import ImagePixels
from keras_buckets.load.patch_layout import PATCH_KEYS
from keras_buckets.load.sample import SampleOptions
from keras_buckets.load.transforms import takes_rng
from keras_buckets.pixels.arrays import value_range
from keras_buckets.pixels.options import PixelOptions
from keras_buckets.plan.placement import Placement
from keras_buckets.plan.step import AUTO, PlanOptions
from keras_buckets.store.cache import parse_budget
from keras_buckets.workers.pool import WorkerOptions


@dataclass(frozen=True)
class TableOptions:
    """How the table's names lead to files, and how files that are not indexed yet are read."""

    directory: files.PathLike | None = option(None, kept=True)
    x_col: Any = option("filename", saved=True)
    storage_options: files.StorageOptions = option(None, kept=True)
    exif: str | None = option(None, saved=True)
    dpi: float | str | None = option(None, saved=True)


@dataclass(frozen=True)
class BatchOptions:
    """What happens to a whole batch. A `data_format` of `None` is left to the face."""

    batch_transform: Any = None
    return_mask: bool = option(False, saved=True)
    data_format: str | None = option(None, saved=True)
    map_batch: Any = None
    batch_norm: str = option("auto", kept=True)

    def __post_init__(self) -> None:
        one_of("batch_norm", self.batch_norm, ("auto", "as_is"))
        one_of("return_mask", self.return_mask, (True, False))
        one_of("data_format", self.data_format, ("channels_first", "channels_last", None))
        if self.batch_transform is not None:
            takes_rng("batch_transform", self.batch_transform)
        if self.map_batch is not None and not callable(self.map_batch):
            raise InputError(f"map_batch must be a function of (x, y, info), not {type(self.map_batch).__name__}.")

    @property
    def channels_first(self) -> bool:
        return self.data_format == "channels_first"


@dataclass(frozen=True)
class StoreOptions:
    """Where decoded images are kept. It never changes the bytes of a batch."""

    cache: int | str | None = option(None, kept=True)
    pack: files.PathLike | None = None

    def __post_init__(self) -> None:
        if self.cache is not None and self.pack is not None:
            raise InputError("A pack is already decoded, and the system keeps it in memory. Leave out cache.")
        if self.cache is not None:
            parse_budget(self.cache)


@dataclass(frozen=True)
class RankOptions:
    """The rank and world size that the user gave, which override those of the running framework."""

    rank: int | None = option(None, kept=True)
    world_size: int | None = option(None, kept=True)

    def __post_init__(self) -> None:
        if (self.rank is None) != (self.world_size is None):
            raise InputError("Give both rank and world_size, or neither to have them found from the running engine.")


@dataclass(frozen=True)
class Options:
    """The options of `BucketSequence` and `BucketLoader`, by the step that uses them."""

    table: TableOptions
    fields: FieldOptions
    pixels: PixelOptions
    sample: SampleOptions
    batch: BatchOptions
    plan: PlanOptions
    store: StoreOptions
    workers: WorkerOptions
    ranks: RankOptions

    def __post_init__(self) -> None:
        if self.plan.patch_size is None:
            return
        if self.batch.return_mask:
            raise InputError('With patch_size, x["segments"] marks the padding. Leave out return_mask.')
        if self.batch.batch_transform is not None:
            raise InputError(
                "A batch of patches holds no whole images for batch_transform. Use transform= or map_batch=."
            )
        if taken := set(PATCH_KEYS).intersection(self.fields.inputs or ()):
            raise InputError(f"With patch_size, x has the key {taken.pop()!r} already. Rename that column of inputs.")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        """Build the options from the keywords that the constructors take."""
        grouped = _grouped(keywords)
        return cls(**{part.name: part.type(**grouped.get(part.name, {})) for part in fields(cls)})  # type: ignore[operator]

    def override(self, **keywords: Any) -> "Options":
        """A copy with some of the constructors' keywords changed."""
        changed = {part: replace(getattr(self, part), **values) for part, values in _grouped(keywords).items()}
        return replace(self, **changed)

    @property
    def placement(self) -> Placement:
        """A crop is padded to its size, unless a transform gives another size after it."""
        plan, output_size = self.plan, self.sample.output_size
        shape_mode = "pad" if plan.crop is not None and output_size is None else plan.shape_mode
        return Placement(shape_mode, plan.align, plan.crop, output_size, plan.seed)

    def image(self) -> ImagePixels:
        """The input as the workers write it. With a batch transform, rescaling has to wait until after that."""
        pixels, sample, batch = self.pixels, self.sample, self.batch
        rescale = sample.rescale if batch.batch_transform is None else None
        only_capped = not pixels.measures() and self.plan.scales is None
        planar = batch.channels_first and self.plan.patch_size is None
        return ImagePixels(pixels.channels, pixels.dtype, pixels.filter, sample.padding, rescale, planar, only_capped)

    def for_targets(self) -> "Options":
        """These options with exact sizes in place of automatic shapes, if the targets call for that."""
        exact = self.plan.max_shapes == AUTO and not self.fields.pads_unasked()
        return self.override(max_shapes=None) if exact else self

    def check_pixel_values(self) -> None:
        """Refuse what does not suit the images' channels and dtype, once those are known."""
        pixels, pad_value = self.pixels, self.sample.pad_value
        least, greatest = value_range(pixels.dtype)
        if self.sample.pads_in_file_units:
            scaled = isinstance(pad_value, float) and 0 < pad_value <= 1 and self.sample.transform is not None
            if not least <= pad_value <= greatest or (scaled and not pixels.dtype.startswith("float")):
                raise InputError(
                    f"pad_value is in the files' units, {least} to {greatest}, whatever a transform or rescale makes "
                    f"of them. It cannot be {pad_value}."
                )
        resampled = pixels.max_side or pixels.measures() or self.plan.scales or self.plan.shape_mode == "resize"
        if resampled and (pixels.color_mode, pixels.dtype) == (4, "uint8") and pixels.filter != "nearest":
            raise InputError('Resizing would take the fourth channel of uint8 for opacity. Pass dtype="float32".')

    def keywords(self, mark: str) -> dict[str, Any]:
        """The options that are marked `"saved"` or `"kept"`; see `checks.option`."""
        return {name: getattr(getattr(self, _OWNERS[name][0]), name) for name in marked(mark)}


_OWNERS: dict[str, tuple[str, Field[Any]]] = {
    each.name: (part.name, each)
    for part in fields(Options)
    for each in fields(part.type)  # type: ignore[arg-type]
}


def marked(mark: str) -> list[str]:
    """The names of the options that are marked `"saved"` or `"kept"`."""
    return [name for name, (_, each) in _OWNERS.items() if each.metadata.get(mark)]


def is_option(name: str) -> bool:
    """Whether the constructors take this keyword."""
    return name in _OWNERS


def _grouped(keywords: dict[str, Any]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for name, value in keywords.items():
        if name not in _OWNERS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        grouped.setdefault(_OWNERS[name][0], {})[name] = value
    return grouped
