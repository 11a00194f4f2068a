"""Tiny Hugging Face checkpoints with random weights, and transformers' answers for them."""

import json

import numpy as np
import torch
import transformers as hf

VOCABULARY = 90
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "eos_token_id": None,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
IDS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 8,
}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "decoder_start_token_id": 2,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
    **IDS,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.5] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 32,
}
KINDS = {
    "llama": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "window": ("MistralForCausalLM", TEXT | {"sliding_window": 4}),
    "experts": ("MixtralForCausalLM", TEXT | {"num_local_experts": 12}),
    "fused_experts": (
        "GptOssForCausalLM",
        TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    ),
    "long_rope": (
        "Phi3ForCausalLM",
        TEXT | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    ),
    "convolution": ("Lfm2ForCausalLM", TEXT | {"full_attn_idxs": [1]}),
    "recurrent": (
        "Mamba2ForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4}
        | {"head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 4, **IDS},
    ),
    "delta_net": (
        "Qwen3_5ForCausalLM",
        TEXT
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "latent": (
        "DeepseekV3ForCausalLM",
        {key: value for key, value in TEXT.items() if key != "head_dim"}
        | {"num_key_value_heads": 6, "first_k_dense_replace": 2, "q_lora_rank": 8}
        | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "state_in_modules": (
        "RecurrentGemmaForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "lru_width": 32}
        | {"num_hidden_layers": 3, "num_attention_heads": 4, "attention_window_size": 4, **IDS},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 24}
        | IDS,
    ),
    "no_cache": (
        "OpenAIGPTLMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 32},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2}
        | {"num_heads": 4, "decoder_start_token_id": 0, "eos_token_id": None},
    ),
    "computed_positions": ("MarianMTModel", SEQ2SEQ | {"forced_eos_token_id": None}),
    "offset_positions": ("BartForConditionalGeneration", SEQ2SEQ | {"forced_eos_token_id": None}),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ
        | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
        | {"begin_suppress_tokens": None},
    ),
    "bert": (
        "BertForMaskedLM",
        {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64}
        | {"num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "vit": ("ViTForImageClassification", VISION),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": VOCABULARY - 1,
        },
    ),
}


@torch.no_grad()
def save(kind, folder, shard_size="100MB", dtype=torch.float32, **changes):
    """Write a checkpoint of one of `KINDS`, and return its model."""
    name, sizes = KINDS[kind]
    cls = getattr(hf, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**json.loads(json.dumps(sizes | changes)))).eval()
    for parameter in model.parameters():  # Zero biases and unit norms would hide faults.
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model


@torch.no_grad()
def greedy(model, prompt, count):
    """The tokens after `prompt` and their logits, computed with no cache."""
    ids, logits = list(prompt), []
    for _ in range(count):
        logits.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].float().numpy())
        ids.append(int(logits[-1].argmax()))
    return ids[len(prompt) :], np.stack(logits)
