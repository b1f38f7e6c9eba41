"""Pickled tables: written so that older pandas opens them, read so that they cannot run code."""

import io
import pickle
import re
from typing import Any, cast

import pandas as pd

from keras_buckets.errors import InputError

_NUMPY = {
    "multiarray": "_reconstruct scalar",
    "numeric": "_frombuffer",
}
_ALLOWED = {
    "builtins": "slice complex set frozenset bytearray range",
    "_codecs": "encode",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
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
    Hour Minute Second
    """.split()
)


class _TableUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        from_pandas = name in _PANDAS and _PANDAS_MODULES.fullmatch(module)
        if not from_pandas and name not in _ALLOWED.get(module, "").split():
            raise InputError(
                f"it would call {module}.{name}, which a table does not need. Nothing was run. "
                "If you trust the file, open it with read_index(path, trust_pickle=True)"
            )
        return super().find_class(module, name)


def load(data: bytes, *, trusted: bool) -> pd.DataFrame:
    """The DataFrame in a pickle."""
    table = pd.read_pickle(io.BytesIO(data)) if trusted else _TableUnpickler(io.BytesIO(data)).load()
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"it holds a {type(table).__name__}, not a DataFrame")
    return table


def dump(table: pd.DataFrame) -> bytes:
    """A pickle that pandas 2.2 opens without pyarrow: text and categories as objects, column names too."""
    plain = table.copy()
    for position, dtype in enumerate(table.dtypes):
        if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype | pd.ArrowDtype):
            plain.isetitem(position, cast(Any, table.iloc[:, position].astype(object)))
    plain.columns = pd.Index(list(table.columns), dtype=object)
    plain.attrs = {}
    return pickle.dumps(plain, protocol=5)
