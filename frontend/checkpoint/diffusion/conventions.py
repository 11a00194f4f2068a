"""What the names of arguments and settings mean throughout diffusers.

These are only guesses, which trials on the model itself accept or reject.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, cast

from ..conditions import BATCH
from .call import Argument, Element, Input, Packing

UNKNOWN: Final = "?"
"""It starts the name of a width, which the first layer that reads the input will tell."""

_TOKENS: Final = "data[batch_size,image_tokens,?]"
_IMAGE: Final = "data[batch_size,?,rows,columns]"
_VIDEO: Final = "data[batch_size,?,frames,rows,columns] | data[batch_size,frames,?,rows,columns]"
_SOUND: Final = "data[batch_size,?,frames]"
_FEATURES: Final = "data[batch_size,?] | data[batch_size,@_length,?]"
_FORMS: Final = {
    r"(r_|audio_)?timesteps?(_r|_ratio)?|t|guidance|sigma|ofs|.*seconds": "float32[batch_size]",
    r"class_labels|style": "int64[batch_size] | data[batch_size,?]",
    r"encoder_hidden_states": "data[batch_size,text_length,?]",
    r"encoder_hidden_states_(.*)(?<!mask)": "data[batch_size,@_length,?]",
    r"(?:encoder|text)_.*mask(?:_(.*))?": "int64[batch_size,@_length] | bool[batch_size,@_length]",
    r"attention_mask": "bool[batch_size,text_length]",
    r".*_mask": "data[1,1,rows,columns] | data[batch_size,1,frames,rows,columns]",
    r"img_ids": "float32[image_tokens,axes] | float32[batch_size,image_tokens,axes]",
    r"txt_ids": "float32[text_length,axes] | float32[batch_size,text_length,axes]",
    r"(original|target)_size|crop_coords": "float32[batch_size,2]",
    r"image_meta_size": "float32[batch_size,6]",
    r"added_time_ids": "float32[batch_size,3]",
    r"controlnet_cond": f"data[batch_size,?,8*rows,8*columns] | {_IMAGE} | {_TOKENS}",
    r"added_cond_kwargs": (
        "dict text_embeds:data[batch_size,?] time_ids:float32[batch_size,6]"
        " | dict resolution:float32[batch_size,2] aspect_ratio:float32[batch_size,1]"
        " | dict image_embeds:data[batch_size,?]"
        " | dict text_embeds:data[batch_size,?] image_embeds:data[batch_size,?]"
    ),
    r"image_rotary_emb": (
        "tuple rotary_cos:float32[?tokens,?head] rotary_sin:float32[?tokens,?head]"
    ),
    r"img_shapes": "grid img_shapes:int64[images,rows,columns]",
    r"num_frames": "number num_frames:int64[frames]",
    r"height": "number height:int64[rows]",
    r"width": "number width:int64[columns]",
    r".*latents.*|.*_hidden_states": f"{_VIDEO} | {_IMAGE} | {_FEATURES}",
}
"""`@` is what the name's pattern captures, and `?` is a width of the argument's own."""

_USUAL: Final = re.compile(
    r"timesteps?|encoder_hidden_states|pooled_projections|(img|txt)_ids|img_shapes|height|width"
)
"""Arguments that have a default only so that they can follow others that have one."""
_SELDOM: Final = re.compile(r".*(controlnet_(?!cond$)|residual|cache).*")
"""What only another model can give."""


@dataclass(frozen=True)
class Parameter:
    """An argument of the model, with the forms that it may take, the likeliest first."""

    name: str
    forms: tuple[Argument, ...]
    required: bool
    expected: bool
    """Whether pipelines give it."""


def parameters(model: Any, method: str) -> list[Parameter]:
    signature = inspect.signature(getattr(model, method)).parameters.values()
    named = [each for each in signature if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    found: list[Parameter] = []
    for each in named:
        required = each.default is each.empty
        if not found:
            forms = _sample_forms(model, {other.name for other in named})
        else:
            forms = _conventional(each) if required or each.default is None else ""
        if forms := forms.replace("axes", str(_rotary_axes(model.config))):
            expected = required or not found or _is_expected(model, each.name, named[0].name)
            parsed = tuple(_parse(each.name, form) for form in forms.split(" | "))
            found.append(Parameter(each.name, parsed, required, expected))
    return found


def _sample_forms(model: Any, names: set[str]) -> str:
    """For the first argument, which is what the model denoises, encodes or decodes."""
    if names & {"img_shapes", "height"}:
        return f"data[batch_size,{'frames' if 'height' in names else 'images'}*rows*columns,?]"
    if "img_ids" in names:
        return f"{_TOKENS} | {_IMAGE}"
    is_video = any(_is_kind(module, "Conv3d") for module in model.modules())
    is_video |= re.search("3D|Video|Temporal|Motion", type(model).__name__) is not None
    return " | ".join([*((_VIDEO, _IMAGE) if is_video else (_IMAGE, _VIDEO)), _SOUND, _TOKENS])


def _is_kind(module: object, pattern: str) -> bool:
    return any(re.search(pattern, cls.__name__) for cls in type(module).__mro__)


def _conventional(parameter: inspect.Parameter) -> str:
    if _SELDOM.fullmatch(parameter.name):
        return ""
    for pattern, forms in _FORMS.items():
        if match := re.fullmatch(pattern, parameter.name):
            own = "text" if "mask" in parameter.name else parameter.name
            return forms.replace("@", f"text_{match[1]}" if match.lastindex else own)
    annotation = str(parameter.annotation)
    if re.search("Tensor", annotation) and not re.search("(?i)list|dict|tuple", annotation):
        return f"{_FEATURES} | float32[batch_size]".replace("@", parameter.name)
    return ""


def _is_expected(model: Any, name: str, first: str) -> bool:
    if name == "image_rotary_emb":
        has_own = any(_is_kind(module, "Rotary") for module in model.modules())
        return not has_own and model.config.get("use_rotary_positional_embeddings", True)
    if name == "num_frames":
        return True
    # A UNet's first argument is `sample`, and its pipelines let it see the padding of the text.
    is_text_mask = re.fullmatch("(encoder|text)_.*mask.*", name) and first != "sample"
    return bool(is_text_mask or _USUAL.fullmatch(name))


def _parse(name: str, form: str) -> Argument:
    packing, *entries = form.split() if ":" in form else ("tensor", f"{name}:{form}")
    inputs: list[Input] = []
    for entry in entries:
        port, element, *dims = re.split(r"[:\[,]", entry.removesuffix("]"))
        shape = tuple(UNKNOWN + port if dim == UNKNOWN else dim for dim in dims)
        inputs.append(Input(port, cast("Element", element), shape))
    return Argument(name, cast("Packing", packing), tuple(inputs))


def examples(name: str, config: Mapping[str, Any]) -> list[int]:
    """Values to try for a size, the likeliest first. A model's own sizes take its usual branch."""
    if name == BATCH:
        return [2, 1]
    if name == "images":
        return [1]
    if name in ("rows", "columns"):
        own = config.get("sample_height" if name == "rows" else "sample_width")
        size: Any = own or config.get("sample_size") or 32
        size = size[-1 if name == "columns" else -2 % len(size)] if _is_list(size) else size
        return [size, 32] if isinstance(size, int) else [32]
    if name == "frames":
        frames = config.get("sample_frames") or 0
        own = (frames - 1) // (config.get("temporal_compression_ratio") or 1) + 1
        return [
            *([own, own + 1] if frames else []),
            *_settings(config, "video_length"),
            2,
            5,
            1,
            256,
        ]
    if name.endswith("_length"):
        own = _settings(config, rf"text\w*len\w*{name.split('_')[-2].removeprefix('text')}")
        return [*own, 512, *_settings(config, "len|embeddings"), 7]
    return [*_settings(config, "channels|_dim$")] if name.startswith(UNKNOWN) else [256]


def _rotary_axes(config: Mapping[str, Any]) -> int:
    """How many coordinates a token has."""
    return next(
        (len(value) for key, value in config.items() if "axes" in key and _is_list(value)), 3
    )


def _settings(config: Mapping[str, Any], pattern: str) -> Iterator[int]:
    values = (value for key, value in config.items() if re.search(pattern, key))
    return (value for value in values if type(value) is int and value > 0)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
