"""A metaclass for the classes that `isinstance` is asked about millions of times."""

from __future__ import annotations

from abc import ABCMeta


class Nominal(ABCMeta):
    """Abstract classes without virtual subclasses, whose instance check then stays in C."""

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__
