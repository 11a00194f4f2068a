"""What each library's configuration says: which modules are quantized, and in what layout."""

from __future__ import annotations

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct, field

from ....base.dtypes import DType
from ....base.errors import MeshwrightError
from .layouts import (
    Awq,
    ExpertBlocks,
    Gptq,
    Layout,
    PackedFloats,
    PackedIntegers,
    ScaledBytes,
    Tile,
)

Size: TypeAlias = Annotated[int, Meta(ge=1, description="a positive integer")]
GroupSize: TypeAlias = Annotated[int, Meta(ge=-1, description="a positive integer, or -1")]

_FP8: Final = DType.F8E4M3FN


class Module(NamedTuple):
    """A module with a matrix. A dry run knows all this, and the files give only the name."""

    name: str
    kind: str | None = None
    """`Linear`, `Embedding`, or `experts` for a stack."""
    outputs: int = 0
    is_head: bool = False
    is_in_layer: bool = False
    """Whether it is in one of the text model's repeated layers."""


class Scheme(Struct):
    """The fields of a subclass are keys of the configuration."""

    covers_conv1d: ClassVar[bool] = False
    """Whether GPT-2's `[K, N]` modules are stored as a Linear would be."""

    def layouts(self, module: Module) -> list[Layout]:
        """The layouts that the module may have if it is quantized, the most likely first."""
        raise NotImplementedError

    def covers(self, module: Module) -> bool:
        """Whether the module is quantized. Where there are files, those decide."""
        raise NotImplementedError

    def all_layouts(self) -> list[Layout]:
        """Raises if any part of the scheme cannot be read."""
        return self.layouts(Module(""))

    @property
    def rounds_activations(self) -> bool:
        return False


def _unreadable(what: str, readable: str = "") -> MeshwrightError:
    return MeshwrightError(f"{what} cannot be read" + f"; {readable} can" * bool(readable))


def _block(group_size: int | None) -> int | None:
    return group_size if group_size and group_size > 0 else None


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise MeshwrightError(f'"{pattern}" is not a regular expression: {error}') from None


def _is_listed(module: Module, patterns: list[str] | None) -> bool:
    """As transformers reads `modules_to_not_convert`."""
    name, boundary = module.name, r"(?:(?<=\.)|(?=\.|$))"
    return any(name.endswith(p) or _matches(f"(?:{p}){boundary}", name) for p in patterns or ())


def _tile(sizes: list[int] | None, key: str) -> Tile:
    if sizes is None or len(sizes) != 2:
        raise MeshwrightError(f"{key} must have two sizes")
    return Tile(*sizes)


class GptqScheme(Scheme):
    covers_conv1d = True

    bits: Size
    group_size: GroupSize = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, dict[str, Any]] | None = None
    """Other settings for the modules that match a pattern. `-:` before it leaves them float."""

    def layouts(self, module: Module) -> list[Layout]:
        version = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format
        if (version := (version or "gptq").lower()) not in ("gptq", "gptq_v2"):
            raise _unreadable(f'GPTQ\'s format "{version}"', "gptq and gptq_v2")
        if self.rotation or self.pack_dtype != "int32":
            key = "rotation" if self.rotation else "pack_dtype"
            raise _unreadable(f'GPTQ with {key} "{getattr(self, key)}"')
        own = self._override(module)[1]
        bits, size = own.get("bits", self.bits), own.get("group_size", self.group_size)
        if bits not in (2, 3, 4, 8) or not isinstance(size, int):
            raise _unreadable(f"GPTQ with {bits} bits in groups of {size}", "2, 3, 4 and 8 bits")
        is_reordered = own.get("desc_act", self.desc_act) and not self.static_groups
        return [Gptq(bits, _block(size), own.get("sym", self.sym), is_reordered, version == "gptq")]

    def covers(self, module: Module) -> bool:
        listed = [name for names in self.modules_in_block_to_quantize or () for name in names]
        if self._override(module)[0].startswith("-:") or module.kind == "Embedding":
            return False
        is_listed = not listed or module.name.endswith(tuple(listed))
        is_packable = module.outputs * self.bits % 32 == 0
        return self.lm_head if module.is_head else module.is_in_layer and is_listed and is_packable

    def _override(self, module: Module) -> tuple[str, dict[str, Any]]:
        for pattern, settings in (self.dynamic or {}).items():
            if _matches(pattern.removeprefix("-:").removeprefix("+:"), module.name):
                return pattern, settings
        return "", {}


