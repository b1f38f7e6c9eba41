"""Train a model that tells how far a page is turned. This is `keras-buckets rotation train`; see its --help."""

import sys

from keras_buckets.cli import main

if __name__ == "__main__":
    sys.exit(main(["rotation", "train", *sys.argv[1:]]))
