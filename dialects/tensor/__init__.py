"""The tensor dialect: ONNX's ops, and grouped ops of our own."""

# These give the ops their traits.
from . import factors as factors
from . import fold as fold
