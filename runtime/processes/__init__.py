"""Ranks as processes: starting them, and what passes between them."""
