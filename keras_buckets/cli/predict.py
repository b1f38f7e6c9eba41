"""`keras-buckets predict`: predict classes, numbers or text for new images with a saved model."""

import json
import os
import shutil
from argparse import Namespace

from keras_buckets import files
from keras_buckets.cli.common import Result, open_source, output_name
from keras_buckets.config import keywords_from
from keras_buckets.errors import InputError, counted
from keras_buckets.index import columns
from keras_buckets.index.scan import chosen_reading
from keras_buckets.options import TRANSFORMS
from keras_buckets.tables import files as tables
from keras_buckets.tables.cells import find_column


def predict(options: Namespace) -> Result:
    config = options.config or os.path.splitext(options.model)[0] + ".buckets.json"
    if not os.path.isfile(options.model):
        raise InputError(f"There is no model {options.model}.")
    if not os.path.isfile(config):
        raise InputError(f"There is no config {config}. Save seq.get_config() there as JSON, or pass --config.")
    if options.world_size and options.output is None:
        raise InputError("Several processes need --output, beside which they keep their parts.")
    if options.output is not None:
        tables.check_writable(output_name(options, options.source, config))
    passed = "on_error", "workers", "storage_options", "exif", "dpi", "rank", "world_size"
    overrides = {name: getattr(options, name) for name in passed}
    overrides.update({"batch_size": options.batch_size} if options.batch_size is not None else {})
    overrides.update(dict.fromkeys(TRANSFORMS) if options.no_transform else {})
    keywords = keywords_from(config, overrides)
    reading = chosen_reading({}, exif=keywords.get("exif"), dpi=keywords.get("dpi"))
    table = open_source(options.source, options, options.on_error, **reading)
    inputs = [find_column(table, name) for name in (*(keywords.get("inputs") or ()), options.per)]
    table = table[[column for column in table.columns if column in ("filename", *columns.RESERVED, *inputs)]]

    from keras_buckets.feed.keras.buckets import BucketSequence
    from keras_buckets.layers import load_model

    out, model = options.output and files.absolute(options.output) + ".parts", load_model(options.model)
    with BucketSequence.from_config(config, table, x_col="filename", **overrides) as sequence:
        if options.world_size and not sequence.predict(model, out=out).complete:
            return Result(f"Wrote this rank's parts to {out}.", {"output": None, "parts": out})
        how = {name: getattr(options, name) for name in ("top_k", "from_logits", "per")}
        result = sequence.predict_table(model, out=out, **how)
    named = ("filename", "page", "turn", inputs[-1])
    result = result[[column for column in result.columns if column in named or column not in sequence.table.columns]]
    if options.output is None:
        text = tables.as_csv(result).replace("\r\n", "\n").rstrip("\n")
        return Result(text, {"rows": len(result), "predictions": json.loads(result.to_json(orient="records"))})
    tables.write_table(result, files.absolute(options.output), storage_options=options.storage_options)
    if not options.world_size and not files.is_url(out):  # Other ranks may still be reading them.
        shutil.rmtree(out)
    rows = len(result)
    return Result(f"Wrote {options.output}: {counted(rows, 'row')}.", {"output": options.output, "rows": rows})
