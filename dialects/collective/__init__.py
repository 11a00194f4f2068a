"""The collective dialect: sharding annotations, and communication over one axis of the mesh."""
