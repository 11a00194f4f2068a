"""What onnxruntime runs before it is compiled, it runs afterwards, with the same results.

Each node test is tried at every opset that has its op, spelled as that opset spells it.
"""

from dataclasses import replace

import numpy as np
import onnx
from meshwright.api import MeshwrightError
from onnx import defs, helper
from support.node_tests import FAMILIES, node_cases, on_onnxruntime, written

OPSETS = range(1, defs.onnx_opset_version() + 1)
FORMER_ATTRIBUTES = {"K": "k", "constant_value": "value"}
"""Operands that had another name when they were attributes."""


def at_opset(case, opset):
    """The case with the attributes and operands of an opset, or None if that lacks the op.

    What the old op cannot say is left out. That changes the results, which onnxruntime gives anew.
    """
    case = case.copy()
    graph, [entry] = case.model.graph, case.model.opset_import
    [node] = graph.node
    if entry.domain or not defs.has(node.op_type, opset):
        return None
    own, old = (defs.get_schema(node.op_type, each) for each in (entry.version, opset))
    entry.version = opset
    attributes = {a.name: a for a in node.attribute}
    for formal, name in zip(own.inputs, node.input, strict=False):
        spec = old.attributes.get(FORMER_ATTRIBUTES.get(formal.name, formal.name))
        if spec and name and case.feeds[name].size:
            attributes[spec.name] = _attribute(spec, case.feeds[name])
    if opset < 29 and "Scatter" in node.op_type and any(a.s == b"mean" for a in node.attribute):
        return None  # That is not valid yet, and onnxruntime would ignore it.
    if node.op_type == "GridSample" and opset < 20 and "mode" in attributes:
        attributes["mode"].s = attributes["mode"].s.replace(b"l", b"bil").replace(b"cu", b"bicu")
    kept = [onnx.AttributeProto.FromString(a.SerializeToString()) for a in attributes.values()]
    del node.attribute[:]
    node.attribute.extend(a for a in kept if a.name in old.attributes)
    if node.op_type == "Resize" and opset < 13 <= own.since_version:
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32([]), "nothing"))
        node.input[:] = [name or "nothing" for name in node.input]
        if opset == 10:
            del node.input[1]
    del node.input[old.max_input :], node.output[old.max_output :]
    del graph.output[sum(map(bool, node.output)) :]
    for info in graph.output:
        info.ClearField("type")
    case.model.ir_version = max(case.model.ir_version, 4)
    return case


def _attribute(spec, array):
    kind = spec.type.name
    values = array.reshape(-1).astype(float if kind.startswith("FLOAT") else int).tolist()
    return helper.make_attribute(spec.name, values if kind.endswith("S") else values[0])


def judge(case, folder):
    try:
        expected = on_onnxruntime(case.model, case.feeds)
    except Exception:
        return "did not run before"
    try:
        model = onnx.load(written(case.model, folder))
    except MeshwrightError:
        return "refused"
    found = on_onnxruntime(model, case.feeds)
    if is_random(case):
        found, expected = ([np.zeros_like(x) for x in results] for results in (found, expected))
    if case.model.graph.node[0].op_type == "Attention":
        # For a masked score, onnxruntime's kernel gives the lowest float and its graph infinity.
        found, expected = ([x.clip(np.finfo(x.dtype).min) for x in r] for r in (found, expected))
    replace(case, expected=expected).check(found)
    return "right"


def is_random(case):
    [node] = case.model.graph.node
    is_seeded = any(attribute.name == "seed" for attribute in node.attribute)
    return node.op_type.startswith(("Bernoulli", "Random")) and not is_seeded


def variants(cases):
    for case in cases:
        if len(case.model.graph.node) == len(case.model.opset_import) == 1:
            yield from ((case, opset) for opset in OPSETS if "_expanded" not in case.name)


def test_node_tests(sweep, tmp_path):
    for case, opset in sweep.sample(variants(node_cases(sweep.sample(FAMILIES, 30))), 300):
        if old := at_opset(case, opset):
            with sweep.trying(f"{case.name} at opset {opset}"):
                # Constants are folded, and take other paths through the upgrades.
                constants = list(old.feeds)[1:] if opset % 2 else []
                sweep.count(judge(old.with_constants(constants), tmp_path))
    assert sweep.counts["right"] and not sweep.counts["refused"]
