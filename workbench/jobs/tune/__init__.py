"""Sweeps of a kernel's settings, and the tables of their winners."""
