"""Plants faults in copies of written ranks, to see what `--verify` and `--check` catch.

    for fault in faults(plan):
        broken = fault.plant(folder)

Sites are found from the graphs. The copies have valid marks, so marks alone catch nothing.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from meshwright.base.marks import MARK_KEY, mark_of
from onnx import helper, numpy_helper

WRONG_FACTOR = 2**0.5
"""That of an attention which is scaled for half its head size."""
MOVES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
ATTENTIONS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


class Rank:
    """One rank's model, and the edits that faults are made of."""

    def __init__(self, path):
        self.model = onnx.load(path, load_external_data=False)
        self.graph, self.folder = self.model.graph, path.parent
        self.nodes = {node.name: node for node in self.graph.node}
        self.producers = {name: node for node in self.graph.node for name in node.output}
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        self._types = None

    def dtype(self, name):
        if self._types is None:
            graph = onnx.shape_inference.infer_shapes(self.model).graph
            values = (*graph.input, *graph.value_info, *graph.output)
            self._types = {value.name: value.type.tensor_type.elem_type for value in values}
            self._types |= {key: tensor.data_type for key, tensor in self.weights.items()}
        return helper.tensor_dtype_to_np_dtype(self._types[name])

    def readers(self, name):
        return [node for node in self.graph.node if name in node.input]

    def behind(self, name, through=MOVES):
        """The node that computes a value, apart from ops of the kinds in `through`."""
        node = self.producers.get(name)
        while node is not None and node.op_type in through:
            node = self.producers.get(node.input[0])
        return node

    def position(self, node):
        return [each.name for each in self.graph.node].index(node.name)

    def constant(self, value, dtype):
        name = f"planted_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def intercept(self, node, index, kind, *operands, **attributes):
        """Pass an operand of `node` through a new node."""
        name = f"planted_{kind}"
        new = helper.make_node(kind, [node.input[index], *operands], [name], name, **attributes)
        node.input[index] = name
        self.graph.node.insert(self.position(node), new)
        return name

    def location(self, name):
        """The file, offset and length of a weight's bytes, unless they are inline."""
        entries = {entry.key: entry.value for entry in self.weights[name].external_data}
        return entries and (entries["location"], int(entries["offset"]), int(entries["length"]))


@dataclass(frozen=True)
class Fault:
    plan: Path
    kind: str
    variant: str
    site: str
    """`first`, `middle` or `last`."""
    node: str
    """The node or weight that is changed."""
    in_graphs: bool
    """Whether it shows without the weights' bytes and without the source model."""
    edit: Callable[[list[Rank]], None]

    def __str__(self):
        return f"{self.kind}, {self.variant}, at the {self.site} site ({self.node})"

    def plant(self, folder):
        """Copy the plan's folder to `folder`, break the copy, and return its plan."""
        shutil.copytree(self.plan.parent, folder, dirs_exist_ok=True)
        path = Path(folder) / self.plan.name
        plan = json.loads(path.read_text())
        ranks = read_ranks(path)
        self.edit(ranks)
        for index, rank in enumerate(ranks):
            if plan["ranks"].index(plan["ranks"][index]) != index:
                plan["ranks"][index] = f"planted_rank{index}.onnx"
            [entry] = [each for each in rank.model.metadata_props if each.key == MARK_KEY]
            rank.model.metadata_props.remove(entry)
            mark = mark_of(rank.model.SerializeToString(deterministic=True))
            rank.model.metadata_props.add(key=MARK_KEY, value=mark)
            plan["marks"]["ranks"][index] = mark
            path.with_name(plan["ranks"][index]).write_bytes(rank.model.SerializeToString())
        path.write_text(json.dumps(plan))
        return path


def read_ranks(plan):
    return [Rank(plan.with_name(name)) for name in json.loads(plan.read_text())["ranks"]]


def attribute(node, name, default=None):
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def set_attributes(node, **values):
    kept = [each for each in node.attribute if each.name not in values]
    kept += [helper.make_attribute(*item) for item in values.items()]
    node.CopyFrom(_with_attributes(node, kept))


