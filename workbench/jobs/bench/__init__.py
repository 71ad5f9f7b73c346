"""Timers, peers and the roofline."""
