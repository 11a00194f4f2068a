"""Generates tokens and text with a plan that says how its decoder is run."""
