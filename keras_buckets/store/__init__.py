"""Decoded images that are kept: in shared memory by the cache, or in a file by a pack."""
