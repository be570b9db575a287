"""Architectures, checkpoint loading, kernels and sampling."""
