"""Finds the stored tensor for each of a component's parameters."""

from __future__ import annotations

import re
from typing import Final

from ....base.dtypes import DType
from ....base.errors import MeshwrightError, Place
from ....base.weights import Weight
from ....base.weights.named import Named
from ....base.weights.views import Cast
from ....base.wording import counted, some
from ...fx.capture import dtype_from_torch
from ..binding import as_module
from ..cache import UnboundIR
from ..empty_model import quiet
from ..folder import Checkpoint
from ..stored_weights import StoredWeights
from .model import meta_model

_NAMES_SHOWN: Final = 3


def bind_parameters(checkpoint: Checkpoint, dtype: DType, stored: StoredWeights) -> UnboundIR:
    """A graph that returns each parameter under its name, as a named stored tensor."""
    with quiet():
        model = meta_model(checkpoint, dtype)
    keys = {key: key for key in stored.weights}
    model._fix_state_dict_keys_on_load(keys)
    state, weights = model.state_dict(), dict[str, Weight]()
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = sorted(k for k in keys if k not in state and not any(re.search(p, k) for p in ignored))
    shown, place = some(unused, _NAMES_SHOWN), Place(str(checkpoint.folder))
    if unbound := sorted(state.keys() - keys.keys()):
        message = f"no stored tensor gives the model's {some(unbound, _NAMES_SHOWN)}"
        raise MeshwrightError(message + f"; unused are {shown}" * bool(unused), place)
    for name, tensor in state.items():
        file, element = stored.weights[keys[name]], dtype_from_torch(tensor.dtype)
        if file.static_shape != tensor.shape:
            shapes = (
                f"shape {list(file.static_shape)}, but config.json makes it {list(tensor.shape)}"
            )
            raise MeshwrightError(
                f"{name} is stored with {shapes}", stored.place_of(keys[name]) or place
            )
        named = Named(file.dtype, file.static_shape, keys[name])
        weights[name] = named if file.dtype is element else Cast(named, element)
    remark = f"the model does not use {counted(len(unused), 'stored tensor')}: {shown}"
    return UnboundIR(as_module(weights), [remark] if unused else [])
