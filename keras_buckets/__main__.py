"""`python -m keras_buckets` is the `keras-buckets` command."""

from keras_buckets.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
