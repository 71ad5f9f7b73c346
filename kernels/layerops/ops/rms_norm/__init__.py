"""RMSNorm and its variants."""
