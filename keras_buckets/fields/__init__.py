"""The fields of a batch: the image, each target and each further input. `registry.py` lists their kinds."""
