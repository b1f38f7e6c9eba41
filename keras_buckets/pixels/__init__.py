"""From the bytes of a file to pixels of the wanted colour, depth and size."""