class AwqScheme(Scheme):
    covers_conv1d = True

    bits: Size = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def layouts(self, module: Module) -> list[Layout]:
        version = self.backend if self.backend == "llm-awq" else self.version or self.format
        if (version := (version or "gemm").lower()) != "gemm" or self.bits != 4:
            raise _unreadable(f'AWQ\'s version "{version}" with {self.bits} bits', "gemm with 4")
        return [Awq(_block(self.group_size), not self.zero_point)]

    def covers(self, module: Module) -> bool:
        is_skipped = any(part in module.name for part in self.modules_to_not_convert or ())
        is_packable = module.kind != "Embedding" and module.outputs % 8 == 0
        return module.is_in_layer and is_packable and not is_skipped


class Fp8Scheme(Scheme):
    weight_block_size: list[Size] | None = None
    scale_fmt: str | None = None
    expert_dtype: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def layouts(self, module: Module) -> list[Layout]:
        if self.expert_dtype not in (None, "fp8"):
            raise _unreadable(f'fp8 with expert_dtype "{self.expert_dtype}"')
        # Despite their name, the scales multiply.
        suffix, sizes = "_scale_inv", self.weight_block_size
        if sizes is not None:
            tile = _tile(sizes, "weight_block_size")
            as_exponents = [ScaledBytes(_FP8, tile, suffix, DType.F8E8M0)]
            in_floats = ScaledBytes(_FP8, tile, suffix, DType.F32)
            return [in_floats, *as_exponents * (self.scale_fmt == "ue8m0")]
        ways = ((Tile(), suffix), (Tile(), "_scale"), (Tile(128, 128), suffix))
        return [ScaledBytes(_FP8, tile, each, DType.F32) for tile, each in ways]

    def covers(self, module: Module) -> bool:
        is_skipped = _is_listed(module, self.modules_to_not_convert or self.ignored_layers)
        return module.kind != "Embedding" and not module.is_head and not is_skipped

    @property
    def rounds_activations(self) -> bool:
        return True


class Mxfp4Scheme(Scheme):
    modules_to_not_convert: list[str] | None = None

    def layouts(self, module: Module) -> list[Layout]:
        return [ExpertBlocks()]

    def covers(self, module: Module) -> bool:
        return module.kind == "experts" and not _is_listed(module, self.modules_to_not_convert)


class _Arguments(Struct):
    num_bits: Size = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: list[Size] | None = None
    actorder: str | bool | None = None

    @property
    def tile(self) -> Tile:
        if self.strategy == "block":
            return _tile(self.block_structure, "block_structure")
        is_by_row = self.strategy != "tensor" if self.strategy else self.group_size is not None
        return Tile(1, _block(self.group_size)) if is_by_row else Tile()


