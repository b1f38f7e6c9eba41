"""Batches to Keras, JAX, PyTorch and tf.data. Nothing here decides what is in a batch."""
