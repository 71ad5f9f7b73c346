"""Checks and times a collective. The worker starts real ranks, feeds them, and compares."""
