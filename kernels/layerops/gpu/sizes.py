"""Arithmetic on sizes. Triton's own helpers take a microsecond each on the host."""


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int = 1, most: int = 2**62) -> int:
    """The first that holds `size`, within these bounds."""
    return max(least, min(most, 1 << (size - 1).bit_length()))
