"""Puts the ops into models that other libraries define."""
