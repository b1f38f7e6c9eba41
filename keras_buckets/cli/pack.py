"""`keras-buckets pack`: decode every image once into one file."""

import os
from argparse import Namespace

from keras_buckets.cli.common import Result, output_name
from keras_buckets.options import MEASURES
from keras_buckets.store.writer import build_pack


def run(options: Namespace) -> Result:
    output = output_name(options, options.index)
    names = ("color_mode", "max_side", "interpolation", "dtype", "workers", "storage_options", *MEASURES)
    build_pack(options.index, output, **{name: getattr(options, name) for name in names})
    size = os.path.getsize(output)
    return Result(f"Wrote {options.output}: {size / 1e6:,.1f} MB.", {"output": output, "bytes": size})
