#!/bin/sh
# All tests on the TensorFlow backend, then those that use a model on JAX and PyTorch.
# With --backends, only the latter tests, on all three.
set -e
cd "$(dirname "$0")/.."
backend() {
    name=$1
    shift
    KERAS_BACKEND=$name python -m pytest -q "$@"
}
if [ "$1" = --backends ]; then
    backend tensorflow -n 2 -m backend tests/feed/test_fit.py tests/test_layers.py
else
    backend tensorflow -n 2 --dist loadfile
fi
for other in jax torch; do
    backend $other -n 2 -m backend tests/feed/test_fit.py tests/test_layers.py
done
