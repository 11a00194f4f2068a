"""`--measure-machine`, with made-up timings and GPUs. benchmarks/layouts.py has real ones."""

import json
from types import SimpleNamespace

import pytest
from meshwright.api.measure import cores
from meshwright.base.load import Load
from meshwright.base.machine.gpus import GPUS, LINKS, PCIE
from meshwright.base.machine.reading import machine_of, read_machine
from meshwright.passes.estimate import estimate_module
from meshwright.runtime.gpu import device
from meshwright.runtime.processes.cores import Seat
from meshwright.runtime.timer import LOADS, Timings
from pytest import approx
from support import opt_tool
from support.machines import decoder, machine_file

# As CUDA reports them: GiB, capability, multiprocessors, both clocks in MHz, and the bus's bits.
CARDS = {
    "NVIDIA GeForce RTX 4090": (24, (8, 9), 128, 2520, 10501, 384),
    "NVIDIA GeForce RTX 3090": (24, (8, 6), 82, 1695, 9751, 384),
    "NVIDIA H100 80GB HBM3": (79, (9, 0), 132, 1980, 2619, 5120),
    "NVIDIA A100-SXM4-40GB": (40, (8, 0), 108, 1410, 1215, 5120),
    "NVIDIA A40": (44, (8, 6), 84, 1740, 7251, 384),
    "Tesla P100-PCIE-16GB": (16, (6, 0), 56, 1329, 715, 4096),
}
RTX_4090, RTX_3090, H100, SMALL_A100, A40, P100 = CARDS


class Driver:
    """Both CUDA and NVML. `unlinked` is a GPU without NVLink."""

    def __init__(self, names, unlinked):
        self.names, self.unlinked = names, unlinked

    def cudaGetDeviceCount(self):
        return 0, len(self.names)

    def cudaGetDeviceProperties(self, index):
        name, uuid = self.names[index], SimpleNamespace(bytes=index.to_bytes(16))
        return 0, SimpleNamespace(
            name=name.encode(), totalGlobalMem=CARDS[name][0] << 30, uuid=uuid
        )

    def cudaDeviceGetAttribute(self, key, index):
        _, (major, minor), processors, clock, memory_clock, bits = CARDS[self.names[index]]
        return 0, {
            "ComputeCapabilityMajor": major,
            "ComputeCapabilityMinor": minor,
            "MultiProcessorCount": processors,
            "ClockRate": clock * 1000,
            "MemoryClockRate": memory_clock * 1000,
            "GlobalMemoryBusWidth": bits,
        }[key.name.removeprefix("cudaDevAttr")]

    def init_v2(self):
        if self.unlinked == "no library":
            raise RuntimeError("not found")

    def shutdown(self):
        pass

    def device_get_handle_by_uuid(self, uuid):
        return int(uuid.removeprefix("GPU-00000000-0000-0000-0000-"), 16)

    def device_get_p2p_status(self, one, other, _):
        return 5 * (self.unlinked in (one, other))


