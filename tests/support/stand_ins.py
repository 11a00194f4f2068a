"""Stand-ins for a GPU, NCCL and TensorRT's runtime, on the host's memory.

Each call of CUDA or NCCL first goes to the real bindings, which check its arguments and then find
no driver. Run as a program, this is `meshwright-run` on the stand-ins, set up by variables:
`GPUS` is their number, `OWN_GPUS` shows each process other ones, and
 `IGNORES_GROUPS` makes the engines sum over all ranks.
"""

import ctypes
import json
import os
import pickle
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from cuda.bindings import runtime
from meshwright.runtime import opening, session, tensorrt_builder
from meshwright.runtime.backend import HostBackend
from meshwright.runtime.collectives import Collective
from meshwright.runtime.gpu import context, device, engines, nccl, triton
from meshwright.runtime.interface import Port
from meshwright.runtime.plan import Plan
from meshwright.runtime.rank import Rank
from nccl.bindings import nccl as real_nccl

BLOCKS, COPIED = {}, {"to the host": 0}
COMMUNICATORS = {}


def memory(address, size, dtype=np.uint8):
    data = (ctypes.c_uint8 * (int(size) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(data, dtype)


class Checked:
    """Attributes come from the real module, and calls go to it first."""

    def __init__(self, real, stand_in):
        self.real, self.stand_in = real, stand_in

    def __getattr__(self, name):
        if not hasattr(self.stand_in, name):
            return getattr(self.real, name)

        def call(*arguments):
            with suppress(RuntimeError):  # NCCL's library is not there.
                getattr(self.real, name)(*arguments)
            return getattr(self.stand_in, name)(*arguments)

        return call


class Cuda:
    def __getattr__(self, name):
        results = {
            "cudaGetDeviceCount": int(os.environ.get("GPUS", 8)),
            "cudaGetDevice": 0,
            "cudaStreamCreate": 1,
            "cudaDeviceGetDefaultMemPool": 1,
        } | dict.fromkeys(["cudaSetDevice", "cudaMemPoolSetAttribute", "cudaStreamSynchronize"])
        if name not in results:
            raise AttributeError(name)
        return lambda *_: (0, results[name])

    def cudaGetDeviceProperties(self, index):
        uuid = SimpleNamespace(bytes=b"%d %d" % (index, os.getpid() * ("OWN_GPUS" in os.environ)))
        return 0, SimpleNamespace(name=os.environ.get("GPU_NAME", "none").encode(), uuid=uuid)

    def cudaMallocAsync(self, size, _):
        block = np.full(size, 0xFF, np.uint8)  # NaN, so that memory which is not cleared shows.
        BLOCKS[block.ctypes.data] = block
        return 0, block.ctypes.data

    def cudaFreeAsync(self, address, _):
        BLOCKS.pop(address).fill(0xFF)

    def cudaMemsetAsync(self, address, value, size, _):
        return (memory(address, size).fill(value),)

    def cudaMemcpyAsync(self, target, source, size, *_):
        COPIED["to the host"] += size * (target not in BLOCKS)
        memory(target, size)[:] = memory(source, size)
        return (0,)

    def cudaMemcpy2DAsync(self, target, target_pitch, source, source_pitch, size, rows, *_):
        for row in range(rows):
            memory(target + row * target_pitch, size)[:] = memory(source + row * source_pitch, size)
        return (0,)


class Members:
    """A communicator, whose members leave their values for each other in a folder."""

    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank, self.turns = Path(folder), size, rank, {}

    def run(self, collective, value):
        group = collective.group
        turn = self.turns[group] = self.turns.get(group, 0) + 1
        files = {rank: self.folder / f"{group} {turn} {rank}" for rank in group}
        (partial := self.folder / str(self.rank)).write_bytes(pickle.dumps(value))
        partial.rename(files[self.rank])
        while not all(file.exists() for file in files.values()):
            time.sleep(0.002)
        parts = [pickle.loads(file.read_bytes()) for file in files.values()]
        return collective.results(parts)[group.index(self.rank)]


class Nccl:
    def get_version(self):
        return 22800

    def get_unique_id(self):
        return os.path.relpath(tempfile.mkdtemp(dir=".")).encode().ljust(128)

    def comm_init_rank(self, size, name, rank):
        COMMUNICATORS[handle := len(COMMUNICATORS) + 1] = Members(name.decode().strip(), size, rank)
        return real_nccl.Comm(handle)

    def comm_abort(self, communicator):
        COMMUNICATORS[communicator.handle] = None

    def __getattr__(self, name):
        kind = name.replace("allto_all", "all_to_all")
        if not kind.endswith(("reduce", "gather", "scatter", "broadcast", "to_all")):
            raise AttributeError(name)

        def run(source, target, count, dtype, *rest):
            *how, communicator, _ = rest
            members = COMMUNICATORS[communicator.handle]
            reduction = how.pop(0).name.lower() if "reduce" in kind else "none"
            collective = Collective(kind, tuple(range(members.size)), reduction, *how)
            count *= members.size if kind.endswith(("scatter", "to_all")) else 1
            result = members.run(collective, memory(source, count, dtype.name.lower()).copy())
            if kind not in ("reduce", "gather") or members.rank == collective.root:
                memory(target, result.size, result.dtype)[:] = result

        return run


class Engine:
    """It is its own context too, and keeps to its profile."""

    def __init__(self, data):
        self.request, model = pickle.loads(data)
        graph = onnx.load_from_string(model).graph
        self.inputs = {value.name: Port.of(value) for value in graph.input}
        self.ports = self.inputs | {value.name: Port.of(value) for value in graph.output}
        self.num_io_tensors, self.shapes, self.addresses = len(self.ports), {}, {}
        self.path, self.members = Path(self.request["model"]), Members(".", 1, 0)
        if not self.path.exists():
            (path := Path(tempfile.mkdtemp(dir="."), "m.onnx")).write_bytes(model)
            self.path = path
        self.rank = None
        self.aliases = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "TensorScatter"}
        self.get_aliased_input_tensor = self.aliases.get

    def create_execution_context(self):
        return self

    def set_communicator(self, capsule):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        handle = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"ncclComm_t")
        self.members = COMMUNICATORS[handle]
        return True

    def get_tensor_name(self, index):
        return list(self.ports)[index]

    def get_tensor_dtype(self, name):
        names = {dtype: kind for kind, dtype in context._TYPES.items()}
        return SimpleNamespace(name=names[self.ports[name].dtype])

    def get_tensor_location(self, _):
        return SimpleNamespace(name="DEVICE")

    def get_tensor_mode(self, name):
        return SimpleNamespace(name="INPUT" if name in self.inputs else "OUTPUT")

    def set_output_allocator(self, _, allocator):
        self.allocator = allocator
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.request["shapes"].get(name, [shape] * 3)
        self.shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address in BLOCKS

    def execute_async_v3(self, stream):
        ranks = range(self.members.size)
        if self.rank is None:
            plan = Plan(self.path, (self.path,) * len(ranks), ranks, [ranks], {}, None, {})
            self.rank = Rank(plan, self.members.rank, session.SessionSettings(), HostBackend())
            self.rank.prepare()
        feeds = {
            name: memory(self.addresses[name], np.prod(shape), self.ports[name].dtype.numpy)
            .reshape(shape)
            .copy()
            for name, shape in self.shapes.items()
        }
        execution, answer = self.rank.execute(feeds), None
        try:
            while True:
                collective, value = execution.send(answer)
                if "IGNORES_GROUPS" in os.environ:
                    collective = Collective(collective.kind, tuple(ranks), collective.reduction)
                answer = self.members.run(collective, value)
        except StopIteration as end:
            for name, value in end.value.items():
                if name in self.aliases:
                    if (address := self.addresses.get(name)) != self.addresses[self.aliases[name]]:
                        return False
                    memory(address, value.size, value.dtype)[:] = value.reshape(-1)
                    continue
                address = self.allocator.reallocate_output_async(name, 0, value.nbytes, 256, stream)
                memory(address, value.size, value.dtype)[:] = value.reshape(-1)
                self.allocator.notify_shape(name, value.shape)
        return True


