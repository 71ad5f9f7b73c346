"""The names and the source of an op's implementations."""
