"""The base class of `BucketSequence` and `BucketLoader`."""

import copy
import functools
import os
import types
from collections.abc import Callable, Collection, Mapping, Sized
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import to_numpy
from keras_buckets.config import ConfigLike, keywords_from, make_config
from keras_buckets.errors import InputError, one_of, whole_number
from keras_buckets.feed import predict
from keras_buckets.feed.arrange import Framework
from keras_buckets.feed.predict import PredictionParts
from keras_buckets.feed.ranks import Engine
from keras_buckets.feed.results import predicted_table
from keras_buckets.fields import text
from keras_buckets.fields.collection import SINGLE, label_columns
from keras_buckets.fields.restoring import Scoring
from keras_buckets.index.build import IndexLike
from keras_buckets.index.measure import is_index
from keras_buckets.index.scan import ScanOptions, check_reading, chosen_reading, reading_of
from keras_buckets.index.store import open_index
from keras_buckets.load.loader import Loader
from keras_buckets.load.old_states import migrated
from keras_buckets.options import Options, options_that_are
from keras_buckets.plan.base import Plan
from keras_buckets.plan.summary import Summary
from keras_buckets.state import Cursor, Resumable, State
from keras_buckets.tables.cells import find_column
from keras_buckets.workers.pool import Closing

_OURS = ("_chosen", "_config_only", "_left_behind", "_table_copy")  # Collections that are nothing of a subclass.


