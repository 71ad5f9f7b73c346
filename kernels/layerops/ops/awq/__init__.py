"""AWQ: 4-bit weights with a scale and a zero point for each group."""
