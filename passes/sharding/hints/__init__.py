"""Polygraphy's sharding hints: reading them, turning them into annotations, and writing them."""
