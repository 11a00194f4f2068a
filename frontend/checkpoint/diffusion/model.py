"""Builds diffusers' model for a component's folder, with parameters that have no values."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers.models import model_loading_utils
from torch.nn.modules.module import register_module_parameter_registration_hook

from ....base.dtypes import DType
from ....base.wording import did_you_mean
from ...fx.recorder import fake_mode
from ..empty_model import explained, put_tensor, torch_dtype
from ..folder import Checkpoint

# The library builds its names on demand, so that types say little about them.
library: Any = diffusers
_loading: Any = model_loading_utils


def model_class(checkpoint: Checkpoint) -> Any:
    """The class that `from_pretrained` would build. Code in the folder is never run."""
    name = str(checkpoint.config["_class_name"])
    with explained(checkpoint, f"import {name}"):
        cls = getattr(library, name, None) or getattr(library.models, name, None)
    if cls is None:
        way_out = did_you_mean(name, dir(library), "; a newer release may")
        message = f'diffusers {library.__version__} does not know the class "{name}"{way_out}'
        raise checkpoint.config_error(message)
    if not (isinstance(cls, type) and issubclass(cls, library.ModelMixin)):
        raise checkpoint.config_error(f"{name} is not a model with weights")
    if name in _loading._CLASS_REMAPPING_DICT and "norm_type" in checkpoint.config:
        return _loading._fetch_remapped_cls_from_config(checkpoint.config, cls)
    return cls


def meta_model(checkpoint: Checkpoint, dtype: DType, *, with_tables: bool = False) -> Any:
    """The model on torch's meta device, in the types that loading gives it.

    `with_tables` computes the tensors that are not parameters, such as tables of positions.
    """
    cls = model_class(checkpoint)
    place = _parameters_on_meta() if with_tables else torch.device("meta")
    with explained(checkpoint, f"build {cls.__name__}"), _default_dtype(torch_dtype(dtype)), place:
        model = cls.from_config(dict(checkpoint.config)).eval()
    for name, tensor in model.state_dict(keep_vars=True).items():
        element = loaded_dtype(cls, name, tensor.dtype, dtype)
        put_tensor(model, name, torch.empty(tensor.shape, dtype=element, device="meta"))
    return model


def loaded_dtype(cls: Any, name: str, declared: torch.dtype, dtype: DType) -> torch.dtype:
    if not declared.is_floating_point:
        return declared
    is_kept = not {*name.split(".")}.isdisjoint(cls._keep_in_fp32_modules or ())
    return torch.float32 if is_kept else torch_dtype(dtype)


@torch.inference_mode()  # As the recorder needs its tensors.
def traceable_model(checkpoint: Checkpoint, dtype: DType) -> Any:
    """The model with fake parameters on the CPU, and real tensors where no file has them."""
    model = meta_model(checkpoint, dtype, with_tables=True)
    with fake_mode():
        for name, tensor in model.state_dict(keep_vars=True).items():
            put_tensor(model, name, torch.empty(tensor.shape, dtype=tensor.dtype))
    return model


def forget_results(model: Any) -> None:
    """Empty the caches on the modules' methods, which would hold tensors of an earlier run."""
    modules: list[torch.nn.Module] = [*model.modules()]
    for cls in {type(module) for module in modules}:
        for method in vars(cls).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Generator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _parameters_on_meta() -> Any:
    """Layers allocate a parameter and only then fill it, so its memory is never touched."""

    def emptied(module: object, name: str, parameter: torch.nn.Parameter) -> Any:
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    return register_module_parameter_registration_hook(emptied)
