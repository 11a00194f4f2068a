"""Plans written by hand in ONNX's own text form, so that the runtime is tested on its own."""

import json

import onnx
import onnx.parser

_HEADER = '<ir_version: 11, opset_import: ["" : 24, "trt" : 1]>\n'


def write_model(path, text):
    onnx.save(onnx.parser.parse_model(_HEADER + text), path)
    return path


def write_plan(folder, texts, split=None):
    """One model for each rank."""
    names = [write_model(folder / f"r{i}.onnx", text).name for i, text in enumerate(texts)]
    path = folder / "m.plan.json"
    path.write_text(json.dumps({"format": 1, "ranks": names, "split": split or {}}))
    return path


def collective(kind, ranks, reduce="none", root=-1, groups=None):
    """The text of a DistCollective, up to its operand."""
    group = f", groups = {list(groups)}, group_size = {ranks}" if groups else ""
    return (
        f'trt.DistCollective<collective_operation = "{kind}", reduce_op = "{reduce}", '
        f"nb_rank = {ranks}, root = {root}{group}>"
    )


def rows(ranks, size=1):
    """The split that gives each rank `size` rows."""
    return {"axis": 0, "ranges": [[[r * size, (r + 1) * size]] for r in range(ranks)]}