def _with_attributes(node, attributes):
    copy = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
    copy.attribute.extend(attributes)
    return copy


def become_identity(node, operand):
    node.CopyFrom(helper.make_node("Identity", [operand], node.output, node.name))


class Stage:
    """The ranks of one communicator, as they were written. Sites are looked for on the last."""

    def __init__(self, members, ranks):
        self.members, self.ranks = members, [ranks[member] for member in members]
        self.last = self.ranks[-1]

    def on(self, name, edit, members=None):
        """The edit that calls `edit(rank, node)` on some ranks, or on all."""

        def apply(ranks):
            for member in members or self.members:
                edit(ranks[member], ranks[member].nodes[name])

        return apply

    def on_one_and_all(self, name, edit, *, shows_on_all):
        """What one rank does differently from the others always shows."""
        if len(self.members) > 1:
            yield "on one rank", True, self.on(name, edit, self.members[-1:])
        yield "on all ranks", shows_on_all, self.on(name, edit)

    def collectives(self, *kinds):
        for node in self.last.graph.node:
            if attribute(node, "collective_operation", b"").decode() in kinds:
                yield node

    def sums(self):
        found = self.collectives("all_reduce")
        return [node for node in found if attribute(node, "reduce_op") == b"sum"]


# Each function below yields a stage's sites in order: a name, and the variants there.


def dropped_all_reduce(stage):
    def drop(rank, node):
        become_identity(node, node.input[0])

    for node in stage.sums():
        yield node.name, stage.on_one_and_all(node.name, drop, shows_on_all=True)


def doubled_all_reduce(stage):
    def double(rank, node):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        name = rank.intercept(node, 0, node.op_type, domain=node.domain, **attributes)
        [declared] = [
            v for v in (*rank.graph.value_info, *rank.graph.output) if v.name in node.output
        ]
        rank.graph.value_info.append(helper.make_value_info(name, declared.type))

    for node in stage.sums():
        yield node.name, [("on all ranks", True, stage.on(node.name, double))]


def _added_after(rank, node, *, constant):
    """The Add behind an all-reduce, with its two operands, if the other could come before."""
    total = node.output[0]
    while len(readers := rank.readers(total)) == 1 and readers[0].op_type == "Reshape" and constant:
        total = readers[0].output[0]
    if len(readers) != 1 or readers[0].op_type != "Add":
        return None
    [add] = readers
    other = add.input[1] if add.input[0] == total else add.input[0]
    if constant:
        fits = other in rank.weights and len(rank.weights[other].dims) == 1
    else:
        fits = other in rank.producers and rank.position(rank.producers[other]) < rank.position(
            node
        )
    return (add, total, other) if fits else None


def doubled_bias(stage, *, constant=True):
    def hoist(rank, node):
        add, total, other = _added_after(rank, node, constant=constant)
        become_identity(add, total)
        rank.intercept(node, 0, "Add", other)

    for node in stage.sums():
        if _added_after(stage.last, node, constant=constant):
            yield node.name, [("on all ranks", True, stage.on(node.name, hoist))]


def _read(rank, name):
    file, offset, length = rank.location(name)
    with (rank.folder / file).open("rb") as data:
        data.seek(offset)
        return data.read(length)


def _write(rank, name, content):
    file, offset, _ = rank.location(name)
    with (rank.folder / file).open("r+b") as data:
        data.seek(offset)
        data.write(content)


def _swap(name, pair, ranks, *, with_records):
    """Ranks that share a side file with one of the pair change with it."""
    a, b = (ranks[member] for member in pair)
    contents = _read(a, name), _read(b, name)
    _write(a, name, contents[1])
    _write(b, name, contents[0])
    if with_records:
        records = {
            holder.location(name): {e.key: e.value for e in other.weights[name].metadata_props}
            for holder, other in ((a, b), (b, a))
        }
        for rank in ranks:
            if name in rank.weights and (record := records.get(rank.location(name))):
                for entry in rank.weights[name].metadata_props:
                    if entry.key != MARK_KEY:
                        entry.value = record[entry.key]


