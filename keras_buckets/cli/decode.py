"""`keras-buckets pack` and `verify`: decode every image, to store it or to list the faults."""

import os
from argparse import Namespace

from keras_buckets.cli.common import Result, output_name
from keras_buckets.options import MEASURES
from keras_buckets.store.verify import find_faults
from keras_buckets.store.writer import build_pack


def pack(options: Namespace) -> Result:
    output = output_name(options, options.index)
    names = ("color_mode", "max_side", "interpolation", "dtype", "workers", "storage_options", *MEASURES)
    build_pack(options.index, output, **{name: getattr(options, name) for name in names})
    size = os.path.getsize(output)
    return Result(f"Wrote {options.output}: {size / 1e6:,.1f} MB.", {"output": output, "bytes": size})


def verify(options: Namespace) -> Result:
    report = find_faults(options.indexes, workers=options.workers, storage_options=options.storage_options)
    lines, unknown = [], report.pop("unknown")
    for kind, faults in report.items():
        for fault in faults:
            members = fault if isinstance(fault, list) else []
            group = [f"{each['filename']} ({each['index']}, row {each['row']})" for each in members]
            lines.append(f"{kind}: {' = '.join(group) or fault['message']}")
    lines += [f"{index} does not hold the earlier time of each file, so changes cannot be seen." for index in unknown]
    lines.append(", ".join(f"{len(x):,} {kind}" for kind, x in report.items() if x or kind != "changed" or not unknown))
    return Result("\n".join(lines), report | {"unknown": unknown}, int(any(report.values())))
