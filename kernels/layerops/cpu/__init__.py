"""What CPU kernels share: vectors of any float format, and torch's threads."""
