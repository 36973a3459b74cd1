"""CUDA devices and streams, as Python sees them."""
