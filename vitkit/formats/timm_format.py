"""timm's Hub layout for vit_*, deit_* and deit3_*, in and out. Reading does not need timm."""

import math
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from ..modeling import ViTForImageClassification
from ..repository import State
from ..support.outputs import write_json
from ..vit import pair
from .renaming import EMBEDDINGS, POSITIONS, TOKENS, block_names, rename, save_weights

# A checkpoint names its architecture, and lists only the arguments that differ from it.
_NAME = re.compile(r"(vit|deit|deit3)_([a-z]+)(_distilled)?_patch(\d+)(?:_(gap|plus|36x1))?_(\d+|dinov2)(_miil)?")
_SIZES = {  # width, depth, heads, MLP ratio
    "tiny": (192, 12, 3, 4),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_FEATURES_IN_NAMES = {
    r"reg\d": "register tokens",
    "clip": "a norm before the first block (pre_norm)",
    "relpos|rope|dinov3": "relative or rotary positions",
    r"_r\d*_|resnet": "a convolutional stem",
    "giant_patch14_dinov2|aimv2": "a SwiGLU feed-forward layer",
}
_ONLY_VALUES = {
    **dict.fromkeys(("qk_norm", "pre_norm", "scale_attn_norm", "scale_mlp_norm", "reg_tokens"), (False,)),
    **dict.fromkeys(("pool_include_prefix", "dynamic_img_pad"), (False,)),
    **dict.fromkeys(("final_norm", "proj_bias"), (True,)),
    "pos_embed": ("learn",),
    "norm_layer": (None, "layernorm"),
    "global_pool": ("token", "avg", "map", ""),
    "act_layer": (None, "gelu", "gelu_tanh", "quick_gelu", "relu", "silu"),
}
_UNDERSTOOD = {
    *("img_size", "patch_size", "in_chans", "num_classes", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias"),
    *("init_values", "class_token", "no_embed_class", "fc_norm", "distilled", "dynamic_img_size", "weight_init"),
    *("drop_rate", "pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"),
    "fix_init",
}
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"}
_POOLINGS = {"token": "cls", "avg": "mean", "map": "attention"}
_BLOCK = {"norm1": "norm1", "attn": "attention", "ls1.gamma": "add1.scale", "norm2": "norm2"}
_BLOCK |= {"mlp.fc1": "fc1", "mlp.fc2": "fc2", "ls2.gamma": "add2.scale"}
_EPS = 1e-6


def _names(fc_norm: bool) -> list[tuple[str, str]]:
    return [
        ("patch_embed.proj", EMBEDDINGS + "projection"),
        ("pos_embed", POSITIONS),
        ("fc_norm" if fc_norm else "norm", "norm"),
        *((f"attn_pool.mlp.{layer}", f"pooler.{layer}") for layer in ("fc1", "fc2")),
        ("attn_pool", "pooler"),
        ("head", "classifier"),
        ("head_dist", "distillation_classifier"),
        *block_names("blocks", _BLOCK),
    ]


def _arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments that timm would build this checkpoint's model with."""
    name = config["architecture"].split(".")[0]
    for pattern, feature in _FEATURES_IN_NAMES.items():
        if re.search(pattern, name):
            raise NotImplementedError(f"{feature} ({name})")
    match = _NAME.fullmatch(name)
    if not match or match[2] not in _SIZES:
        raise NotImplementedError(f"the timm architecture {name}")
    family, size, distilled, patch, variant, side, miil = match.groups()
    channels, *image_size = config.get("pretrained_cfg", {}).get("input_size") or (3, int(side), int(side))
    args: dict[str, Any] = dict(zip(("embed_dim", "depth", "num_heads", "mlp_ratio"), _SIZES[size], strict=True))
    args |= {"img_size": image_size, "in_chans": channels, "patch_size": int(patch), "distilled": bool(distilled)}
    args |= {"qkv_bias": not miil, "class_token": True, "no_embed_class": family == "deit3", "global_pool": "token"}
    has_layer_scale = side == "dinov2" or variant in ("plus", "36x1")
    args["init_values"] = 1e-5 if has_layer_scale else None
    if family == "deit3":
        args["init_values"] = 1e-6
    if variant == "gap":
        args |= {"class_token": False, "global_pool": "avg", "fc_norm": False}
        args |= {"qkv_bias": False, "init_values": 1e-6} if size in ("medium", "betwixt") else {"num_heads": 16}
    args |= {"plus": {"embed_dim": 896, "num_heads": 14}, "36x1": {"depth": 36}}.get(variant, {})
    args |= {key: config[key] for key in ("num_classes", "global_pool") if config.get(key) is not None}
    args |= config.get("model_args") or {}
    for key, value in args.items():
        if key not in _UNDERSTOOD and value not in _ONLY_VALUES.get(key, (None,)):
            raise NotImplementedError(f"{key}={value!r}")
    if args.get("fc_norm") is None:
        args["fc_norm"] = args["global_pool"] == "avg"
    return args


def convert_config(config: dict[str, Any]) -> dict[str, Any]:
    args = _arguments(config)
    names = config.get("label_names") or config.get("id2label") or ()
    count = args.get("num_classes", len(names) or config.get("pretrained_cfg", {}).get("num_classes", 1000))
    activation = args.get("act_layer") or "gelu"
    return {
        "architectures": ["ViTForImageClassification" if count else "ViTModel"],
        "image_size": args["img_size"],
        "patch_size": args["patch_size"],
        "num_channels": args["in_chans"],
        "hidden_size": args["embed_dim"],
        "num_hidden_layers": args["depth"],
        "num_attention_heads": args["num_heads"],
        "intermediate_size": int(args["embed_dim"] * args["mlp_ratio"]),
        "hidden_act": _ACTIVATIONS.get(activation, activation),
        "layer_norm_eps": _EPS,
        "qkv_bias": args["qkv_bias"],
        "drop_path_rate": args.get("drop_path_rate", 0.0),
        "layerscale_value": args["init_values"] or None,
        "use_cls_token": args["class_token"],
        "use_distillation_token": args["distilled"],
        "pooling": _POOLINGS.get(args["global_pool"], "cls"),
        "norm_after_pooling": args["fc_norm"],
        "antialias_positions": True,
        "problem_type": config.get("problem_type"),
        "id2label": read_labels(config, count) if count else None,
    }


def read_labels(config: dict[str, Any], count: int) -> dict[int, str]:
    names = config.get("label_names") or config.get("id2label")
    if isinstance(names, dict):
        return {i: names.get(str(i), f"LABEL_{i}") for i in range(count)}
    if not names and count == 1000:  # timm leaves ImageNet's classes unnamed; these are transformers' names for them.
        names = files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8").splitlines()
    return dict(enumerate(names or (f"LABEL_{i}" for i in range(count))))


def convert_weights(state: State, config: dict[str, Any]) -> State:
    args = _arguments(config)
    state = rename({key.removeprefix("timm_model."): value for key, value in state.items()}, _names(args["fc_norm"]))
    tokens = [state.pop(name) for name, on in (("cls_token", "class_token"), ("dist_token", "distilled")) if args[on]]
    state[TOKENS] = torch.cat([state[POSITIONS][:, :0], *tokens], dim=1)
    if args["no_embed_class"]:  # A token with no position is a token whose position is zero.
        state[POSITIONS] = torch.cat([torch.zeros_like(state[TOKENS]), state[POSITIONS]], dim=1)
    if args["global_pool"] == "map":  # A learnt vector put through a learnt layer is one learnt vector.
        latent, weight, bias = (state.pop(f"pooler.{name}") for name in ("latent", "q.weight", "q.bias"))
        state["pooler.query"] = F.linear(latent.flatten(), weight, bias)
    return state


def convert_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    stated = config["pretrained_cfg"]
    height, width = pair((config.get("model_args") or {}).get("img_size") or stated["input_size"][1:])
    full = [math.floor(side / stated.get("crop_pct", 0.875)) for side in (height, width)]
    size: Any = {"shortest_edge": full[0]} if height == width and stated.get("crop_mode") != "squash" else full
    pads = stated.get("crop_mode") == "border" and not any(stated.get("mean", [1]))  # with the mean, and we with black
    return {
        "size": {"max_height": full[0], "max_width": full[1]} if pads else size,
        "crop_size": (height, width),
        "resample": Image.Resampling.__members__.get(stated.get("interpolation", "").upper(), Image.Resampling.BICUBIC),
        "image_mean": stated.get("mean", (0.485, 0.456, 0.406)),
        "image_std": stated.get("std", (0.229, 0.224, 0.225)),
        "round_crop": not pads,
    }


def write(model: ViTForImageClassification, folder: Path) -> torch.nn.Module:
    """Write timm's Hub layout, and return it as timm loads it."""
    write_json(folder / "config.json", settings_of(model))
    save_weights(tensors_of(model), folder)
    return load_with_timm(folder)


@torch.no_grad()
def make_black_the_mean(model: ViTForImageClassification) -> None:
    """timm pads a picture with the mean colour. So the patch projection takes over the subtraction of ours."""
    mean, std = model.image_processor.statistics()
    projection, shift = model.vit.encoder.embeddings.projection, torch.tensor(mean) / torch.tensor(std)
    assert projection.bias is not None
    projection.bias -= projection.weight.sum((2, 3)) @ shift
    steps = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
    model.image_processor = model.image_processor.changed(image_mean=[0.0] * len(mean), image_std=std, **steps)


def settings_of(model: ViTForImageClassification) -> dict[str, Any]:
    config, processor = model.config, model.image_processor
    activation = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}.get(config.hidden_act, config.hidden_act)
    distilled = config.use_distillation_token
    if config.pooling == "cls_mean" or (distilled and (config.pooling != "cls" or config.norm_after_pooling)):
        raise NotImplementedError(f"pooling={config.pooling!r}")
    if config.pooling == "attention" and config.norm_after_pooling:
        raise NotImplementedError("a norm after attention pooling (norm_after_pooling)")
    if distilled and not config.use_distillation_head:
        raise NotImplementedError("a distillation token without its head")
    if activation not in _ONLY_VALUES["act_layer"]:
        raise NotImplementedError(f"hidden_act={activation!r}")
    size = pair(config.image_size)
    pool = {ours: theirs for theirs, ours in _POOLINGS.items()}[config.pooling]
    args = {
        "img_size": size,
        "patch_size": config.patch_size,
        "in_chans": config.num_channels,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": math.nextafter(config.intermediate_size / config.hidden_size, math.inf),  # timm rounds down
        "act_layer": activation,
        "qkv_bias": config.qkv_bias,
        "init_values": None if config.layerscale_value is None else config.layerscale_value or 1.0,
        "class_token": config.use_cls_token,
        "global_pool": pool,
        "fc_norm": config.norm_after_pooling,
    }
    mean, std = processor.statistics()
    preprocessing = {
        "input_size": (config.num_channels, *size),
        "fixed_input_size": True,
        "interpolation": Image.Resampling(processor.resample).name.lower(),
        "crop_pct": min(size) / min(processor.size.values()),
        "crop_mode": "border" if processor.pads else "center" if "shortest_edge" in processor.size else "squash",
        "mean": mean,
        "std": std,
        "num_classes": config.num_labels,
        "first_conv": "patch_embed.proj",
        "classifier": ("head", "head_dist") if distilled else "head",
    }
    return {
        "architecture": "deit_base_distilled_patch16_224" if distilled else "vit_base_patch16_224",
        "num_classes": config.num_labels,
        "num_features": config.hidden_size,
        "global_pool": pool,
        "label_names": config.labels,
        "problem_type": config.problem_type,
        "model_args": args,
        "pretrained_cfg": preprocessing,
    }


def tensors_of(model: ViTForImageClassification) -> State:
    config = model.config
    state = {key.removeprefix("vit."): value for key, value in model.state_dict().items()}
    # timm's LayerNorm has a fixed eps. Scaling all that is written to the residual stream has the same effect.
    scale = math.sqrt(_EPS / config.layer_norm_eps)
    state = {
        key: value * scale if re.search(r"embeddings|\.proj\.|fc2", key) else value for key, value in state.items()
    }
    if config.pooling == "attention":
        state["classifier.weight"] = state["classifier.weight"] / scale  # No norm follows the pooler's own stream.
        state["pooler.latent"] = state.pop("pooler.query")[None, None]
        state["pooler.q.weight"], state["pooler.q.bias"] = (
            torch.eye(config.hidden_size),
            torch.zeros(config.hidden_size),
        )
    tokens = state.pop(TOKENS)
    state |= {name: tokens[:, i : i + 1] for i, name in enumerate(("cls_token", "dist_token")[: tokens.shape[1]])}
    return rename(state, _names(config.norm_after_pooling), outward=True)


def load_with_timm(source: str | Path) -> Any:
    import timm  # It takes seconds.

    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    return timm.create_model(f"{place}:{source}", pretrained=True)
