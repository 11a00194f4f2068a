"""The collective dialect: sharding annotations, and communication over one axis of the mesh."""

# These give the ops their traits.
from . import factors as factors
