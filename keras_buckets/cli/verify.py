"""`keras-buckets verify`: decode everything, and list the faults."""

from argparse import Namespace

from keras_buckets.cli.common import Result
from keras_buckets.store.verify import find_faults


def run(options: Namespace) -> Result:
    report = find_faults(options.indexes, workers=options.workers, storage_options=options.storage_options)
    lines = []
    for kind, faults in report.items():
        for fault in faults:
            members = fault if isinstance(fault, list) else []
            group = [f"{each['filename']} ({each['index']}, row {each['row']})" for each in members]
            lines.append(f"{kind}: {' = '.join(group) or fault['message']}")
    lines.append(", ".join(f"{len(faults):,} {kind}" for kind, faults in report.items()))
    return Result("\n".join(lines), report, int(any(report.values())))
