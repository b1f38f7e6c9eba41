"""A JAX loop on every device, in one process or in several, and no Keras.

python jax_loop.py index.pkl
python jax_loop.py index.pkl --coordinator HOST:PORT --processes 2 --process 0
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import keras_buckets as kb

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("index", help="an index with a column `label`")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=8, help="for each process")
parser.add_argument("--out", default="weights.npz", help="where the first process saves the weights")
parser.add_argument("--coordinator", help="the address of process 0")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--process", type=int, default=0)
options = parser.parse_args()
if options.processes > 1:
    jax.distributed.initialize(options.coordinator, options.processes, options.process)

# Every process gives the same arguments. The loader finds its rank from the sharding, and gives global arrays.
mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
loader = kb.BucketLoader(
    options.index,
    framework="jax",
    sharding=jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")),
    batch_size=options.batch_size,
    rescale=1 / 255,
    max_shapes=4,
    remainder="fill",
)
rng, classes = np.random.default_rng(0), len(loader.class_names)
shapes = {"kernel": (3, 3, 3, 8), "bias": (8,), "head": (8, classes), "offset": (classes,)}
parameters = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def loss_of(parameters: Any, images: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    features = jax.lax.conv_general_dilated(images, parameters["kernel"], (2, 2), "VALID", dimension_numbers=layout)
    logits = jnp.tanh(features + parameters["bias"]).mean(axis=(1, 2)) @ parameters["head"] + parameters["offset"]
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, classes)).sum(axis=1)
    return (losses * weights).mean()  # The weights are zero on the repeats that keep the ranks in step.


@jax.jit
def step(parameters: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(parameters, *batch)
    return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, parameters, gradients), loss


for epoch in range(options.epochs):
    for batch in loader:
        parameters, loss = step(parameters, *batch)
    print(f"epoch {epoch + 1}: loss of the last step {float(loss):.4f}")

if jax.process_index() == 0:
    np.savez(options.out, **parameters)
