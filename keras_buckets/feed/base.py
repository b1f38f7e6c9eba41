"""The base class of `BucketSequence` and `BucketLoader`, which are called the two faces of the loader."""

import copy
import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from keras_buckets import files
from keras_buckets.checks import one_of
from keras_buckets.config import keywords_from, make_config
from keras_buckets.errors import InputError
from keras_buckets.feed import logits, predict, results, subclasses
from keras_buckets.feed.ranks import Engine
from keras_buckets.fields import text
from keras_buckets.fields.restoring import OutputGeometry
from keras_buckets.index.build import IndexLike
from keras_buckets.index.columns import find_column
from keras_buckets.index.measure import is_index
from keras_buckets.index.reading import check_reading, chosen_reading, reading_of
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.loader import Loader
from keras_buckets.nested import to_numpy
from keras_buckets.options import Options
from keras_buckets.plan.patches import PatchPlan
from keras_buckets.plan.summary import Summary


# This is not a property, so that a subclass can keep an attribute of the same name.
class _Table:
    """The index, with a row for each image or page. Changing it does not change any batch."""

    def __get__(self, face: "Face | None", kind: Any = None) -> Any:
        if face is None:
            return self
        if face._table_copy is None:
            face._table_copy = face._bucket_loader.table.copy()
        return face._table_copy


