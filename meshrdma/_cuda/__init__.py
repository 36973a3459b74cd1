"""The Python side of CUDA support: devices, and the streams that transfers wait for."""
