"""The image towers of transformers' SigLIP, SigLIP 2 and CLIP checkpoints, in."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers

from ..repository import State
from .renaming import EMBEDDINGS, POSITIONS, SHAPE_SETTINGS, TOKENS, block_names, fuse, rename

# SigLIP 2 at a fixed size has the type "siglip". Its NaFlex variants ("siglip2") take no pixels, but packed patches.
MODEL_TYPES = "siglip", "siglip_vision_model", "clip", "clip_vision_model"
_SHARED_SETTINGS = *SHAPE_SETTINGS, "intermediate_size"
_BLOCK = {"layer_norm1": "norm1", "layer_norm2": "norm2", "mlp.fc1": "fc1", "mlp.fc2": "fc2"}
_BLOCK |= {f"self_attn.{name}_proj": f"attention.{name}" for name in "qkv"} | {"self_attn.out_proj": "attention.proj"}
_NAMES = [
    ("embeddings.patch_embedding", EMBEDDINGS + "projection"),
    ("embeddings.position_embedding.weight", POSITIONS),
    ("pre_layrnorm", "encoder.first_norm"),  # sic
    ("post_layernorm", "norm"),
    ("head.attention.out_proj", "pooler.proj"),
    ("head.layernorm", "pooler.norm"),
    ("head.mlp", "pooler"),
    *block_names("encoder.layers", _BLOCK),
]
TEXT_SIDE = "text_model.", "text_projection.", "visual_projection.", "logit_scale", "logit_bias"


def convert_config(config: dict[str, Any]) -> dict[str, Any]:
    family = config["model_type"].partition("_")[0]
    if "Classification" in str(config.get("architectures")):
        raise NotImplementedError(f"the head of {config['architectures'][0]}")
    vision = transformers.CONFIG_MAPPING[f"{family}_vision_model"]().to_dict() | config.get("vision_config", config)
    settings: dict[str, Any] = {name: vision[name] for name in _SHARED_SETTINGS} | {"architectures": ["ViTModel"]}
    # Pixels past the last whole patch are never read: 384 px with patches of 14 is 378 px.
    settings["image_size"] -= settings["image_size"] % settings["patch_size"]
    if family == "clip":
        return settings | {"norm_before_blocks": True, "norm_after_pooling": True}
    return settings | {
        "use_cls_token": False,
        "pooling": "attention" if vision.get("vision_use_head", True) else "mean",
    }


def convert_weights(theirs: State, config: dict[str, Any]) -> State:
    unused = [key for key in theirs if key.startswith(TEXT_SIDE) or key.endswith("position_ids")]
    for key in unused:
        del theirs[key]
    state = rename({key.removeprefix("vision_model."): theirs.pop(key) for key in list(theirs)}, _NAMES)
    state[POSITIONS] = state[POSITIONS][None]
    if config["model_type"].startswith("clip"):
        state[TOKENS] = state.pop("embeddings.class_embedding")[None, None]
        state[EMBEDDINGS + "projection.bias"] = torch.zeros_like(state[TOKENS][0, 0])
    else:
        state[TOKENS] = state[POSITIONS][:, :0].clone()
    if "head.probe" in state:
        _read_pooler(state)
    return fuse(state)


def _read_pooler(state: State) -> None:
    """Their query is a learnt vector put through a learnt layer. That is one learnt vector."""
    probe = state.pop("head.probe").flatten()
    weight, bias = state.pop("head.attention.in_proj_weight"), state.pop("head.attention.in_proj_bias")
    width = len(probe)
    state["pooler.query"] = F.linear(probe, weight[:width], bias[:width])
    state["pooler.kv.weight"], state["pooler.kv.bias"] = weight[width:].clone(), bias[width:].clone()