class Face:
    """Presents a `Loader` in the form that one framework needs.

    `_options` holds the options as the user gave them. The loader holds them with all defaults filled in.
    """

    _options: Options
    _bucket_loader: Loader
    _engine: Engine
    _table_copy: pd.DataFrame | None = None
    # A face that is made from a config may have a table without labels, and then it serves new images.
    _from_config = _labels_optional = False
    # While `like` runs a subclass's constructor again, this holds the table and options that the copy must get.
    _imposed: tuple[pd.DataFrame, str, Options] | None = None
    table = _Table()
    _left_behind: Collection[str] = ()  # The attributes that `like` did not copy, since they describe other rows.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        subclasses.remember_construction(cls)

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in self._left_behind:
                raise InputError(
                    f"like() did not copy {type(self).__name__}'s attribute {name!r}, because it seems to hold a value "
                    f"for each row of the old table. Set {name} on the result of like, or derive it in the constructor."
                )
            return object.__getattribute__(self, name)

    def _find_engine(self) -> Engine:
        raise NotImplementedError

    def _default_data_format(self) -> str:
        raise NotImplementedError

    def _begin_at_epoch(self, epoch: int) -> None:
        """Start the position at `epoch`, for a new loader."""
        raise NotImplementedError

    def _advise(self) -> None:
        raise NotImplementedError

    def predict(self, model: Any, *, original_size: bool = False) -> Any:
        raise NotImplementedError

    def _open(self, index: IndexLike, options: Options) -> None:
        subclasses.note_index(self, index)
        self._start_with_table(*(self._imposed or (*open_table(index, options), options)), epoch=0)

    def _start_with_table(self, table: pd.DataFrame, folder: str, options: Options, *, epoch: int) -> None:
        self._options = options
        self._build_loader(table, folder, self._own_engine(self._find_engine()), epoch)
        self._advise()

    def _own_engine(self, found: Engine) -> Engine:
        return found.overridden(self._options.ranks.rank, self._options.ranks.world_size)

    def _build_loader(self, table: pd.DataFrame, folder: str, engine: Engine, epoch: int) -> None:
        options = self._options_for(table)
        serving = self._from_config and not options.fields.has_targets()
        fill_rare = options.plan.remainder == "fill" or not serving
        self._use(Loader(table, folder, options, engine.ranks, fill_rare=fill_rare), engine, epoch)
        if not self._from_config:  # Otherwise the table may serve only for predicting.
            self._bucket_loader.targets.refuse_faults()

    def _use(self, loader: Loader, engine: Engine, epoch: int) -> None:
        self._bucket_loader, self._plan, self._engine, self._table_copy = loader, loader.plan, engine, None
        self._begin_at_epoch(epoch)

    def _options_for(self, table: pd.DataFrame) -> Options:
        """The options that apply to this table."""
        options = self._options.override(data_format=self._options.batch.data_format or self._default_data_format())
        if self._labels_optional and all(find_column(table, name) is None for name in options.fields.columns()):
            return options.override(y_col=None, label_mode=None, weight_col=None, class_weight=None)
        return options

    def _predicting(self, engine: Engine, model: Any, epoch: int) -> Self:
        """Return a copy that gives each row once, in this process alone.

        It is a copy of `self`, so that a subclass's `__getitem__` also prepares the batches for predicting.
        """
        engine, other = engine.alone(), copy.copy(self)
        other._use(self._loader_for_predicting(engine, model), engine, epoch)
        return other

    def _loader_for_predicting(self, engine: Engine, model: Any) -> Loader:
        loader = self._bucket_loader
        full, crop = predict.needs_full_batches(model), predict.needs_the_crop(model, loader.options)
        return loader.for_predicting(engine.ranks, full=full, crop=crop)

    def _outputs(self, run: Callable[[Any], Any], original_size: bool, epoch: int) -> Any:
        """Call `run(x)` on every batch of a copy from `_predicting`, and return the results in the table's order."""
        geometry = OutputGeometry(self._options.fields, self._bucket_loader.options, original_size=original_size)
        return predict.in_table_order(self, self._bucket_loader, epoch, run, geometry)

    @property
    def class_names(self) -> Any:
        """The classes in the order of their numbers. It is a dict for several outputs, and `None` without classes."""
        return copy.copy(self._bucket_loader.targets.class_names)

    def summary(self) -> Summary:
        """Return figures about one epoch, as an object that prints as a table."""
        return self._bucket_loader.summary()

    def predict_table(self, model: Any, *, top_k: int = 1, from_logits: bool | None = None) -> pd.DataFrame:
        """Return a copy of the table with the columns `predicted` and `confidence`.

        Depending on `label_mode`, `predicted` is a class name, a list of class names, a number or a text. Numbers have
        no confidence. With several outputs or columns of labels, each gets its own column, such as `predicted_age`.

        Args:
            model: A model, or any function that takes a batch's `x`.
            top_k: The number of classes to give. The second likeliest is in `predicted_2` and `confidence_2`, and so
                on.
            from_logits: Whether the scores are logits and not probabilities. By default the model's last layer or its
                loss tells. If neither does, the likeliest of several classes comes without a confidence.
        """
        outputs = self._options.fields.outputs()
        names = self.class_names if isinstance(self.class_names, dict) else dict.fromkeys(outputs, self.class_names)
        wanted = {key: results.Output(column, mode, names.get(key)) for key, (column, mode, _) in outputs.items()}
        one_of("from_logits", from_logits, (True, False, None))
        order = getattr(model, "output_names", None)
        with logits.watching(model) as kinds:
            request = results.Request(top_k, from_logits, kinds, order)
            return results.as_table(self._bucket_loader.table, wanted, lambda: self.predict(model), request)

    def decode_text(self, outputs: Any) -> list[str]:
        """Return the strings that `outputs` stand for, under `label_mode="text"`.

        `outputs` is a batch's `y`, or a model's scores in the shape (lines, steps, classes). From scores, the likeliest
        character of each step is taken, and repeats and blanks are removed.
        """
        names = self.class_names
        if isinstance(names, dict):
            names = next((each for each in names.values() if each and each[0] == ""), None)
        if not names or names[0] != "":
            raise InputError('decode_text needs a sequence with label_mode="text", or one made from it with like.')
        return text.decode(list(map(to_numpy, outputs)) if isinstance(outputs, list) else to_numpy(outputs), names)

    def get_config(self) -> dict[str, Any]:
        """Return the classes, colour mode, scaling, sizes, shapes and padding as JSON values, for `from_config`."""
        loader = self._bucket_loader
        resolved, plan = loader.options, loader.plan
        options = self._options.override(
            **reading_of(loader.table, resolved.table.x_col),
            class_names=self.class_names,
            batch_size=plan.batch_size,
            shapes=plan.chosen,
            max_shapes=None,
            images_per_row=plan.slots if isinstance(plan, PatchPlan) else None,
            interpolation=resolved.pixels.filter,
            color_mode=resolved.pixels.color_mode,
            dtype=resolved.pixels.dtype,
            data_format=resolved.batch.data_format,
        )
        return make_config(options, subclasses.changing_batches(type(self)))

    def _inherits(self, overrides: Mapping[str, Any]) -> None:
        self._from_config, self._labels_optional = True, "y_col" not in overrides

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | files.PathLike, index: IndexLike, **overrides: Any) -> Self:
        """Do what `like` does, from a saved config.

        Args:
            config: The result of `get_config`, or the name of a JSON file that holds it.
            index: The images to load. They need not have labels.
            overrides: Options that replace those of the config.
        """
        face = cls.__new__(cls)
        face._inherits(overrides)
        face.__init__(index, **keywords_from(config, overrides, subclasses.changing_batches(cls)))  # type: ignore[misc]
        return face

    def like(self, index: IndexLike, **overrides: Any) -> Self:
        """Return batches for validation or serving, in which other images are prepared as these are.

        The result keeps the classes, colour mode, scaling, sizes, shapes and padding. It gives every row once and
        without a weight of its own, so it drops shuffling, `balance`, `weight_col`, `class_weight`, `remainder` and
        `on_error`. It also drops `scales`, `crop`, `align="random"` and the pack. For a subclass, the constructor runs
        again with the new index and its other arguments, which `overrides` may replace too.

        Args:
            index: The images to load. They need not have labels.
            overrides: Options that replace the present ones. If there is a transform or a `map_batch`, you must say
                here which to use, and `None` is a valid answer.
        """
        kept = self._options.keywords("kept")
        if isinstance(index, str | os.PathLike) and os.path.isdir(index):
            del kept["directory"]
        other = copy.copy(self)
        other._inherits(overrides)
        arguments = subclasses.take_own_arguments(self, overrides)
        keywords = keywords_from(self.get_config(), overrides, subclasses.changing_batches(type(self)))
        options = Options.from_keywords(**{**kept, **keywords})
        table, folder = open_table(index, options)
        other._imposed, old = (table, folder, options), self._bucket_loader.table
        same_rows = table[options.table.x_col].tolist() == old[self._options.table.x_col].tolist()
        try:
            if not subclasses.construct_again(other, index, table, arguments, None if same_rows else len(old)):
                other._start_with_table(table, folder, options, epoch=0)
        finally:
            other._imposed = None
        return other

    def close(self) -> None:
        """End the workers and free the cache. They start again if you read another batch. `with` calls this for you."""
        self._bucket_loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def open_table(index: IndexLike, options: Options) -> tuple[pd.DataFrame, str]:
    """The index with absolute names, and the folder that the names in its other columns resolve against."""
    given, x_col = {"exif": options.table.exif, "dpi": options.table.dpi}, options.table.x_col
    is_indexed = isinstance(index, pd.DataFrame) and is_index(index)
    reading, storage = {} if is_indexed else chosen_reading({}, **given), options.table.storage_options
    scan = ScanOptions(options.sample.on_error, storage_options=storage, keep_rows=True, **reading)
    text_cols = options.fields.columns(verbatim_only=True)
    table, folder = open_index(index, x_col=x_col, directory=options.table.directory, options=scan, text_cols=text_cols)
    check_reading(table, x_col, **given)
    return table, folder
