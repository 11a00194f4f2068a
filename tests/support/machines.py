"""Machines with round figures, and a decoder of any size as IR text, for estimates by hand."""

import json

FREE = {"launch_us": 0, "prompt_launch_us": 0, "overlap": 1}


def device(memory="1GiB", gb_per_s=1, tflops=1e6, **more):
    rates = {"gb_per_s": gb_per_s, "tflops": {"f32": tflops}}
    return {"name": "unit", "memory": memory, "reserve": 0, **rates, **more}


def machine_file(folder, *devices, **settings):
    """By default, only reading costs time: a nanosecond for each byte."""
    link = {"gb_per_s": 1e9, "latency_us": 0}
    content = {"devices": devices or [device(count=8)], "link": link, "overheads": FREE} | settings
    (path := folder / "machine.json").write_text(json.dumps(content))
    return str(path)


def decoder(layers=4, heads=8, kv_heads=2, size=64, hidden=2048, vocabulary=1000):
    width = heads * size
    ports = ["%input_ids: i64[B, S]"]
    outputs = ['%logits as "logits"']
    lines = [
        f"%table = onnx.Constant random(0) : f32[{vocabulary}, {width}]",
        f"%head = onnx.Constant random(1) : f32[{width}, {vocabulary}]",
        f"%x0 = onnx.Gather %table, %input_ids : f32[B, S, {width}]",
    ]

    def matmul(name, x, rows, columns):
        lines.append(f"%w_{name} = onnx.Constant random({len(lines)}) : f32[{rows}, {columns}]")
        lines.append(f"%{name} = onnx.MatMul %{x}, %w_{name} : f32[B, S, {columns}]")

    for i in range(layers):
        for name, count in (("query", heads), ("key", kv_heads), ("value", kv_heads)):
            matmul(at := f"{name}{i}", f"x{i}", width, count * size)
            lines.append(f"%{at}_r = onnx.Reshape %{at} : f32[B, S, {count}, {size}]")
            turned = f"{{perm = [0, 2, 1, 3]}} : f32[B, {count}, S, {size}]"
            lines.append(f"%{at}_t = onnx.Transpose %{at}_r {turned}")
            if name != "query":
                ports.append(f"%past_{name}_{i}: f32[B, {count}, P, {size}]")
                outputs.append(f'%{at}_all as "present_{name}_{i}"')
                longer = f"{{axis = 2}} : f32[B, {count}, P + S, {size}]"
                lines.append(f"%{at}_all = onnx.Concat %past_{name}_{i}, %{at}_t {longer}")
        lines += [
            f"%a{i} = onnx.Attention %query{i}_t, %key{i}_all, %value{i}_all"
            f" : f32[B, {heads}, S, {size}]",
            f"%t{i} = onnx.Transpose %a{i} {{perm = [0, 2, 1, 3]}} : f32[B, S, {heads}, {size}]",
            f"%j{i} = onnx.Reshape %t{i} : f32[B, S, {width}]",
        ]
        matmul(f"o{i}", f"j{i}", width, width)
        lines.append(f"%r{i} = onnx.Add %x{i}, %o{i} : f32[B, S, {width}]")
        matmul(f"up{i}", f"r{i}", width, hidden)
        lines.append(f"%relu{i} = onnx.Relu %up{i} : f32[B, S, {hidden}]")
        matmul(f"down{i}", f"relu{i}", hidden, width)
        lines.append(f"%x{i + 1} = onnx.Add %r{i}, %down{i} : f32[B, S, {width}]")
    lines.append(f"%logits = onnx.MatMul %x{layers}, %head : f32[B, S, {vocabulary}]")
    body = "\n".join([*lines, f"onnx.return {', '.join(outputs)}"])
    return f"onnx.graph @main({', '.join(ports)}) {{\n{body}\n}}"
