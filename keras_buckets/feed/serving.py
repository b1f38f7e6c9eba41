"""One image at a time, as training saw it."""

import contextvars
import functools
import io
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets.arrays import Size, oriented_size
from keras_buckets.config import ConfigLike, keywords_from
from keras_buckets.errors import SERVING, ImageError, InputError, counted, whole_number, within_limit
from keras_buckets.feed.arrange import arrange, check_batch_format
from keras_buckets.fields.base import Field, WorkerField
from keras_buckets.fields.classes import InputColumn
from keras_buckets.fields.collection import Fields
from keras_buckets.formats import registry
from keras_buckets.formats.base import Header
from keras_buckets.formats.registry import read_headers
from keras_buckets.index.scan import chosen_reading
from keras_buckets.load.assemble import Assembler, Loaded
from keras_buckets.load.sample import Forms, SampleJob, Task, adopt, layout_of
from keras_buckets.options import Options
from keras_buckets.pixels.decode import RefBlock, as_image_error, options_for
from keras_buckets.plan.base import PlanInput, Step
from keras_buckets.plan.patches import kind_of_plan
from keras_buckets.plan.placement import Placement
from keras_buckets.plan.sizing import sized
from keras_buckets.sources import source_for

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
        self, config: ConfigLike, *, exif: str | None = None, dpi: float | None = None, **overrides: Any
    ) -> None:
        if unusable := [name for name in ("max_shapes", "scales", "pack") if overrides.get(name) is not None]:
            raise InputError(f"{unusable[0]} needs a whole table, but a Preprocessor sees one image. Leave it out.")
        self._construction = config, exif, dpi, overrides
        keywords = keywords_from(config, {**overrides, "exif": exif, "dpi": dpi})
        options = Options.from_keywords(**keywords | {"batch_size": 1, "remainder": "keep", "on_error": "raise"})
        check_batch_format(options)
        self._reading = chosen_reading({}, exif=options.table.exif, dpi=options.table.dpi)
        self._options = options = replace(options, pixels=options_for(options.pixels))
        self._fields, self._forms = Fields(options, labelled=False), Forms()
        self.class_names, self._job = options.fields.class_names, SampleJob(self._fields.in_workers, options)
        self._planned = functools.lru_cache(_REMEMBERED_SIZES)(self._plan_for)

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
        return contextvars.copy_context().run(self._prepare, image, page, inputs or {})

    def _prepare(self, image: Any, page: int | None, inputs: Mapping[str, Any]) -> Any:
        options, given, _ = self._options, dict[str, bytes](), SERVING.set(True)
        if set(inputs) != set(wanted := options.fields.inputs or ()):
            raise InputError(f"The model takes the inputs {list(wanted)} beside the image, but got {list(inputs)}.")
        page = page if page is None else whole_number("page", page, minimum=0)
        with as_image_error(name := _keep(image, "The image", given)):
            pages = read_headers(io.BytesIO(given[name]), dpi=self._reading["dpi"])
            if (page is None and len(pages) > 1) or (page or 0) >= len(pages):
                raise ImageError(f"it has {counted(len(pages), 'page')}. Choose one with page=, from 0")
            header = pages[page or 0] if self._reading["exif"] == "apply" else Header(*pages[page or 0].size)
            size = oriented_size(header.shown_size, orientation := header.orientation)
            stored, planned, step, placement, assembler = self._planned(size)
        ref = RefBlock([0], [name], [[*size, *stored, len(given[name]), orientation, page or 0, 0]], None)
        task, served = Task(ref, [[None]], [planned], placement), dict[Field, Any]()
        for key, field in list(self._fields.inputs.items())[1:]:
            if not isinstance(field, InputColumn):
                task.cells.append([(_keep(inputs[key], f"The input {key!r}", given), False)])
            elif isinstance(field, WorkerField):
                task.cells.append([field.served(inputs[key])])
            else:
                served[field] = field.served(inputs[key])[None]
        if options.sample.transform is not None and not self._forms:
            self._forms = self._job.probe(task, given) or {}
            adopt(self._fields.in_workers, self._forms)
        layout = layout_of(step, self._fields.in_workers, options.plan.patch_size)
        task, buffer = task._replace(step=step, layout=layout, forms=self._forms), np.empty(layout.size(), np.uint8)
        self._job.fill(task, buffer, given)
        loaded = Loaded(step, layout.arrays(buffer), [], lambda: [task.warps(0, ref.refs()[0])])
        return arrange(assembler(loaded, 0, served), options).x

    def _plan_for(self, size: Size) -> tuple[list[int], list[int], Step, Placement, Assembler]:
        """The stored and the planned size of an image of this size, and its batch, as in a table of one row."""
        options, sizes, one_size = self._options, np.array([size], np.int64), self._options.sample.output_size
        planned, stored = sized(sizes, options.pixels), sized(sizes, options.pixels, stored=True)
        within_limit("MAX_PIXELS", math.prod(planned[0].tolist()), "pixels after sizing")
        within_limit("MAX_ENLARGED_PIXELS", int(planned.prod() - sizes.prod()), "pixels that sizing would add")
        rows = PlanInput(planned, sizes) if one_size is None else PlanInput(np.array([one_size]), fixed=True)
        plan = kind_of_plan(options.plan)(rows, options.plan)
        stored = np.maximum(stored, np.minimum(plan.placed()[0][0], sizes)) if plan.enlarges else stored
        step, placement = plan.step(0, 0), Placement.of(plan, one_size)
        layout = layout_of(step, self._fields.in_workers, options.plan.patch_size)
        within_limit("MAX_BATCH_BYTES", layout.size(), "bytes in its batch")
        return stored[0].tolist(), planned[0].tolist(), step, placement, Assembler(options, self._fields, plan, {})


def _keep(image: Any, name: str, given: dict[str, bytes]) -> str:
    """Add the bytes of a client's image to `given`, and return the name under which they are."""
    if isinstance(image, str):
        problem = f"{name} is a str, which is never opened, since a client could name any file with it."
        raise ImageError(f"{problem} Pass the image's bytes, or a pathlib.Path for a file of your own.")
    if not (is_path := isinstance(image, os.PathLike)) and not registry.is_image(image):
        raise InputError(f"{name} must be bytes, a Path, a PIL image or an array, not {type(image).__name__}.")
    with as_image_error(name := os.path.abspath(os.path.expanduser(image)) if is_path else name):
        given[name] = source_for(name).read(name) if is_path else b"".join(registry.file_parts(image))
    return name
