"""Builds a tiny transformers model and exports it. `exports` caches the results."""

import warnings

import torch
import transformers

ENCODERS = ("bert", "distilbert", "roberta")


class Positional(torch.nn.Module):
    """Takes and returns plain tensors, as the exporters need."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, *pasts):
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        if not pasts:
            return self.model(**given, use_cache=False)[0]
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(**given, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def tiny_model(family, vocabulary, overrides, attention):
    defaults = transformers.AutoConfig.for_model(family)
    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": 64,
        "intermediate_size": 128,
        "n_inner": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "max_position_embeddings": 64,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    fields = {key: value for key, value in sizes.items() if hasattr(defaults, key)}
    config = transformers.AutoConfig.for_model(family, **fields | overrides)
    auto = transformers.AutoModel if family in ENCODERS else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention).eval().requires_grad_(False)
    # With the default zero biases and tiny matrices, a misplaced bias or head would not show.
    for parameter in model.parameters():
        parameter += 0.12 * torch.randn_like(parameter)
    return model


def write_export(path, family, vocabulary, overrides, *, cache, attention, opset, exporter):
    model = tiny_model(family, vocabulary, overrides, attention)
    config, past = model.config, 4 if cache else 0
    inputs = {
        "input_ids": (torch.randint(vocabulary, (2, 3)), {0: "batch", 1: "length"}),
        "attention_mask": (
            torch.ones(2, past + 3, dtype=torch.int64),
            {0: "batch", 1: "total" if cache else "length"},
        ),
    }
    outputs = ["hidden" if family in ENCODERS else "logits"]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    for layer in range(config.num_hidden_layers if cache else 0):
        for part in ("key", "value"):
            example = torch.randn(2, heads, past, size, dtype=model.dtype)
            inputs[f"past_{part}_{layer}"] = (example, {0: "batch", 2: "past"})
            outputs.append(f"present_{part}_{layer}")

    examples, axes = zip(*inputs.values(), strict=True)
    if exporter == "dynamo":
        options = {"dynamic_shapes": (*axes[:2], *([axes[2:]] if cache else []))}
    else:
        options = {"dynamic_axes": {**dict(zip(inputs, axes, strict=True)), outputs[0]: axes[0]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional(model).eval(),
            examples,
            path,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=opset,
            dynamo=exporter == "dynamo",
            verbose=False,
            **options,
        )
