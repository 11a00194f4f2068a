"""Reads the value of `--machine`: named GPUs or a JSON file, and then settings."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeAlias, cast

from msgspec import Meta, Struct, structs

from ..amounts import parse_bytes
from ..errors import MeshwrightError, Place, UsageError
from ..typed_json import read_json, typed
from ..wording import counted, did_you_mean
from . import Arithmetic, Device, Machine
from .gpus import ETHERNET, GPUS, LINKS, PCIE, LinkName, usual_reserve
from .links import Link

_MOST_DEVICES: Final = 4096
_NODE: Final = 8
_LEAST_BYTES: Final = 4096
"""A smaller size was meant in another unit."""
_CHOICES: Final = {"collectives": ("nccl", "fused"), "batching": ("continuous", "static")}

_Count: TypeAlias = Annotated[int, Meta(gt=0, le=_MOST_DEVICES, description="from 1 to 4096")]
_Rate: TypeAlias = Annotated[
    float, Meta(ge=1e-9, le=1e9, description="a positive number up to 1e9")
]
_Time: TypeAlias = Annotated[float, Meta(ge=0, le=1e9, description="a number from 0 up")]
_Part: TypeAlias = Annotated[float, Meta(ge=-1e9, le=1, description="a number up to 1")]
_Bytes: TypeAlias = Annotated[int | str, Meta(description='a size, such as "24GiB"')]


class _Entry(Struct, forbid_unknown_fields=True, omit_defaults=True):
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value is not None}


class LinkEntry(_Entry):
    gb_per_s: _Rate
    latency_us: _Time


class RatesEntry(_Entry):
    f32: _Rate | None = None
    f16: _Rate | None = None
    fp8: _Rate | None = None
    int8: _Rate | None = None
    fp4: _Rate | None = None


class DeviceEntry(_Entry):
    """A GPU that is known by name needs only the figures that differ."""

    name: str
    count: _Count = 1
    memory: _Bytes | None = None
    reserve: _Bytes | None = None
    gb_per_s: _Rate | None = None
    tflops: RatesEntry | None = None
    link: LinkEntry | LinkName | None = None


class OverheadsEntry(_Entry):
    launch_us: _Time | None = None
    prompt_launch_us: _Time | None = None
    overlap: _Part | None = None
    repacks: bool | None = None
    widens: bool | None = None
    bf16_cost: _Rate | None = None
    run_us: _Time | None = None
    attention_rate: _Rate | None = None


class MachineFile(_Entry):
    devices: list[DeviceEntry]
    node: _Count = _NODE
    link: LinkEntry | LinkName | None = None
    network: LinkEntry | None = None
    shared_gb_per_s: _Rate | None = None
    shared_tflops: _Rate | None = None
    shared_memory: _Bytes | None = None
    overheads: OverheadsEntry | None = None
    collectives: Literal["nccl", "fused"] = "nccl"
    batching: Literal["continuous", "static"] = "continuous"


def split_machine(text: str) -> tuple[Path | str, list[str]]:
    """The file or the named GPUs, and the settings after them."""
    head, *settings = re.split(r",(?=\s*[\w-]+=)", text.strip())
    return Path(head) if head.lower().endswith(".json") else head, settings


def read_machine(text: str) -> Machine:
    head, settings = split_machine(text)
    if isinstance(head, Path):
        content = read_json(head, "the machine's description", "this is not a JSON file")
        try:
            machine = machine_of(typed(content, MachineFile, head))
        except MeshwrightError as error:
            raise MeshwrightError(error.message, Place(str(head))) from None
    else:
        machine = machine_of(MachineFile([*map(_named, head.split("+"))]))
    for setting in settings:
        machine = _with_setting(machine, *map(str.strip, setting.split("=", 1)))
    kept = (each for each in settings if not each.strip().startswith("use="))
    return replace(machine, text=",".join([str(head), *kept]))


def _named(text: str) -> DeviceEntry:
    match = re.fullmatch(r"(?:(\d{1,4})\s*x\s*)?([a-z]\w*)", text.strip().lower())
    if match is None or not 1 <= int(match[1] or 1) <= _MOST_DEVICES:
        raise UsageError(
            f'--machine: cannot read "{text}"; write 8xh100, 2xrtx4090+1xl40s or FILE.json'
        )
    if match[2] not in GPUS:
        others = f"; the GPUs are {', '.join(GPUS)}, and a JSON file can describe others"
        raise UsageError(f'--machine: no GPU "{match[2]}"{others}')
    return DeviceEntry(match[2], int(match[1] or 1))


def machine_of(file: MachineFile) -> Machine:
    link, network = _link(file.link), _link(file.network)
    if not 1 <= (total := sum(entry.count for entry in file.devices)) <= _MOST_DEVICES:
        raise UsageError(f"a machine has from 1 to {_MOST_DEVICES} devices, not {total}")
    devices: list[Device] = []
    known: dict[str, Device] = {}
    for entry in file.devices:
        device = _device(entry)
        own = _link(entry.link) or link or device.link
        device = replace(device, link=own, network=network or device.network)
        devices += [known.setdefault(repr(device), device)] * entry.count
    machine = Machine(
        tuple(devices),
        file.node,
        link or PCIE,
        file.collectives,
        file.batching,
        file.shared_gb_per_s,
        file.shared_tflops,
        None if file.shared_memory is None else _size("shared_memory", file.shared_memory),
    )
    overheads = replace(machine.overheads, **(file.overheads.given() if file.overheads else {}))
    if machine.shared_memory == 0:
        raise MeshwrightError("shared_memory must be above 0")
    return replace(machine, overheads=overheads)


def _link(entry: LinkEntry | LinkName | None) -> Link | None:
    return LINKS[entry] if isinstance(entry, str) else entry and Link(**entry.given())


def _device(entry: DeviceEntry) -> Device:
    rates = cast("dict[Arithmetic, float]", entry.tflops.given() if entry.tflops else {})
    if (known := GPUS.get(entry.name.lower())) is None:
        wide = rates.get("f16", rates.get("f32"))
        if entry.memory is None or entry.gb_per_s is None or wide is None:
            raise MeshwrightError(
                f'the device "{entry.name}" needs memory, gb_per_s and tflops for f16 or f32, '
                f"since it is none of {', '.join(GPUS)}"
            )
        known = Device(entry.name, 0, 0, 0, {"f32": wide / 2, "f16": wide}, PCIE, ETHERNET)
    owner = f'the device "{entry.name}"'
    memory = known.memory if entry.memory is None else _size(owner, entry.memory)
    reserve = usual_reserve(memory) if entry.reserve is None else _size(owner, entry.reserve)
    if reserve >= memory:
        raise MeshwrightError(f"{owner} has no memory beyond its reserve")
    gb_per_s = entry.gb_per_s or known.gb_per_s
    rates = {**known.tflops, **rates}
    return replace(known, memory=memory, reserve=reserve, gb_per_s=gb_per_s, tflops=rates)


def _size(owner: str, given: int | str) -> int:
    if 0 < (size := parse_bytes(given)) < _LEAST_BYTES:
        raise MeshwrightError(
            f'{owner} has a size of {counted(size, "byte")}; give it a unit, as in "{size}GiB"'
        )
    return size


def _with_setting(machine: Machine, key: str, value: str) -> Machine:
    count = len(machine.devices)
    numbers = [int(each) if re.fullmatch(r"\d{1,4}", each) else -1 for each in value.split("+")]
    if key in _CHOICES:
        if value in _CHOICES[key]:
            return replace(machine, **{key: value})
        expected = " or ".join(_CHOICES[key])
    elif key == "node":
        if len(numbers) == 1 and numbers[0] > 0:
            return replace(machine, node=numbers[0])
        expected = "the number of devices in a node"
    elif key == "use":
        if len(set(numbers)) == len(numbers) and all(0 <= each < count for each in numbers):
            return replace(machine, use=tuple(numbers))
        expected = f"some of the {counted(count, 'device')} by number, as in use=0+2"
    else:
        keys = [*_CHOICES, "node", "use"]
        hint = did_you_mean(key, keys, f"; the settings are {', '.join(keys)}")
        raise UsageError(f'--machine: no setting "{key}"{hint}')
    raise UsageError(f'--machine: {key} must be {expected}, not "{value}"')
