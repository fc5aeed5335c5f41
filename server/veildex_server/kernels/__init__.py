"""Numba kernels: arrays in, arrays out. They know no file, thread or message, and check no shape.

A search starts in `search`, and is described to it by `records`.
"""
