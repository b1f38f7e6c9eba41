"""Train a model that tells how far a page is turned. This is `keras-buckets rotation train`; see its --help.

Without --pages, it renders --forms of them (400) to train on, as a demonstration.
"""

import argparse
import sys
from pathlib import Path

from forms import render_forms

from keras_buckets.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--pages")
    parser.add_argument("--work", type=Path, default=Path("work"))
    parser.add_argument("--forms", type=int, default=400)
    own, others = parser.parse_known_args()
    if own.pages is None and not {"-h", "--help"} & {*others}:
        own.pages = render_forms(own.work / f"forms_{own.forms}", own.forms)[0].parent
    sys.exit(main(["rotation", "train", "--pages", str(own.pages), "--work", str(own.work), *others]))
