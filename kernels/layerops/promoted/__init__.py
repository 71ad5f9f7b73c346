"""Kernels that `workbench promote` has written, with their manifests and tuning tables."""
