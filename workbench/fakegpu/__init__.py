"""Fake accelerators for torch and Triton. They know nothing of jobs or reports."""
