"""Widgets that drive the calls and show the views."""
