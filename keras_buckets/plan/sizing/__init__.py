"""Rules that say how large each image is loaded."""
