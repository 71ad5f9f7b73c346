"""The fp64 reference, the tolerance, and the comparison of an output with them."""
