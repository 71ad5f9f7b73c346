"""Compares a whole model before and after its layers are swapped."""
