"""Files that hold many images, indexed in place: one module for each format, and `read.py`, which tells them apart."""