class BaseLoader(Resumable, Closing):
    """Presents a `Loader` to one framework. `_options` are the user's own, before any default is filled in."""

    _options: Options
    _bucket_loader: Loader
    _engine: Engine
    _framework: Framework
    _table_copy: pd.DataFrame | None = None
    # One that is made from a config may have a table without labels, and then it serves new images.
    _from_config = _labels_optional = False
    _config_only: Mapping[str, Any] = types.MappingProxyType({})  # A config's options that no constructor takes.
    _left_behind: Collection[str] = ()  # The attributes that `like` did not copy, since they describe other rows.

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in self._left_behind:
                problem = f"like() did not copy {type(self).__name__}'s attribute {name!r}, which describes old rows."
                raise InputError(f"{problem} Set {name} on the result of like, or derive it in on_new_table.")
            return object.__getattribute__(self, name)

    def _begin_at_epoch(self, epoch: int) -> None:
        self._cursor, self._agreed = Cursor(epoch), False

    def _predictor(self, model: Any) -> tuple[Self, Callable[[Any], Any]]:
        """The result of `_predicting`, and what calls the model on one of its `x`."""
        raise NotImplementedError

    def _fingerprint(self, plan: Plan | None = None) -> str:
        return self._bucket_loader.fingerprint(plan)

    def _migrated(self, state: State) -> State:
        return migrated(self._bucket_loader, state)

    def _plan_for(self, engine: Engine) -> None:
        """Plan again, for an engine that was not running at construction."""
        self._bucket_loader.close()
        self._build_loader(self._bucket_loader.table, self._bucket_loader.folder, engine, self._cursor.epoch)

    def _open(self, index: IndexLike, options: Options) -> None:
        options = options.override(**self._config_only)
        self._start_with_table(*open_table(index, options), options, epoch=0)

    def _start_with_table(self, table: pd.DataFrame, folder: str, options: Options, *, epoch: int) -> None:
        self._options = options
        self._build_loader(table, folder, self._own_engine(self._framework.engine()), epoch)
        self._plan.advise(compiling=self._framework.compiles_each_shape)

    def _follow_ranks(self) -> None:
        """Take the ranks of an engine that has started since."""

    def _own_engine(self, found: Engine) -> Engine:
        return found.overridden(self._options.processes)

    def _build_loader(self, table: pd.DataFrame, folder: str, engine: Engine, epoch: int) -> None:
        options = self._options_for(table)
        columns = (find_column(table, name) for name in label_columns(options.fields))
        labelled = not self._labels_optional or any(column is not None for column in columns)
        serving = self._from_config and not (labelled and label_columns(options.fields))
        fill_rare = options.plan.remainder == "fill" or not serving
        self._use(Loader(table, folder, options, engine.ranks, labelled=labelled, fill_rare=fill_rare), engine, epoch)
        if not self._from_config:  # Otherwise the table may serve only for predicting.
            self._bucket_loader.fields.refuse_faults()

    def _use(self, loader: Loader, engine: Engine, epoch: int) -> None:
        if vars(self).get("table") is self._table_copy:  # A subclass may keep a table of its own there.
            vars(self).pop("table", None)
        self._bucket_loader, self._plan, self._engine = loader, loader.plan, engine
        self._begin_at_epoch(epoch)

    def _options_for(self, table: pd.DataFrame) -> Options:
        return self._options.override(data_format=self._options.batch.data_format or self._framework.data_format)

    def _predicting(self, engine: Engine, model: Any) -> Self:
        """A copy of `self`, with a subclass's `__getitem__`, that gives each row once, in this process alone."""
        engine, other = engine.alone(), copy.copy(self)
        other._options = self._options.override(rank=0, world_size=1)
        other._use(self._loader_for_predicting(engine, model), engine, 0)
        return other

    def _loader_for_predicting(self, engine: Engine, model: Any) -> Loader:
        needs = predict.fixed_inputs(model, self._bucket_loader.options)
        loader = self._bucket_loader.for_predicting(engine.ranks, **needs)
        predict.refuse_chance(loader)
        return loader

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The index, with a row for each image or page. Changing it does not change any batch."""
        self._table_copy = self._bucket_loader.table.copy()
        return self._table_copy

    @property
    def class_names(self) -> Any:
        """The classes in the order of their numbers. It is a dict for several outputs, and `None` without classes."""
        return copy.copy(self._bucket_loader.fields.class_names)

    def summary(self) -> Summary:
        """Return figures about the current epoch, as an object that prints as a table."""
        self._follow_ranks()
        return self._bucket_loader.summary(self._cursor.epoch)

    def predict(self, model: Any, *, original_size: bool = False, out: files.PathLike | None = None) -> Any:
        """Return one prediction for each row of the table, in the table's order.

        The result is a NumPy array, or a list if the predictions differ in size. For a model with several outputs,
        there is one such result for each. If an output lies on the pixels, as a mask does, the padding is cut from it.
        Random windows and sizes are left out, and a random transform is refused.

        Args:
            model: A model, or any function that takes a batch's `x`. Under `framework="torch"`, a module runs in
                evaluation mode, on its own device and without gradients.
            original_size: Whether masks, images, boxes and keypoints come back in the pixels of the image files.
            out: A folder to write the predictions to, in parts. A second call goes on where the first ended, and the
                ranks divide the work. The result then gives `(rows, predictions)` for each part, or all by `read()`.
        """
        self._follow_ranks()
        view, run = self._predictor(model)
        predictor = predict.Predictor(view, view._bucket_loader, run, model, original_size)
        if out is None:
            return predictor.result(predictor.predicted(range(len(view))))
        return PredictionParts(predictor, files.absolute(out), self._engine)

    def predict_table(
        self,
        model: Any,
        *,
        top_k: int = 1,
        from_logits: bool | None = None,
        per: str | None = None,
        out: files.PathLike | None = None,
    ) -> pd.DataFrame:
        """Return a copy of the table with the columns `predicted` and `confidence`.

        Depending on `label_mode`, `predicted` is a class name, a list of class names, a number or a text. Numbers have
        no confidence. With several outputs or columns of labels, each gets its own column, such as `predicted_age`.

        Args:
            model: A model, or any function that takes a batch's `x`.
            top_k: The number of classes to give. The second likeliest is in `predicted_2` and `confidence_2`, and so
                on.
            from_logits: Whether the scores are logits and not probabilities. By default the model's last layer or its
                loss tells. If neither does, the likeliest of several classes comes without a confidence.
            per: A column such as `"filename"`. The result has one row for each of its values, from the mean of the
                probabilities or numbers of its rows, and keeps the columns in which those rows agree.
            out: A folder in which the model's outputs are kept, as in `predict`.
        """
        one_of("from_logits", from_logits, (True, False, None))
        scoring = Scoring(whole_number("top_k", top_k), from_logits)
        return predicted_table(self._bucket_loader, functools.partial(self.predict, out=out), model, scoring, per)

    def decode_text(self, outputs: Any, *, output: str | None = None) -> list[str]:
        """Return the strings that `outputs` stand for, under `label_mode="text"`, in reading order.

        Args:
            outputs: A batch's `y`, or a model's scores in the shape (lines, steps, classes). From scores, the likeliest
                character of each step is taken, and repeats and blanks are removed.
            output: The key in `y_col` whose alphabet to use, if several outputs are text.
        """
        names = self.class_names if isinstance(self.class_names, dict) else {SINGLE: self.class_names}
        alphabets = {key: each for key, each in names.items() if each and each[0] == "" and output in (None, key)}
        if len(set(map(tuple, alphabets.values()))) > 1:
            raise InputError(f"The outputs {list(alphabets)} have different alphabets. Name one with output=.")
        if not alphabets:
            raise InputError('decode_text needs an output with label_mode="text", which like and from_config keep.')
        outputs = list(map(to_numpy, outputs)) if isinstance(outputs, list) else to_numpy(outputs)
        return text.decode(outputs, alphabets.popitem()[1], self._options.fields.text_order)

    def get_config(self) -> dict[str, Any]:
        """Return the classes, colour mode, scaling, sizes, shapes and padding as JSON values, for `from_config`."""
        loader = self._bucket_loader
        resolved, plan = loader.options, loader.plan
        options = resolved.override(**reading_of(loader.table, resolved.table.x_col))
        settled = {field.name: field.settled for field in loader.fields.all if field.settled}
        options = options.override(class_names=self.class_names, settled=settled)
        options = options.override(batch_size=plan.batch_size, shapes=plan.chosen, max_shapes=None)
        options = options.override(images_per_row=plan.slots)
        return make_config(options, changing_batches(type(self)))

    @classmethod
    def from_config(cls, config: ConfigLike, index: IndexLike, **overrides: Any) -> Self:
        """Do what `like` does, from a saved config.

        Args:
            config: The result of `get_config`, or the name of a JSON file that holds it.
            index: The images to load. They need not have labels.
            overrides: Options that replace those of the config.
        """
        new, keywords = cls.__new__(cls), keywords_from(config, overrides, changing_batches(cls))
        new._from_config, new._labels_optional = True, "y_col" not in overrides
        hidden = set(options_that_are("saved")) - set(options_that_are("public"))
        new._config_only = {name: keywords.pop(name) for name in hidden & set(keywords)}
        new.__init__(index, **keywords)  # type: ignore[misc]
        return new

    def like(self, index: IndexLike, **overrides: Any) -> Self:
        """Return batches for validation or serving, in which other images are prepared as these are.

        The result keeps the classes, colour mode, scaling, sizes, shapes and padding. It gives every row once and
        without a weight of its own, so it drops shuffling, `balance`, `weight_col`, `class_weight`, `remainder` and
        `on_error`. It also drops `scales`, `crop`, `align="random"` and the pack. For a subclass, it is a copy on
        which `on_new_table` has been called.

        Args:
            index: The images to load. They need not have labels.
            overrides: Options that replace the present ones. If there is a transform or a `map_batch`, you must say
                here which to use, and `None` is a valid answer.
        """
        kept = self._options.keywords("kept")
        if isinstance(index, str | os.PathLike) and os.path.isdir(index):
            del kept["directory"]
        keywords = keywords_from(self.get_config(), overrides, changing_batches(type(self)))
        other, options, old = copy.copy(self), Options.from_keywords(**{**kept, **keywords}), self._bucket_loader
        other._from_config, other._labels_optional = True, "y_col" not in overrides
        other._start_with_table(*open_table(index, options), options, epoch=0)
        if not np.array_equal(other._bucket_loader.table_rows.names, old.table_rows.names):
            copied = (name for name in vars(other) if vars(other)[name] is vars(self).get(name) and name not in _OURS)
            stale = [name for name in copied if has_one_for_each(vars(self)[name], len(old.table))]
            other._left_behind = {*self._left_behind, *stale}
            for name in stale:
                del vars(other)[name]
        other.on_new_table()
        return other

    def on_new_table(self) -> None:
        """`like` calls this on its result. In a subclass, derive here from `self.table` whatever describes the rows.

        Any other attribute that has a value for each row of the old table is an error when it is used.
        """

    def close(self) -> None:
        """End the workers and free the cache. They start again if you read another batch. `with` calls this for you."""
        self._bucket_loader.close()


def open_table(index: IndexLike, options: Options) -> tuple[pd.DataFrame, str]:
    """The index with absolute names, and the folder that the names in its other columns resolve against."""
    given, x_col = {"exif": options.table.exif, "dpi": options.table.dpi}, options.table.x_col
    is_indexed = isinstance(index, pd.DataFrame) and is_index(index)
    reading, storage = {} if is_indexed else chosen_reading({}, **given), options.table.storage_options
    scan = ScanOptions(options.sample.on_error, storage_options=storage, keep_rows=True, **reading)
    text_cols = label_columns(options.fields, verbatim_only=True)
    table, folder = open_index(index, x_col=x_col, directory=options.table.directory, options=scan, text_cols=text_cols)
    check_reading(table, x_col, **given)
    return table, folder


def changing_batches(kind: type[Any]) -> list[str]:
    """The names of the user's classes, among `kind` and its bases, that have their own way to give batches."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith(("keras_buckets.", "keras.")))
    return [each.__name__ for each in own if {"__getitem__", "__iter__"} & vars(each).keys()]


def has_one_for_each(value: Any, rows: int) -> bool:
    """Whether this is a collection with an entry for each row, or a dict or tuple of such."""
    if isinstance(value, str | bytes | type) or not isinstance(value, Sized):
        return False
    if not len(getattr(value, "shape", (1,))) or callable(value):  # A number, or a pipeline of steps.
        return False
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return len(value) == rows or any(has_one_for_each(part, rows) for part in parts)
