"""Numba kernels: arrays in, arrays out. They know no file, thread or message, and check no shape."""
