"""Write upright copies of pages. This is `keras-buckets rotation fix --list`; see its --help."""

import sys

from keras_buckets.cli import main

if __name__ == "__main__":
    sys.exit(main(["rotation", "fix", "--list", *sys.argv[1:]]))
