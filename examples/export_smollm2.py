"""Exports SmolLM2-135M, with its KV cache as inputs and outputs, and its tokenizer beside it.

    python examples/export_smollm2.py out/smollm2.onnx

It needs torch, transformers and onnxscript, downloads 270 MB, and takes a few minutes.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, input_ids, attention_mask, position_ids, pasts):
        cache = DynamicCache()
        for layer in range(len(pasts) // 2):
            cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return [logits] + [part for layer in cache.layers for part in (layer.keys, layer.values)]


def main(path: Path) -> None:
    step = Step().eval()
    config = step.model.config
    caches = [f"{kind}_{i}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    ids = torch.ones(2, 3, dtype=torch.int64)
    pasts = [torch.zeros(2, config.num_key_value_heads, 4, config.head_dim) for _ in caches]
    new = {0: "batch_size", 1: "sequence_length"}
    path.parent.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(path.parent)
    step.model.generation_config.save_pretrained(path.parent)
    torch.onnx.export(
        step,
        (ids, torch.ones(2, 7, dtype=torch.int64), ids.clone(), pasts),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"] + [f"past_{c}" for c in caches],
        output_names=["logits"] + [f"present_{c}" for c in caches],
        dynamic_shapes=(
            new,
            {0: "batch_size", 1: "total_length"},
            new,
            [{0: "batch_size", 2: "past_length"}] * len(caches),
        ),
        opset_version=18,
        optimize=False,  # It takes minutes, and opt-tool folds the same things in seconds.
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
