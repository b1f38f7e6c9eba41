"""Render varied, upright forms, for running the examples and benchmarks without real scans.

python scripts/forms.py FOLDER --count 400
"""

import argparse
from pathlib import Path

from keras_buckets.rotation.forms import render_forms

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=400)
    arguments = parser.parse_args()
    print(f"{len(render_forms(arguments.folder, arguments.count))} forms in {arguments.folder}")
