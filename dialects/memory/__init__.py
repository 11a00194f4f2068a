"""The memory dialect: variables, remote buffers, transfers, and the slots that order them."""

# The verifier gives the ops their check.
from . import verifier as verifier
from .ops import is_memory_op, remote, stored_type, tensor_name
from .slots import Slot, slot_of_ops

__all__ = ["Slot", "is_memory_op", "remote", "slot_of_ops", "stored_type", "tensor_name"]
