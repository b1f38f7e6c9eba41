"""The Keras sequences."""
