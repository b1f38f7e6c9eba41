"""Pickled tables: written so that older pandas opens them, read so that they cannot run code."""

import io
import pickle
import re
import zoneinfo
from typing import Any, cast

import pandas as pd

from keras_buckets.errors import InputError, warn
from keras_buckets.tables.cells import NOTES

_NUMPY = {"multiarray": "_reconstruct scalar", "numeric": "_frombuffer"}
_ALLOWED = {
    "builtins": "slice complex set frozenset bytearray range",
    "_codecs": "encode",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "pytz": "_p _UTC FixedOffset",
    "dateutil.tz.tz": "tzutc tzoffset",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    **{f"numpy.{core}.{module}": names for core in ("core", "_core") for module, names in _NUMPY.items()},
    "pyarrow.lib": "_restore_array py_buffer type_for_alias chunked_array",
}
# pandas moves its classes between modules from version to version, so these are allowed by name.
_PANDAS_MODULES = re.compile(r"pandas(\.arrays|\.(core|_libs)(\.[a-z_]+)+)?")
_PANDAS = frozenset(
    """
    DataFrame Series Index RangeIndex MultiIndex DatetimeIndex CategoricalIndex _new_Index _new_DatetimeIndex
    BlockManager SingleBlockManager _unpickle_block __pyx_unpickle_NDArrayBacked Categorical CategoricalDtype
    StringDtype StringArray ArrowStringArray DatetimeArray TimedeltaArray DatetimeTZDtype IntegerArray FloatingArray
    BooleanArray BooleanDtype Float32Dtype Float64Dtype Int8Dtype Int16Dtype Int32Dtype Int64Dtype UInt8Dtype
    UInt16Dtype UInt32Dtype UInt64Dtype NA _unpickle_timestamp _timedelta_unpickle _nat_unpickle __nat_unpickle Day
    Hour Minute Second Interval IntervalArray IntervalDtype IntervalIndex _new_IntervalIndex Period PeriodArray
    PeriodDtype PeriodIndex TimedeltaIndex __pyx_unpickle_IntervalMixin
    Milli Micro Nano Week BusinessDay MonthEnd QuarterEnd YearEnd
    """.split()
)


def _zone_maker(owner: Any, name: str) -> Any:
    """Stands in for `getattr` in a pickle. A table needs that function only to make a time zone."""
    if owner is not zoneinfo.ZoneInfo or name != "_unpickle":
        raise _refusal(f"builtins.getattr for {name}")
    return lambda key, cached: zoneinfo.ZoneInfo(key)


def _refusal(call: str) -> InputError:
    way_out = "If you trust the file, open it with read_index(path, trust_pickle=True)"
    return InputError(f"it would call {call}, which a table does not need. Nothing was run. {way_out}")


class _TablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """pandas 3 adds a flag to the state of its arrays of times, which pandas 2.2 refuses."""
        if not isinstance(value, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray | pd.arrays.PeriodArray):
            return NotImplemented
        function, arguments, state = cast(Any, value).__reduce__()[:3]
        return function, arguments, (*state[:2], {} if isinstance(value, pd.arrays.PeriodArray) else {"_freq": None})


class _TableUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _zone_maker
        from_pandas = name in _PANDAS and _PANDAS_MODULES.fullmatch(module)
        if not from_pandas and name not in _ALLOWED.get(module, "").split():
            raise _refusal(f"{module}.{name}")
        return super().find_class(module, name)


def load(data: bytes, *, trusted: bool) -> pd.DataFrame:
    table = pd.read_pickle(io.BytesIO(data)) if trusted else _TableUnpickler(io.BytesIO(data)).load()
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"it holds a {type(table).__name__}, not a DataFrame")
    return table


def dump(table: pd.DataFrame, name: str) -> bytes:
    """A pickle that pandas 2.2 opens without pyarrow: text and categories as objects, column names too.
    It is read back, so that a cell which `read_index` would refuse is reported now. `name` is the file's."""
    plain, file = table.copy(), io.BytesIO()
    for position, dtype in enumerate(table.dtypes):
        if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype | pd.ArrowDtype | pd.IntervalDtype):
            plain.isetitem(position, cast(Any, table.iloc[:, position].astype(object)))
        elif isinstance(dtype, pd.SparseDtype):
            plain.isetitem(position, table.iloc[:, position].to_numpy())
    plain.columns = pd.Index(list(table.columns), dtype=object)
    plain.attrs = {key: value for key, value in table.attrs.items() if key == NOTES}
    _TablePickler(file).dump(plain)
    try:
        load(file.getvalue(), trusted=False)
    except InputError as error:
        warn(f"The table holds objects of its own, so opening {name} will be refused: {error}. Or store them as text.")
    return file.getvalue()
