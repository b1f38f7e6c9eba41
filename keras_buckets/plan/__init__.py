"""Sizes to batches: which rows form which batch, at which shape, in which epoch, on which rank."""
