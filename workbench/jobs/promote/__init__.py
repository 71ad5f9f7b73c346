"""Promotion: from a checked candidate to a kernel that production runs."""
