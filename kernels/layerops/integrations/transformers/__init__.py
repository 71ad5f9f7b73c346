"""Finds the layers of a transformers model that compute our ops. It never imports that library."""