class _Group(Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: dict[str, Any] | None = None
    format: str | None = None


class CompressedTensorsScheme(Scheme):
    config_groups: dict[str, _Group] = field(default_factory=dict[str, _Group])
    format: str = "dense"
    ignore: list[str] | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def layouts(self, module: Module) -> list[Layout]:
        return [self._layout(group) for group in self._groups_of(module)] or self.all_layouts()

    def all_layouts(self) -> list[Layout]:
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise _unreadable(f'compressed-tensors\' sparse format "{sparsity}"')
        if self.transform_config:
            raise _unreadable("compressed-tensors with a transform_config")
        return [self._layout(group) for group in self.config_groups.values() if group.weights]

    def covers(self, module: Module) -> bool:
        is_ignored = any(self._names(target, module) for target in self.ignore or ())
        return bool(self._groups_of(module)) and not is_ignored

    @property
    def rounds_activations(self) -> bool:
        groups = self.config_groups.values()
        return bool(self.kv_cache_scheme) or any(group.input_activations for group in groups)

    @staticmethod
    def _names(target: str, module: Module) -> bool:
        if target.startswith("re:"):
            return _matches(target.removeprefix("re:"), module.name)
        return target in (module.name, "Linear" if module.kind == "experts" else module.kind)

    def _groups_of(self, module: Module) -> list[_Group]:
        """A target that is a name goes before a pattern, and that before a class."""
        groups = {t: g for g in self.config_groups.values() if g.weights for t in g.targets}
        classes = ("Linear", "Embedding")
        order = sorted(groups, key=lambda t: (t in classes, t.startswith("re:"), t))
        is_unknown = module.kind is None
        return [groups[t] for t in order if self._names(t, module) or (is_unknown and t in classes)]

    def _layout(self, group: _Group) -> Layout:
        weights = group.weights or _Arguments()
        form, bits, tile = group.format or self.format, weights.num_bits, weights.tile
        is_reordered = weights.actorder in (True, "group", "dynamic")
        if form == "pack-quantized" and weights.type == "int" and bits <= 8:
            return PackedIntegers(bits, tile, weights.symmetric, is_reordered)
        if form == "nvfp4-pack-quantized":
            return PackedFloats("_packed", tile.block or 16, "_global_scale", upper_divides=True)
        if form == "mxfp4-pack-quantized":
            return PackedFloats("_packed", tile.block or 32)
        if form == "mxfp8-quantized":
            return ScaledBytes(_FP8, tile, scale_type=DType.F8E8M0)
        if form in ("int-quantized", "float-quantized", "naive-quantized") and bits <= 8:
            layout = ScaledBytes(DType.I8 if weights.type == "int" else _FP8, tile)
            return replace(layout, symmetric=weights.symmetric, is_reordered=is_reordered)
        raise _unreadable(f'compressed-tensors\' format "{form}" for {weights.type}{bits}')


class _Algorithm(Struct):
    quant_algo: str
    group_size: GroupSize | None = None


class ModelOptScheme(Scheme):
    quant_algo: str | None = None
    group_size: GroupSize | None = None
    quantized_layers: dict[str, _Algorithm] = field(default_factory=dict[str, _Algorithm])
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None

    def layouts(self, module: Module) -> list[Layout]:
        own = self._algorithm(module)
        return [self._layout(own)] if own else self.all_layouts()

    def all_layouts(self) -> list[Layout]:
        every = self.quantized_layers.values() or filter(None, [self._algorithm(Module(""))])
        return [*dict.fromkeys(map(self._layout, every))]

    def covers(self, module: Module) -> bool:
        patterns = self.exclude_modules or self.ignore
        is_skipped = any(fnmatchcase(module.name, pattern) for pattern in patterns or ())
        is_skipped |= module.kind == "Embedding" or (module.is_head and not patterns)
        return self._algorithm(module) is not None and not is_skipped

    @property
    def rounds_activations(self) -> bool:
        return self.quant_algo not in ("W4A16_NVFP4", "FP8_PB_WO")

    def _algorithm(self, module: Module) -> _Algorithm | None:
        if not self.quantized_layers:
            return _Algorithm(self.quant_algo, self.group_size) if self.quant_algo else None
        parents = accumulate(module.name.split("."), "{}.{}".format)
        return next(filter(None, map(self.quantized_layers.get, parents)), None)

    @staticmethod
    def _layout(algorithm: _Algorithm) -> Layout:
        name, size = algorithm.quant_algo.upper(), _block(algorithm.group_size)
        tiles = {
            "FP8": Tile(),
            "FP8_PER_CHANNEL_PER_TOKEN": Tile(1),
            "FP8_PB_WO": Tile(size or 128, size or 128),
        }
        if name in tiles:
            return ScaledBytes(_FP8, tiles[name], scale_type=DType.F32)
        if name in ("NVFP4", "W4A16_NVFP4"):
            return PackedFloats("", size or 16, "_scale_2")
        raise _unreadable(f'ModelOpt\'s quant_algo "{algorithm.quant_algo}"', "FP8 and NVFP4")


SCHEMES: Final[dict[str, type[Scheme]]] = {
    "awq": AwqScheme,
    "compressed-tensors": CompressedTensorsScheme,
    "fp8": Fp8Scheme,
    "gptq": GptqScheme,
    "modelopt": ModelOptScheme,
    "mxfp4": Mxfp4Scheme,
}
