"""The memory dialect: variables, remote buffers, transfers, and the slots that order them."""

from .ops import ROLES, is_memory_op, remote, stored_type, tensor_name, uses_memory
from .slots import Slot, slot_of_ops
from .verifier import verify_memory

__all__ = [
    "ROLES",
    "Slot",
    "is_memory_op",
    "remote",
    "slot_of_ops",
    "stored_type",
    "tensor_name",
    "uses_memory",
    "verify_memory",
]
