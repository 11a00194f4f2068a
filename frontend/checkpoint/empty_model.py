"""Builds transformers' model for a checkpoint, with parameters that have shapes but no values."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import core_model_loading
from transformers.initialization import meta_device_safe_creation_ops
from transformers.models.auto import modeling_auto

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, Place
from ...base.wording import did_you_mean
from ..fx.recorder import fake_mode
from .folder import Checkpoint

# The library builds its names on demand, so that types say little about them.
hf: Any = transformers
loader: Any = core_model_loading


@contextmanager
def quiet() -> Generator[None]:
    """Hold back the progress bars and advice of torch and transformers."""
    level, had_bars = logging.root.manager.disable, hf.logging.is_progress_bar_enabled()
    logging.disable(logging.CRITICAL)
    hf.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        if had_bars:
            hf.logging.enable_progress_bar()


@contextmanager
def explained(checkpoint: Checkpoint, what: str) -> Generator[None]:
    """A family's code can raise anything. This reports it as a failure to do `what`."""
    try:
        yield
    except MeshwrightError:
        raise
    except Exception as error:
        reason = " ".join(str(error).strip().partition("\n\n")[0].split())[:400]
        message = f"cannot {what}: {type(error).__name__}: {reason}"
        raise MeshwrightError(message, Place(str(checkpoint.folder))) from error


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def accepts(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def model_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The class that the checkpoint was saved from, and its configuration."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise checkpoint.config_error(_why_unknown(checkpoint, kind))
    with explained(checkpoint, "read config.json"):
        config = hf.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        _reset_run_options(config)
    for name in config.architectures or ():
        named = getattr(hf, str(name), None)
        if isinstance(named, type) and issubclass(named, hf.PreTrainedModel):
            return _in_family_of(config, named), config
    if config.architectures and checkpoint.config.get("auto_map"):
        raise checkpoint.config_error(_why_unknown(checkpoint, kind))
    auto: Any = modeling_auto
    with_heads = (
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        auto.MODEL_FOR_MASKED_LM_MAPPING,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    for mapping in (*with_heads, auto.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)], config
    raise checkpoint.config_error(f'"architectures" must name a model class for {kind}')


def _reset_run_options(config: Any) -> None:
    """A saved configuration also says how its last user ran the model: outputs, and GPU kernels."""
    config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
    if hasattr(config, "quantization_config"):
        del config.quantization_config  # transformers sees only float weights.
    if config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = None
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), hf.PreTrainedConfig):
            _reset_run_options(part)


def _in_family_of(config: Any, named: Any) -> Any:
    """Where `architectures` and `model_type` disagree, transformers goes by the latter."""
    if named.config_class is None or isinstance(config, named.config_class):
        return named
    families = (named.config_class.__name__, config.__class__.__name__)
    wrong, right = (name.removesuffix("Config") for name in families)
    return getattr(hf, named.__name__.replace(wrong, right), named)


def _why_unknown(checkpoint: Checkpoint, kind: object) -> str:
    if checkpoint.config.get("auto_map"):
        return (
            "the model needs remote code (auto_map), which is never run; "
            "use a release of the checkpoint that transformers itself supports"
        )
    if not isinstance(kind, str):
        return '"model_type" must name the kind of model'
    way_out = did_you_mean(kind, hf.CONFIG_MAPPING.keys(), "; a newer release may")
    return f'transformers {hf.__version__} does not know the model type "{kind}"{way_out}'


def meta_model(checkpoint: Checkpoint, dtype: DType) -> Any:
    """The model on torch's meta device."""
    cls, config = model_class(checkpoint)
    safe_creation = meta_device_safe_creation_ops()
    with explained(checkpoint, f"build {cls.__name__}"), torch.device("meta"), safe_creation:
        return cls._from_config(config, dtype=torch_dtype(dtype)).eval()


@torch.inference_mode()  # As the recorder needs its tensors.
def traceable_model(checkpoint: Checkpoint, dtype: DType) -> tuple[Any, dict[str, str]]:
    """The model with fake parameters on the CPU and real computed buffers, and its ties.

    The parameters are untied, since only the files can tell whether they are the same.
    """
    model = meta_model(checkpoint, dtype)
    with explained(checkpoint, "compute the model's buffers"):
        compute_buffers(model)
    planned = kept_in_f32(model, dtype)
    first_names: dict[torch.Tensor, str] = {}
    ties: dict[str, str] = {}
    with fake_mode():
        for name, tensor in model.state_dict(keep_vars=True).items():
            ties[name] = first_names.setdefault(tensor, name)
            element = torch.float32 if name in planned else tensor.dtype
            put_tensor(model, name, torch.empty(tensor.shape, dtype=element))
    return model, {name: first for name, first in ties.items() if name != first}


def conv1d_keys(model: Any) -> set[str]:
    """The keys under which the files may have a Conv1D's weight, which is `[inputs, outputs]`."""
    modules = model.named_modules()
    names = {f"{name}.weight" for name, m in modules if isinstance(m, hf.pytorch_utils.Conv1D)}
    prefix = f"{model.base_model_prefix}."
    return {*names, *(name.removeprefix(prefix) for name in names), *(prefix + n for n in names)}


def kept_in_f32(model: Any, dtype: DType) -> set[str]:
    """The tensors that transformers would not narrow on loading."""
    if not (plan := model._get_dtype_plan(torch_dtype(dtype))):
        return set()
    pattern = loader.build_glob_alternation(list(plan))[0]
    return set(filter(pattern.search, model.state_dict()))


def compute_buffers(model: Any) -> None:
    """Rotary frequencies and the like are in no file: transformers computes them on loading."""
    for name, buffer in model.named_non_persistent_buffers(remove_duplicate=False):
        put_tensor(model, name, torch.empty_like(buffer, device="cpu"))
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()


def put_tensor(model: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, attribute), torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    setattr(module, attribute, tensor)
