"""`fit` on every JAX device, in one process or in several.

KERAS_BACKEND=jax python jax_data_parallel.py index.pkl
KERAS_BACKEND=jax python jax_data_parallel.py index.pkl --coordinator HOST:PORT --processes 2 --process 0
"""

import tempfile

import jax
import job
import keras

parser = job.arguments(__doc__)
parser.add_argument("--coordinator", help="the address of process 0")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--process", type=int, default=0)
options = parser.parse_args()
if options.processes > 1:
    jax.distributed.initialize(options.coordinator, options.processes, options.process)

# The sequence does the sharding, so Keras must not.
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
seq = job.make_sequence(options)
model = job.make_model(len(seq.class_names))
model.fit(seq, epochs=options.epochs, shuffle=False, verbose=2)
with tempfile.TemporaryDirectory() as scratch:  # Saving talks to the other processes, so all of them must do it.
    model.save_weights(options.out if jax.process_index() == 0 else f"{scratch}/unused.weights.h5")
