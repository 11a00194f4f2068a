"""Runs a session again on the tensors of its last run, as one token after another allows.

Between two sessions the weights have pushed Python out of the processor's caches, so binding a
tensor costs several times what it would in a loop, and a rank has two sessions for each layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, cast

import numpy as np

from ..base.dtypes import Array, DType
from .backend import Program
from .session import CPU, OrtSession, to_value

_WORTH_COPYING: Final = 64 << 10
"""Up to so many bytes, copying into a bound tensor is quicker than binding another."""


class Replay:
    """Every run writes its results over those of the run before."""

    def __init__(
        self, session: Any, feeds: Mapping[str, Array], results: Mapping[str, Array]
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        self._results = dict(results)
        written = set(map(id, results.values()))
        self._in_place = {name for name, value in feeds.items() if id(value) in written}
        self._bound: dict[str, Array] = {}
        self._copies: set[str] = set()
        """The inputs whose bound tensors are our own, and so may be written to."""
        for name, value in feeds.items():
            self._bind(name, value)
        for name, value in results.items():
            self._binding.bind_ortvalue_output(name, to_value(value))

    @staticmethod
    def of(program: Program, feeds: Mapping[str, Any], results: Mapping[str, Any]) -> Replay | None:
        """None unless onnxruntime works on the very memory of all these arrays."""
        if not isinstance(program, OrtSession) or program.provider != CPU:
            return None
        if all(map(_is_shared, (*feeds.values(), *results.values()))):
            return Replay(program.session, feeds, results)
        return None

    def run(self, values: Mapping[str, Any]) -> dict[str, Array] | None:
        """None if the run fails, as it does when a result has another shape than before."""
        for name, bound in self._bound.items():
            if (value := values[name]) is bound:
                continue
            if name in self._copies and value.shape == bound.shape:
                bound[...] = value
            elif name in self._in_place:
                return None
            elif value.nbytes <= _WORTH_COPYING or not _is_shared(value):
                self._bind(name, value.copy())
                self._copies.add(name)
            else:
                self._bind(name, value)
                self._copies.discard(name)
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception:  # onnxruntime's exceptions share no narrower base.
            return None
        return self._results

    def _bind(self, name: str, value: Array) -> None:
        self._bound[name] = value
        self._binding.bind_ortvalue_input(name, to_value(value))


def _is_shared(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    array = cast("Array", value)
    dtype = DType.of(array.dtype)
    return array.flags.c_contiguous and dtype is not DType.STRING and dtype.bits >= 8
