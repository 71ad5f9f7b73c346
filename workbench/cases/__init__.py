"""Inputs: shapes, layouts, values and captured activations."""
