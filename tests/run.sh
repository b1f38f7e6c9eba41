#!/bin/sh
# All tests on the TensorFlow backend, then those that use a model on JAX and PyTorch.
# With --backends, only the latter tests, on all three.
set -e
cd "$(dirname "$0")/.."
# The tests start many interpreters, and two run side by side: keep their bytecode, and give each one thread for arithmetic.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1
# On older processors and in virtual machines, these save much time in convolutions and page faults.
export TF_ENABLE_ONEDNN_OPTS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=67108864
# The models are tiny, so optimising them would take JAX longer than running them. Many are alike, so it keeps a cache.
JAX_COMPILATION_CACHE_DIR=$(mktemp -d)
export JAX_COMPILATION_CACHE_DIR JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 JAX_DISABLE_MOST_OPTIMIZATIONS=1
trap 'rm -rf "$JAX_COMPILATION_CACHE_DIR"' EXIT
with_model="$(grep -rl --include='*.py' 'pytest.mark.backend' tests)"
backends="jax torch"
if [ "$1" = --backends ]; then
    backends="tensorflow $backends"
else
    # In the order of the files, so that the few long tests do not come last.
    KERAS_BACKEND=tensorflow python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder "$@"
fi
# The backends run side by side.
jobs=""
for backend in $backends; do
    KERAS_BACKEND=$backend python -m pytest -q -m backend $with_model &
    jobs="$jobs $!"
done
status=0
for job in $jobs; do
    wait "$job" || status=1
done
exit $status