@pytest.fixture
def measured(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvml")
    from support.stand_ins import Checked

    def measure(*names, unlinked=None, flags=()):
        """The machine, or None, and the messages."""
        driver, path = Driver(names, unlinked), tmp_path / "m.json"
        monkeypatch.setattr(device, "library", lambda *named: Checked(library(*named), driver))
        outcome = opt_tool("--measure-machine", path, *flags)
        return None if outcome.status else read_machine(str(path)), outcome.err

    library = device.library
    return measure


def test_known_gpus_have_their_measured_rates_and_their_own_memory(measured):
    machine, said = measured(RTX_4090, H100, H100)
    assert machine.describe(machine.usable) == "1xrtx4090+2xh100" and not said
    assert (machine.devices[2].memory, machine.devices[2].tflops) == (79 << 30, GPUS["h100"].tflops)


@pytest.mark.parametrize(
    ("card", "name", "gb_per_s", "tflops"),
    [
        (A40, "a40", 696, 150),
        (RTX_3090, "rtx3090", 936, 71),
        (SMALL_A100, "a100-sxm4-40gb", 1555, 312),
    ],
)
def test_other_gpus_reach_a_part_of_their_data_sheets(measured, card, name, gb_per_s, tflops):
    machine, said = measured(card)
    [gpu] = machine.devices
    assert gpu.name == name and "fp8" not in gpu.tflops and "worked out from its clocks" in said
    assert (gpu.gb_per_s, gpu.tflops["f16"]) == approx((0.85 * gb_per_s, 0.7 * tflops), rel=0.01)


def test_nvlink_counts_only_where_it_joins_all(measured):
    assert measured(*[SMALL_A100] * 3)[0].link([0, 1, 2]) is LINKS["nvlink3"]
    machine, said = measured(*[H100] * 3, unlinked=2)
    assert machine.link([0, 1, 2]) is PCIE and "NVLink does not join every NVIDIA H100" in said
    mixed, _ = measured(H100, RTX_4090, H100, unlinked=1)
    assert mixed.link([0, 2]) is LINKS["nvlink4"] and mixed.link([0, 1, 2]) is PCIE
    pair, _ = measured(*[H100] * 3, unlinked=2, flags=["--ranks=2"])
    assert len(pair.devices) == 2 and pair.link([0, 1]) is LINKS["nvlink4"]
    machine, said = measured(H100, H100, unlinked="no library")
    assert machine.link([0, 1]) is PCIE and 'warning: "link" is taken to be pcie' in said


def test_gpus_that_cannot_be_described_are_refused(measured):
    assert "no figures for this machine's Tesla P100" in measured(P100)[1]
    assert "2 ranks need as many GPUs; there are 1" in measured(H100, flags=["--ranks=2"])[1]


def test_a_misspelt_link_is_told_the_names(tmp_path):
    said = opt_tool("--machine", machine_file(tmp_path, link="nvlink"), stdin=decoder(1)).err
    assert "link must be one of pcie, nvlink3" in said


@pytest.mark.parametrize(("count", "speed"), [(1, 1), (2, 0.2), (4, 5)])
def test_the_description_gives_back_the_machine_that_was_timed(count, speed):
    truth = cores.Figures(*(1.5 * value for value in cores.Figures()))
    truth = truth._replace(gb_per_s=12 * speed, tflops=0.2 * speed)
    machine, models, said = machine_of(truth.as_file(count)), cores.samples(count), []

    def forecasts(machine, loads):
        return [[estimate_module(m.module, machine, load, {}) for load in loads] for m in models]

    timed = forecasts(machine, LOADS)
    seconds = [[found.request for found in each] for each in timed]
    timings = Timings(seconds, timed[0][-1].memory[0] + (80 << 20))
    described = machine_of(cores.describe_cores(models, timings, count, said.append))
    assert described.devices[0].reserve == 80 << 20 and [d.severity for d in said] == ["remark"]
    unseen = [Load(5, 200, 20)]
    for [found], [true] in zip(*(forecasts(m, unseen) for m in (described, machine)), strict=True):
        assert (found.first_token, found.token) == approx((true.first_token, true.token), rel=0.03)


def test_timings_that_no_machine_gives_are_doubted():
    said, timings = [], Timings([[0.1, 0.01, 1, 0.1, 0.01]] * 3, 0)
    cores.describe_cores(cores.samples(1), timings, 1, said.append)
    assert said[0].severity == "warning" and "measure again" in said[0].message


def test_mistakes_are_found_before_anything_is_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(cores, "samples", None)
    (folder := tmp_path / "folder.json").mkdir()
    for flags, message in (
        ([folder], "cannot write"),
        ([tmp_path / "m.json", "model.onnx"], "takes --ranks alone"),
        ([tmp_path / "m.json", "--ranks", len(Seat.here().cores) + 1], "need as many cores"),
    ):
        said = opt_tool("--measure-machine", *flags).err
        assert message in said and "timing the cores" not in said


@pytest.mark.parametrize("count", [1, 2])
def test_timed_cores_can_be_planned_for(tmp_path, monkeypatch, count):
    if len(Seat.here().cores) < count:
        pytest.skip("too few cores")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(cores, "_DEEP", (2, 4))
    monkeypatch.setattr(cores, "_WIDE", (1, 6))
    outcome = opt_tool("--measure-machine", path := tmp_path / "m.json", "--ranks", count)
    assert outcome.status == 0 and "remark: timing the cores" in outcome.err
    flags = ["--pass=auto-shard", "--ranks", count, "--machine", path, "--dry-run"]
    plan = json.loads(opt_tool(*flags, stdin=decoder(2)).out)
    assert plan["estimate"]["gpus"] == ["core"] * count
