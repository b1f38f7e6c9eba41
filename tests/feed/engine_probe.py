"""Runs one of the engine examples unchanged, then writes down what this rank saw and learnt."""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np

import keras_buckets as kb


def main():
    example, given = Path(sys.argv[1]), []
    sys.argv, sys.path[0] = sys.argv[1:], str(example.parent)
    original = kb.BucketSequence.__getitem__

    def recording(self, index):
        given.append([self.state_dict()["epoch"], index, self.rows(index).tolist()])
        return original(self, index)

    kb.BucketSequence.__getitem__ = recording
    names = runpy.run_path(str(example), run_name="__main__")
    kb.BucketSequence.__getitem__ = original
    seq, model, options = names["seq"], names["model"], names["options"]
    found = {"given": given, "weights": [weight.tolist() for weight in model.get_weights()]}

    def attempt(name, action):
        try:
            found[name] = np.asarray(action()).tolist()
        except kb.InputError as error:
            found[name] = str(error)

    attempt("evaluate", lambda: model.evaluate(seq.like(options.index), verbose=0))
    attempt("predict", lambda: seq.predict(model))
    with names["strategy"].scope() if "strategy" in names else open(os.devnull):
        odd = seq.like(options.index, seed=os.getpid())
    attempt("disagreement", lambda: len(list(odd)))
    if "jax" in example.name:
        import keras

        keras.distribution.distribution().auto_shard_dataset = True
        attempt("auto_shard", lambda: model.evaluate(seq, verbose=0))
    Path(f"rank_{os.getpid()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
