"""Writes a plan as a model of Triton's multi-device TensorRT backend."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, UsageError
from ...base.outputs import Outputs
from ...base.staging import staged
from ...base.wording import some
from ..interface import Port, Span
from ..model import read_rank
from ..plan import Plan
from .device import count_gpus, name_of_gpu
from .engine_rank import communicator_order, fed_ports, groups_of
from .engines import PACKAGES, check_target, engines_for, tensorrt
from .profile import Profile, dims_of

_TYPES: Final = {
    DType.F32: "FP32",
    DType.F16: "FP16",
    DType.BF16: "BF16",
    DType.I8: "INT8",
    DType.U8: "UINT8",
    DType.I32: "INT32",
    DType.I64: "INT64",
    DType.BOOL: "BOOL",
}


def write_triton_model(
    plan: Plan, folder: Path, sizes: Mapping[str, int], files: Outputs
) -> list[str]:
    """Build the engines for dims up to `sizes`, and write `folder`. Return warnings."""
    check_target(plan)
    graphs = [read_rank(plan, index).graph for index in range(len(plan.ranks))]
    inputs, outputs = fed_ports(graphs[0]), [*map(Port.of, graphs[0].output)]
    for reason in _misfits(plan, inputs, outputs):
        raise plan.error(f"Triton's TensorRT backend cannot serve it: {reason}")
    profile = Profile(inputs)
    profile.expect(_spans(plan, inputs, sizes))
    order = communicator_order(plan, 0)
    request, is_rtx = profile.request(), tensorrt().__name__ != PACKAGES[0]
    if not is_rtx:  # It builds for the first GPU, so the cache must tell kinds of GPU apart.
        count_gpus()
        request["gpu"] = name_of_gpu(0)
    engines = engines_for([(plan.ranks[rank], request) for rank in order], lambda own: [own])
    first = folder / "1" / "model.plan"
    with staged(first, files, "--triton") as stage:
        for number, engine in enumerate(engines):
            name = f"{first.name}.rank{number}" if len(engines) > 1 else first.name
            shutil.copyfile(engine, stage.add(name))
        if len(engines) > 1:  # Triton's check of a repository wants this name too.
            stage.add(first.name).hardlink_to(stage.folder / f"{first.name}.rank0")
    with staged(config := folder / "config.pbtxt", files, "--triton") as stage:
        text = "".join(f"{line}\n" for line in _config(inputs, outputs, len(order)))
        stage.add(config.name).write_text(text, "utf-8")
    warnings: list[str] = []
    if is_rtx:
        warnings.append(
            "these engines are TensorRT-RTX's; Triton needs its own release of tensorrt"
        )
    if any(len(group) < len(order) for group in groups_of(plan, 0, graphs[0])):
        warnings.append(
            "Triton does not check that TensorRT keeps to a collective's group, which one release "
            "does not; run the plan once with --backend tensorrt, which does"
        )
    return warnings


def _misfits(plan: Plan, inputs: list[Port], outputs: list[Port]) -> Iterator[str]:
    if len(plan.stages) > 1:
        yield "it has pipeline stages, and Triton passes nothing from rank to rank"
    if plan.divided:
        yield (
            f"the ranks hold parts of {some([*plan.split, *plan.interleaved])}, and Triton gives "
            "every rank the whole inputs and returns rank 0's outputs"
        )
    if plan.graphs:
        yield f"it needs its {some(list(plan.graphs))} graph too, and a model of Triton's has one"
    if plan.memory is not None:
        yield "it has a memory schedule, whose budget Triton does not apply"
    for name in {port.name for port in inputs} & {port.name for port in outputs}:
        yield f"{name} is both an input and an output, so TensorRT would rename it"
    for port in (*inputs, *outputs):
        if port.dtype not in _TYPES or not port.shape:
            yield f"Triton has no such tensor as {port}"


def _spans(plan: Plan, inputs: list[Port], sizes: Mapping[str, int]) -> dict[str, Span]:
    shapes = {port.name: port.shape or () for port in inputs}
    named = {dim for port in inputs for dim in dims_of(port) if isinstance(dim, str)}
    if unknown := [name for name in sizes if name not in named]:
        raise UsageError(f"--sizes names {some(unknown)}, but the dims are {some(sorted(named))}")
    states = plan.generation.states if plan.generation else ()
    pasts = {shapes[state.input][state.grows] for state in states if state.grows is not None}
    return {name: Span(int(name not in pasts), most, most) for name, most in sizes.items()}


def _config(inputs: list[Port], outputs: list[Port], ranks: int) -> Iterator[str]:
    yield from ('backend: "tensorrt"', "max_batch_size: 0")
    for key, ports in (("input", inputs), ("output", outputs)):
        for port in ports:
            if port.dtype is None or not port.name.isprintable():
                raise MeshwrightError(f"Triton's configuration cannot name {port.name!r}")
            dims = [dim if isinstance(dim, int) else -1 for dim in port.shape or ()]
            fields = f"name: {json.dumps(port.name, ensure_ascii=False)}"
            yield f"{key} {{ {fields} data_type: TYPE_{_TYPES[port.dtype]} dims: {dims} }}"
    yield f"instance_group {{ kind: {'KIND_MODEL' if ranks > 1 else 'KIND_GPU'} count: 1 }}"
    parameters = {
        "enable_multi_device": "true",
        "multi_device_gpus": ",".join(map(str, range(ranks))),
        "multi_device_per_rank_engines": "true",
    }
    for key, value in parameters.items() if ranks > 1 else ():
        yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