def swapped_shards(stage):
    def differs(rank, name):
        theirs, ours = rank.weights.get(name), stage.last.weights[name]
        if theirs is None or theirs.dims != ours.dims or not rank.location(name):
            return False
        return _read(rank, name) != _read(stage.last, name)

    for name, tensor in stage.last.weights.items():
        if len(tensor.dims) < 2 or not stage.last.location(name):
            continue
        others = (m for m, r in zip(stage.members, stage.ranks, strict=True) if differs(r, name))
        if (other := next(others, None)) is not None:
            swap = partial(_swap, name, (other, stage.members[-1]))
            yield (
                name,
                [
                    ("with their records", True, partial(swap, with_records=True)),
                    ("as bytes only", False, partial(swap, with_records=False)),
                ],
            )


def _stacks_statistics(rank, node):
    """Whether it gathers one row from each rank to merge them, in an order that does not matter."""
    readers = rank.readers(node.output[0])
    merged = (last for each in readers for name in each.output for last in rank.readers(name))
    return any(each.op_type == "ReduceMax" for each in merged) and readers[0].op_type == "Split"


def wrong_group(stage):
    count = len(stage.members)

    def regroup(ranks, name, members):
        for position, member in enumerate(stage.members):
            node = ranks[member].nodes[name]
            group = attribute(node, "groups", [*range(count)])
            size, step = len(group), count // len(group)
            if size < count and group[1] == group[0] + 1:  # Along another axis of the mesh.
                group = [*range(position % step, count, step)]
            elif size < count:
                group = [*range(position - position % size, position - position % size + size)]
            elif attribute(node, "collective_operation") != b"all_reduce":
                group = group[::-1]
            else:
                group = group[: size // 2] if position < size // 2 else group[size // 2 :]
            if member in members:
                set_attributes(node, groups=group, group_size=len(group), nb_rank=len(group))

    for node in stage.collectives("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        if _stacks_statistics(stage.last, node):
            continue
        choices = {"on one rank": stage.members[-1:], "on all ranks": stage.members}
        edits = {key: partial(regroup, name=node.name, members=m) for key, m in choices.items()}
        yield node.name, [(key, True, edit) for key, edit in edits.items()]


def _scores(rank, softmax):
    """The matmul of queries and keys behind a Softmax, and the node and operand of its mask."""
    node, mask = rank.behind(softmax.input[0]), None

    @cache
    def product(name, depth=5):
        node = rank.behind(name)
        if node is None or depth == 0:
            return None
        if node.op_type == "MatMul":
            computed = [rank.behind(each, (*MOVES, "DequantizeLinear")) for each in node.input]
            return node if None not in computed else None
        return next(filter(None, (product(each, depth - 1) for each in node.input)), None)

    if node is not None and node.op_type == "Where":
        mask = node, 0
    elif node is not None and node.op_type == "Add":
        mask = node, int(product(node.input[0]) is not None)
    matmul = product(softmax.input[0])
    return matmul, matmul and mask


def shifted_mask(stage):
    def shift(rank, node, index):
        """Each query sees one key further, and no longer the first."""
        dtype = rank.dtype(node.input[index])
        hidden = rank.constant(False if dtype == np.bool_ else -1e4, dtype)
        pads, axes = rank.constant([1, -1], np.int64), rank.constant([-1], np.int64)
        rank.intercept(node, index, "Pad", pads, hidden, axes)

    for node in stage.last.graph.node:
        mask = None
        if node.op_type == "Attention" and not node.domain and "".join(node.input[3:4]):
            mask = node, 3
        elif node.op_type == "Softmax":
            _, mask = _scores(stage.last, node)
        if mask:
            name, edit = mask[0].name, partial(shift, index=mask[1])
            yield name, stage.on_one_and_all(name, edit, shows_on_all=False)


def _scale(rank, node, index):
    factor = rank.constant(WRONG_FACTOR, rank.dtype(node.input[index]))
    rank.intercept(node, index, "Mul", factor)


def wrong_attention_scale(stage):
    for node in stage.last.graph.node:
        site = node if node.op_type in ATTENTIONS else None
        if site := _scores(stage.last, node)[0] if node.op_type == "Softmax" else site:
            edit = partial(_scale, index=0)
            yield site.name, stage.on_one_and_all(site.name, edit, shows_on_all=False)


def wrong_dequantization_scale(stage):
    def rewrite(rank, node, index):
        tensor, dtype = rank.weights[node.input[index]], rank.dtype(node.input[index])
        stored = _read(rank, tensor.name) if tensor.external_data else tensor.raw_data
        wrong = (np.frombuffer(stored, dtype) * WRONG_FACTOR).astype(dtype).tobytes()
        if tensor.external_data:
            _write(rank, tensor.name, wrong)
        else:
            tensor.raw_data = wrong

    for node in stage.last.graph.node:
        if index := {"DequantizeLinear": 1, "MatMulNBits": 2}.get(node.op_type):
            edit = partial(_scale, index=index)
            variants = [*stage.on_one_and_all(node.name, edit, shows_on_all=False)]
            if (scale := stage.last.weights.get(node.input[index])) and scale.dims:
                edit = stage.on(node.name, partial(rewrite, index=index), stage.members[-1:])
                variants.append(("as bytes only", False, edit))
            yield node.name, variants


def wrong_expert_offset(stage):
    def offset(rank, node):
        return numpy_helper.to_array(rank.weights[node.input[1]])

    def lower(rank, node):
        node.input[1] = rank.constant(offset(rank, node) - 1, offset(rank, node).dtype)

    def mirror(ranks, name):
        """Each rank takes the rows of another's experts, so every row is still taken once."""
        offsets = [offset(rank, rank.nodes[name]) for rank in stage.ranks]
        for member, value in zip(stage.members, reversed(offsets), strict=True):
            ranks[member].nodes[name].input[1] = ranks[member].constant(value, value.dtype)

    for node in stage.last.graph.node:
        if node.op_type != "Sub" or node.input[1] not in stage.last.weights:
            continue
        if stage.last.dtype(node.input[1]).kind != "i" or offset(stage.last, node).size != 1:
            continue
        router = stage.last.behind(node.input[0])
        offsets = {offset(rank, rank.nodes[node.name]).item() for rank in stage.ranks}
        if len(offsets) > 1 and router is not None and router.op_type in ("TopK", "ArgMax"):
            yield (
                node.name,
                [
                    ("on one rank", True, stage.on(node.name, lower, stage.members[-1:])),
                    ("on all ranks", True, partial(mirror, name=node.name)),
                ],
            )


KINDS = {
    "dropped all-reduce": dropped_all_reduce,
    "doubled all-reduce": doubled_all_reduce,
    "doubled bias": doubled_bias,
    "doubled residual": partial(doubled_bias, constant=False),
    "swapped shards": swapped_shards,
    "wrong group": wrong_group,
    "shifted mask": shifted_mask,
    "wrong attention scale": wrong_attention_scale,
    "wrong dequantization scale": wrong_dequantization_scale,
    "wrong expert offset": wrong_expert_offset,
}


def faults(plan, kinds=KINDS, sites=("first", "middle", "last")):
    """Each variant of each of the `kinds` of fault that the plan has a site for."""
    plan = Path(plan)
    ranks = read_ranks(plan)
    members = json.loads(plan.read_text()).get("stages", [[*range(len(ranks))]])
    stages = [Stage(each, ranks) for each in members]
    for kind in kinds:
        found = [(name, [*variants]) for stage in stages for name, variants in KINDS[kind](stage)]
        places = {"first": 0, "middle": len(found) // 2, "last": len(found) - 1}
        for index, site in {places[site]: site for site in sites if found}.items():
            name, variants = found[index]
            for variant, in_graphs, edit in variants:
                yield Fault(plan, kind, variant, site, name, in_graphs, edit)
