"""Triton kernels are really compiled for the chip, and then run on NumPy."""
