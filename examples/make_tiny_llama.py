"""Exports tiny_llama.onnx: a two-layer Llama with random weights, as torch.onnx writes it.

It needs torch, transformers and onnxscript, which `make test` installs.
"""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        initializer_range=0.1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).eval()
    tokens = torch.randint(config.vocab_size, (2, 8))
    axes = {0: "batch", 1: "length"}
    program = torch.onnx.export(
        model,
        (tokens, torch.ones_like(tokens)),
        input_names=["input_ids", "attention_mask"],
        output_names=["logits"],
        dynamic_shapes=(axes, axes),
        opset_version=18,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which would double the file's size.
    program.save(Path(__file__).with_name("tiny_llama.onnx"), external_data=False)


if __name__ == "__main__":
    main()
