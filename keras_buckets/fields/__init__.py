"""The parts of a sample: the image, and one module for each kind of target."""
