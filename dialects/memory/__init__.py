"""The memory dialect: variables, remote buffers, transfers, and the slots that order them."""

# The verifier gives the ops their check.
from . import verifier as verifier
