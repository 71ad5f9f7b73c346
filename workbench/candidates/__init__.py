"""A kernel from a function, module, cell or file, frozen with its source."""
