"""transformers' DINOv3 ViT checkpoints, in."""

from typing import Any

import torch
import transformers

from ..repository import State
from ..vit import patch_grid
from .renaming import EMBEDDINGS, POSITIONS, SHAPE_SETTINGS, TOKENS, block_names, fuse, rename

_SHARED_SETTINGS = *SHAPE_SETTINGS, "intermediate_size", "layerscale_value", "drop_path_rate", "num_register_tokens"
_BLOCK = {
    "norm1": "norm1",
    "norm2": "norm2",
    "layer_scale1.lambda1": "add1.scale",
    "layer_scale2.lambda1": "add2.scale",
}
_BLOCK |= {f"attention.{name}_proj": f"attention.{name}" for name in "qkv"} | {"attention.o_proj": "attention.proj"}
_BLOCK |= {"mlp.gate_proj": "gate", "mlp.up_proj": "fc1", "mlp.down_proj": "fc2"}
_NAMES = [("embeddings.patch_embeddings", EMBEDDINGS + "projection"), *block_names("layer", _BLOCK)]
_BIAS_OPTIONS = {  # layer: the option that says whether it has a bias
    "attention.q": "query_bias",
    "attention.k": "key_bias",
    "attention.v": "value_bias",
    "attention.proj": "proj_bias",
    **dict.fromkeys(("gate", "fc1", "fc2"), "mlp_bias"),
}


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return transformers.CONFIG_MAPPING["dinov3_vit"]().to_dict() | config


def convert_config(config: dict[str, Any]) -> dict[str, Any]:
    full = _with_defaults(config)
    settings = {name: full[name] for name in _SHARED_SETTINGS}
    return settings | {
        "architectures": ["ViTModel"],
        "rotary_base": full["rope_theta"],
        "gated_mlp": full["use_gated_mlp"],
    }


def convert_weights(theirs: State, config: dict[str, Any]) -> State:
    """What DINOv3 lacks, learnt positions and some biases, is zero."""
    full = _with_defaults(config)
    theirs.pop("embeddings.mask_token", None)
    state = rename({key.removeprefix("model."): theirs.pop(key) for key in list(theirs)}, _NAMES)
    tokens = torch.cat([state.pop("embeddings.cls_token"), state.pop("embeddings.register_tokens")], dim=1)
    rows, columns = patch_grid(full["image_size"], full["patch_size"])
    state[TOKENS] = tokens
    state[POSITIONS] = tokens.new_zeros(1, tokens.shape[1] + rows * columns, full["hidden_size"])
    for layer, option in _BIAS_OPTIONS.items():
        if not full[option]:
            for key in [key for key in state if key.endswith(f".{layer}.weight")]:
                state[key.removesuffix("weight") + "bias"] = torch.zeros_like(state[key][:, 0])
    fuse(state, ("gate", "fc1"), "fc1")
    return fuse(state)
