"""Boxes and keypoints as labelling tools export them: one module for each format, and one that joins them to images."""
