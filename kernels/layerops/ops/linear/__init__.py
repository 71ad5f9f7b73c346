"""The matrix product of a linear layer."""
