"""The perplexity that llm-compressor reaches. `quantization_methods.py` runs it in its venv.

    python benchmarks/quantization_peer.py CHECKPOINT CALIBRATION.npz MEASURED.npz RECIPE

It prints one number. As on our side, the head stays float and all arithmetic is in f32.
"""

import sys

import numpy as np
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

INT8 = {"targets": "Linear", "scheme": "W8A8", "ignore": ["lm_head"]}


def int4(**options):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, **options}
    group = {"targets": ["Linear"], "weights": weights}
    return {"config_groups": {"group": group}, "ignore": ["lm_head"]}


RECIPES = {
    "float": lambda: [],
    "int4 gptq": lambda: [GPTQModifier(**int4())],
    "int4 gptq mse": lambda: [GPTQModifier(**int4(observer="mse"))],
    "w8a8 smooth": lambda: [SmoothQuantModifier(), QuantizationModifier(**INT8)],
    "w8a8 smooth gptq": lambda: [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**INT8)],
}


def main(checkpoint, calibration, measured, recipe):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    if modifiers := RECIPES[recipe]():
        rows = np.load(calibration)["input_ids"]
        data = Dataset.from_dict({"input_ids": rows, "attention_mask": np.ones_like(rows)})
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(checkpoint),
            dataset=data,
            recipe=modifiers,
            num_calibration_samples=len(rows),
            max_seq_length=rows.shape[1],
        )
    windows = torch.from_numpy(np.load(measured)["input_ids"])[:, None]
    with torch.no_grad():
        losses = [model(input_ids=window, labels=window).loss.item() for window in windows]
    print(np.exp(np.mean(losses)))


if __name__ == "__main__":
    main(*sys.argv[1:])
