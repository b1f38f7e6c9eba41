"""An index that is written with the newest pandas and NumPy opens with the oldest, and without this package.

python tests/old_readers.py write FOLDER    in the one environment, and then
python tests/old_readers.py read FOLDER     in the other
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def unusual_columns():
    days = pd.date_range("2020-01-01", periods=4)
    return {
        "bin": pd.cut([1, 2, 3, 4], 2),
        "range": pd.interval_range(0, 4),
        "day": days,
        "zoned": days.tz_localize("Europe/Paris"),
        "utc": days.tz_localize("UTC"),
        "age": days - days[0],
        "month": pd.period_range("2020-01", periods=4, freq="M"),
        "quarter": pd.Categorical(days.to_period("Q")),
        "count": pd.array([1, None, 3, 4]),
        "sparse": pd.arrays.SparseArray([0, 0, 1, 0]),
        "name": list("abcd"),
        "corners": list(np.eye(4)),
    }


if __name__ == "__main__":
    table, path = pd.DataFrame({"filename": list("abcd"), **unusual_columns()}), Path(sys.argv[2]) / "index.pkl"
    if sys.argv[1] == "write":
        import keras_buckets as kb

        kb.write_index(table.assign(filename=[path.with_name(name) for name in "abcd"]), path)
    else:
        assert pd.read_pickle(path).to_csv() == table.to_csv()
