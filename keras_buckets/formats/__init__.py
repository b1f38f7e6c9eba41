"""Image formats: one module for each, with its header and its decoder, and `registry.py`, which tells them apart.

A decoding library is imported by the function that needs it, so that reading headers does not wait for it.
"""
