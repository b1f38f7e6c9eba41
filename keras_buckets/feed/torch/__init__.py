"""Tensors and a sampler for PyTorch."""