def build(request):
    with Path("builds.txt").open("a") as log:
        print(json.dumps(request), file=log)
    model = Path(request["model"]).read_bytes()
    Path(request["engine"]).write_bytes(pickle.dumps((request, model)))
    return []


TENSORRT = SimpleNamespace(
    __name__="tensorrt",
    __version__="0",
    ILogger=object,
    IOutputAllocator=object,
    init_libnvinfer_plugins=lambda *_: setattr(TENSORRT, "load", Engine),
    load=lambda _: None,  # An engine may hold plugins, which must have been registered.
    Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=TENSORRT.load),
)


def install(patch=setattr):
    """onnxruntime's CPU provider then plays its CUDA provider."""
    library, find_provider = device.library, opening.find_provider
    checked = {"cuda.bindings.runtime": Checked(runtime, Cuda())}
    checked["nccl.bindings.nccl"] = Checked(real_nccl, Nccl())
    for module in (device, nccl):
        patch(module, "library", lambda name, package: checked.get(name) or library(name, package))
    patch(device.Gpu, "kind", "cpu")
    choose, open_cuda = {"cuda": session.CUDA}.get, opening.CudaBackend.open
    patch(opening, "find_provider", lambda name: choose(name) or find_provider(name))
    on_cpu = session.SessionSettings(threads=1)
    patch(opening.CudaBackend, "open", lambda *arguments: open_cuda(*arguments[:-1], on_cpu))
    for module in (engines, context, opening, triton):
        patch(module, "tensorrt", lambda: TENSORRT)
    patch(tensorrt_builder, "run", build)


if __name__ == "__main__":
    from meshwright.api import run_tool
    from meshwright.runtime.processes import launcher

    install()
    launch = launcher.launch
    launcher.launch = lambda _, ranks: launch([sys.executable, "-P", *sys.argv], ranks)
    run_tool.main()
