"""The `keras-buckets` command. Results go to standard output; progress, warnings and errors to standard error."""

import importlib
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from keras_buckets.cli.arguments import make_parser
from keras_buckets.errors import BucketsWarning, InputError, WorkerError, printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. The status is 2 for bad input, and 1 if `verify` finds faults or the run itself fails."""
    options = make_parser().parse_args(arguments)
    notes: list[str] = []

    def show(message: Any, *where: Any, **more: Any) -> None:
        notes.append(str(message))
        print(printable(f"warning: {message}"), file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", BucketsWarning)
            warnings.showwarning = show
            # Imported after parsing, so that --help needs no pandas.
            module = importlib.import_module(__name__ + (".rotation" if options.command == "rotation" else ".commands"))
            result = getattr(module, options.command)(options)
    except (InputError, ImportError, OSError, WorkerError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, WorkerError) else 2
    except KeyboardInterrupt:
        return 130
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(printable(json.dumps({**result.values, "warnings": notes}) if options.json else result.text))
    return int(result.status)
