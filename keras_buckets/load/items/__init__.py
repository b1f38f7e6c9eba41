"""Datasets that are read by item or by an array of rows, for `JaxDataLoader` and PyTorch's `DataLoader`."""
