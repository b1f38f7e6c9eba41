"""`keras-buckets plot`: draw the sizes, with the chosen shapes over them."""

import io
from argparse import Namespace

from keras_buckets import files
from keras_buckets.cli.common import Result, open_source, output_name, plan_for
from keras_buckets.errors import InputError
from keras_buckets.plot import sizes
from keras_buckets.sources import storage_for


def run(options: Namespace) -> Result:
    output, picture = output_name(options, options.index), io.BytesIO()
    if files.suffix(output) not in (".png", ".svg", ".pdf"):
        raise InputError(f"{options.output}: the picture's name must end in .png, .svg or .pdf.")
    sizes(plan_for(open_source(options.index, options), options, options.max_shapes)).savefig(
        picture, format=files.suffix(output)[1:], dpi=120
    )
    storage_for(output, options.storage_options).write(output, picture.getvalue())
    return Result(f"Wrote {options.output}.", {"output": output})
