"""Tiny diffusers components with random weights, and the settings of some at their real sizes."""

import json

import diffusers
import torch

HEADS = {"num_attention_heads": 6, "attention_head_dim": 8}
UNET = (
    {"sample_size": 16, "block_out_channels": [24, 48], "layers_per_block": 1}
    | {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "norm_num_groups": 6}
    | {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"], "cross_attention_dim": 20}
    | {"attention_head_dim": 6}
)
TINY = {
    "flux": (
        "FluxTransformer2DModel",
        HEADS
        | {"in_channels": 8, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 20}
        | {"pooled_projection_dim": 12, "axes_dims_rope": [2, 2, 4], "guidance_embeds": True},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        HEADS
        | {"sample_size": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
        | {"joint_attention_dim": 20, "caption_projection_dim": 48, "pooled_projection_dim": 12}
        | {"pos_embed_max_size": 24, "qk_norm": "rms_norm", "dual_attention_layers": [0]},
    ),
    "wan": (
        "WanTransformer3DModel",
        HEADS
        | {"in_channels": 4, "out_channels": 4, "text_dim": 20, "freq_dim": 16, "ffn_dim": 96}
        | {"num_layers": 1, "rope_max_seq_len": 64},
    ),
    "unet": ("UNet2DConditionModel", UNET),
    "vae": (
        "AutoencoderKL",
        {"block_out_channels": [12, 24], "norm_num_groups": 6, "sample_size": 16}
        | {"down_block_types": ["DownEncoderBlock2D"] * 2}
        | {"up_block_types": ["UpDecoderBlock2D"] * 2},
    ),
    "qwen_image": (
        "QwenImageTransformer2DModel",
        HEADS
        | {"in_channels": 16, "out_channels": 4, "num_layers": 1, "joint_attention_dim": 20}
        | {"axes_dims_rope": [2, 2, 4]},
    ),
    "sdxl": (
        "UNet2DConditionModel",
        UNET
        | {"use_linear_projection": True, "addition_embed_type": "text_time"}
        | {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80},
    ),
    "controlnet": (
        "ControlNetModel",
        {key: value for key, value in UNET.items() if key not in ("up_block_types", "sample_size")}
        | {"conditioning_embedding_out_channels": [6, 6, 12, 12]},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        HEADS
        | {"num_layers": 1, "sample_size": 16, "cross_attention_dim": 48, "caption_channels": 20}
        | {"use_additional_conditions": True},
    ),
    "dit": (
        "DiTTransformer2DModel",
        HEADS | {"num_layers": 1, "sample_size": 16, "num_embeds_ada_norm": 10},
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        HEADS
        | {"in_channels": 4, "out_channels": 4, "time_embed_dim": 16, "text_embed_dim": 20}
        | {"num_layers": 1, "sample_width": 12, "sample_height": 8, "sample_frames": 9}
        | {"max_text_seq_length": 8, "use_rotary_positional_embeddings": True},
    ),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        HEADS
        | {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_single_layers": 1}
        | {"num_refiner_layers": 1, "text_embed_dim": 20, "pooled_projection_dim": 12}
        | {"rope_axes_dim": [2, 2, 4]},
    ),
}
REAL = {
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "sd3": (
        "SD3Transformer2DModel",
        {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536}
        | {"pos_embed_max_size": 192},
    ),
    "wan": ("WanTransformer3DModel", {}),
    "unet": ("UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}),
}
"""FLUX.1-dev, Stable Diffusion 3 Medium, Wan 2.1 14B and Stable Diffusion 1.5."""


def build(name, settings):
    """No parameter keeps a first value, such as 0 or 1, that would hide its misplacement."""
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**settings).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.02)
    return model


def save(kind, folder, **options):
    build(*TINY[kind]).save_pretrained(folder, **options)
    return folder


def save_config(name, settings, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"_class_name": name, **settings}))
    return folder
