"""The quant dialect: the ops that spell every format and every kind of scale."""

# These give the ops their traits.
from . import factors as factors
