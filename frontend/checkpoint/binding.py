"""Finds which stored tensors make up each of the model's parameters.

transformers' own loader does the work, on tensors that record what is done to them. So its
renames, its fusing of experts and its choice of element types need no table here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, cast

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from xdsl.dialects.builtin import ModuleOp

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, Place
from ...base.weights import Weight
from ...base.weights.named import Named
from ...base.wording import counted, some
from ...ir.builder import Builder
from ...ir.graph import GraphOp, ReturnOp
from ..fx.capture import borrow
from .cache import UnboundIR
from .empty_model import conv1d_keys, explained, loader, meta_model, put_tensor, quiet, torch_dtype
from .folder import Checkpoint
from .lazy_tensor import LazyTensor
from .stored_weights import StoredWeights

_NAMES_SHOWN: Final = 3


def bind_parameters(checkpoint: Checkpoint, dtype: DType, stored: StoredWeights) -> UnboundIR:
    """A graph that returns each parameter under its name, as a view of named stored tensors."""
    with quiet():
        model = meta_model(checkpoint, dtype)
        before = model.state_dict(keep_vars=True)
        with explained(checkpoint, "match the stored tensors to the model"):
            outcome = _load(model, dtype, stored)
    place = Place(str(checkpoint.folder))
    _check_outcome(outcome, stored, place)
    loaded = model.state_dict(keep_vars=True).items()
    weights = {name: tensor.weight for name, tensor in loaded if isinstance(tensor, LazyTensor)}
    # A tied parameter takes its partner's bytes, unless the files have its own.
    by_tie = {before[name]: weight for name, weight in reversed(weights.items())}
    weights = {n: by_tie[tensor] for n, tensor in before.items() if tensor in by_tie} | weights
    unused = outcome.unexpected_keys
    shown = some(sorted(unused), _NAMES_SHOWN)
    if unbound := [name for name in outcome.missing_keys if name not in weights]:
        message = f"no stored tensor gives the model's {some(sorted(unbound), _NAMES_SHOWN)}"
        raise MeshwrightError(message + f"; unused are {shown}" * bool(unused), place)
    remark = f"the model does not use {counted(len(unused), 'stored tensor')}: {shown}"
    with quiet(), explained(checkpoint, "compute the tensors that are not stored"):
        weights |= _computed(model, [name for name in before if name not in weights])
    return UnboundIR(as_module(weights), [remark] if unused else [])


def _load(model: Any, dtype: DType, stored: StoredWeights) -> Any:
    settings = LoadStateDictConfig(
        dtype=torch_dtype(dtype),
        dtype_plan=model._get_dtype_plan(torch_dtype(dtype)),
        weight_mapping=cast("Any", get_model_conversion_mapping(model)),
    )
    named = {key: Named(w.dtype, w.static_shape, key) for key, w in stored.weights.items()}
    tensors = {key: LazyTensor(w) for key, w in stored.oriented(named, conv1d_keys(model)).items()}
    outcome, _ = loader.convert_and_load_state_dict_in_model(model, tensors, settings)
    model._adjust_missing_and_unexpected_keys(outcome)
    return outcome


def _computed(model: Any, names: list[str]) -> dict[str, Weight]:
    """Of the tensors that a family need not store, those that it computes and does not draw."""
    if not names:
        return {}
    state = model.state_dict(keep_vars=True)
    for tensor in (*state.values(), *model.buffers()):
        tensor._is_hf_initialized = True
    tries: list[dict[str, torch.Tensor]] = []
    for _ in range(2):
        for name in names:
            put_tensor(model, name, torch.rand(state[name].shape).to(state[name].dtype))
        for module in model.modules():
            module._is_hf_initialized = False
        with torch.no_grad():
            model.initialize_weights()
        tries.append({name: model.get_parameter_or_buffer(name) for name in names})
    return {n: borrow(tries[0][n]) for n in names if torch.equal(tries[0][n], tries[1][n])}


def _check_outcome(outcome: Any, stored: StoredWeights, place: Place) -> None:
    for name, report in sorted(outcome.conversion_errors.items()):
        reason = report.rpartition("\nError")[0].splitlines()[-1]
        raise MeshwrightError(f"cannot make {name} from the stored tensors: {reason}", place)
    for name, found, expected in sorted(outcome.mismatched_keys):
        others = len(outcome.mismatched_keys) - 1
        raise MeshwrightError(
            f"{name} is stored with shape {list(found)}, but config.json makes it {list(expected)}"
            + f" ({counted(others, 'other tensor')} also misfit)" * bool(others),
            stored.place_of(name) or place,
        )
    stored.check_unused(outcome.unexpected_keys)


def as_module(weights: Mapping[str, Weight]) -> ModuleOp:
    graph = GraphOp.empty("parameters", [])
    values = [Builder(graph.block).constant(weight) for weight in weights.values()]
    graph.block.add_op(ReturnOp.of(values, list(weights)))
    return ModuleOp([graph])
