"""One image at a time, as training saw it."""

import functools
import io
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.checks import whole_number, within_limit
from keras_buckets.config import keywords_from
from keras_buckets.errors import ImageError, InputError, counted
from keras_buckets.feed.map_batch import BatchInfo, map_batch
from keras_buckets.formats import in_memory
from keras_buckets.formats.headers import HeaderReader
from keras_buckets.index.reading import chosen_reading
from keras_buckets.load.batch_transform import BatchTransform, Parts
from keras_buckets.load.model_inputs import model_inputs, rescaled
from keras_buckets.load.patch_layout import packed_inputs, write_patches
from keras_buckets.load.sample import SampleJob
from keras_buckets.options import Options
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.decode import Decoder
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.plan.patches import over_budget_advice, patch_canvases
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.shapes import assign_shapes, nearest_aspects
from keras_buckets.plan.step import Slots
from keras_buckets.plan.streams import Stream, generator
from keras_buckets.plan.warp import Size, oriented_size
from keras_buckets.sources import source_for

_FIRST = (0, 0, 0)  # Random choices are made as for the first row of the first epoch.
_REMEMBERED_SIZES = 4096


class Preprocessor:
    """Prepares one image at a time for a trained model, with exactly the pixels that training would give.

    It is meant for a server. It imports neither pandas nor a framework, starts no worker, and may be called from many
    threads.

    Args:
        config: The result of `get_config`, or the name of a JSON file that holds it.
        exif: With `"ignore"`, images are taken as they are stored. The default is that of the training index.
        dpi: The resolution of PDF pages. The default is that of the training index.
        overrides: Options that replace those of the config, as in `BucketSequence.from_config`.

    Attributes:
        class_names: The classes in the order of their numbers. It is a dict for several outputs, and `None` without
            classes.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | files.PathLike,
        *,
        exif: str | None = None,
        dpi: float | None = None,
        **overrides: Any,
    ) -> None:
        if unusable := [name for name in ("max_shapes", "scales", "pack") if overrides.get(name) is not None]:
            raise InputError(f"{unusable[0]} needs a whole table, but a Preprocessor sees one image. Leave it out.")
        self._construction = config, exif, dpi, overrides
        options = Options.from_keywords(**keywords_from(config, {**overrides, "exif": exif, "dpi": dpi}))
        reading = chosen_reading({}, exif=options.table.exif, dpi=options.table.dpi)
        self._options = options = replace(options, pixels=options.pixels.for_arrays(None))
        options.check_pixel_values()
        self.class_names = options.fields.class_names
        self._apply_exif, self._dpi, self._headers = reading["exif"] == "apply", reading["dpi"], HeaderReader()
        self._decoder, self._image = Decoder(options.pixels), options.image()
        self._job = SampleJob(self._decoder, [self._image], options.sample)
        self._shapes = None if options.plan.shapes is None else np.array(options.plan.shapes, np.int64)
        self._geometry = functools.lru_cache(_REMEMBERED_SIZES)(self._work_out_geometry)
        self._batch_transform = None
        if options.batch.batch_transform is not None:
            self._batch_transform = BatchTransform(options, {})

    def __reduce__(self) -> tuple[Any, ...]:
        config, exif, dpi, overrides = self._construction
        return functools.partial(type(self), config, exif=exif, dpi=dpi, **overrides), ()

    def __call__(self, image: Any, *, page: int | None = None, inputs: Mapping[str, Any] | None = None) -> Any:
        """Return the `x` of a batch that holds this image alone. An unusable image is an `ImageError`.

        Args:
            image: Bytes, an open binary file, a `pathlib.Path`, a PIL image or an array. A `str` is refused, because a
                client could name any file with it.
            page: For a file with several pages, the one to use, counted from 0.
            inputs: If the model was trained with `inputs=`, a value for each of those columns.
        """
        options, columns = self._options, self._columns(inputs or {})
        page = page if page is None else whole_number("page", page, minimum=0)
        is_path = isinstance(image, os.PathLike)
        if isinstance(image, str):
            raise ImageError(
                "The image is a str, which is never opened, since a client could name any file with it. "
                "Pass the image's bytes, or a pathlib.Path for a file of your own."
            )
        if not is_path and not in_memory.is_image(image):
            raise InputError(f"The image must be bytes, a Path, a PIL image or an array, not {type(image).__name__}.")
        name = os.path.abspath(os.path.expanduser(image)) if is_path else "The image"
        try:
            data = source_for(name).read(name) if is_path else b"".join(in_memory.file_parts(image))
            ref = self._ref(data, name, page)
            warps = self._geometry(ref[2:4])[1]
            within_limit("MAX_BATCH_BYTES", self._image.spec(warps.after.canvas).size(), "bytes in its batch")
            pixels = self._decoder.read_bytes(data, ref)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            raise ImageError(f"{name} cannot be read: {files.reason(error).rstrip('.')}.") from error
        return self._as_batch(self._job.alone(ref, pixels, warps, options.plan.seed, _FIRST), warps, columns)

    def _columns(self, inputs: Mapping[str, Any]) -> dict[str, Pixels]:
        """Convert the inputs as a table's columns are: text to objects, and fractions to float32. Integers stay."""
        names = self._options.fields.inputs or ()
        if set(inputs) != set(names):
            raise InputError(f"The model takes the inputs {list(names)} beside the image, but got {list(inputs)}.")
        arrays = {name: np.array([inputs[name]], object if isinstance(inputs[name], str) else None) for name in names}
        return {name: each.astype(np.float32) if each.dtype.kind in "fb" else each for name, each in arrays.items()}

    def _ref(self, data: bytes, name: str, page: int | None) -> ImageRef:
        pages = self._headers.pages(io.BytesIO(data), dpi=self._dpi)
        if (page is None and len(pages) > 1) or (page or 0) >= len(pages):
            raise ImageError(f"it has {counted(len(pages), 'page')}. Choose one with page=, from 0")
        header = pages[page or 0]
        orientation = header.orientation if self._apply_exif else 1
        size = oriented_size(header[:2], orientation)
        return ImageRef(0, name, *size, *self._geometry(size)[0], len(data), orientation, page or 0, 0)

    def _work_out_geometry(self, size: Size) -> tuple[Size, Warps]:
        """The size at which an image of this size is decoded, and where it then lands. See `BucketPlan`."""
        options, sizes = self._options, np.array([size], np.int64)
        plan, sizing, output_size = options.plan, options.pixels.sizing, options.sample.output_size
        planned = sizing.planned(sizes)
        if plan.patch_size is not None:
            canvas = patch_canvases(
                planned if output_size is None else np.array([output_size]), plan, fixed=bool(output_size)
            )
            if (tokens := int(canvas.prod()) // plan.patch_size**2) > (plan.tokens_per_row or 0):
                raise ImageError(f"it has {tokens:,} patches, more than a row holds. {over_budget_advice(plan)}")
        elif output_size is None and plan.crop is not None:
            canvas = np.array([plan.crop])
        elif output_size is None and sizing.by_aspect and plan.shape_mode == "resize" and self._shapes is not None:
            canvas = nearest_aspects(sizes, planned, self._shapes)
        else:
            fitted = planned if output_size is None else np.array([output_size])
            canvas = assign_shapes(fitted, self._shapes, plan.shape_mode, plan.multiple_of)
        stored, wanted, shape = (tuple(each[0].tolist()) for each in (sizing.stored(sizes), planned, canvas))
        return stored, options.placement.warps(size, 0, wanted, shape, _FIRST)

    def _as_batch(self, image: Pixels, warps: Warps, columns: dict[str, Pixels]) -> Any:
        options, slots = self._options, None
        if options.plan.patch_size is None:
            x = self._as_images(image, warps, columns)
        else:
            first, size = np.zeros(1, np.int64), options.plan.patch_size
            slots = Slots((1, options.plan.images_per_row or 1), first, first, first, np.array([image.shape[:2]]))
            patches = np.empty((1, options.plan.tokens_per_row or 1, size**2 * image.shape[2]), image.dtype)
            write_patches(image, patches[0], size)
            x = packed_inputs(patches, slots, size) | {name: slots.spread(each) for name, each in columns.items()}
        if options.batch.map_batch is None:
            return x
        rng = generator(options.plan.seed, Stream.MAP_BATCH, *_FIRST)
        info = BatchInfo.of(np.zeros(1, np.int64), [warps.both()], rng)
        return map_batch(options.batch.map_batch, x, None, None, info if slots is None else info.in_slots(slots))[0]

    def _as_images(self, image: Pixels, warps: Warps, columns: dict[str, Pixels]) -> Any:
        options, inside = self._options, None
        if options.batch.return_mask:
            inside = np.zeros((1, *warps.after.canvas), bool)
            inside[0][warps.after.target.slices()] = True
        images = np.require(
            (image.transpose(2, 0, 1) if options.batch.channels_first else image)[None], None, ["C", "W"]
        )
        parts = Parts(images, None, {}, None, inside)
        if self._batch_transform is not None:
            parts = rescaled(self._batch_transform(parts, options.plan.seed, _FIRST), options.sample.rescale)
        return model_inputs(parts, columns, options.batch)
