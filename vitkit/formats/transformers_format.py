"""transformers' ViT, DeiT and DINOv2 checkpoints, in and out. Those with registers come in too; SigLIP goes out."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..architecture import Architecture
from ..head import HEAD_PARTS
from ..modeling import ViTForImageClassification
from ..preprocessor import Preprocessor
from ..repository import State
from ..support.outputs import write_json
from . import timm_format
from .renaming import EMBEDDINGS, POSITIONS, SHAPE_SETTINGS, TOKENS, block_names, fuse, rename, save_weights

_SHARED_SETTINGS = (
    *SHAPE_SETTINGS,
    *("qkv_bias", "hidden_dropout_prob", "attention_probs_dropout_prob"),
    *("initializer_range", "id2label", "problem_type"),
)
_OUTER = [
    ("embeddings.patch_embeddings.projection", EMBEDDINGS + "projection"),
    ("embeddings.position_embeddings", POSITIONS),
    ("layernorm", "norm"),
]
_ATTENTION = {f"attention.attention.{name}": f"attention.{name[0]}" for name in ("query", "key", "value")}
_ATTENTION["attention.output.dense"] = "attention.proj"
_VIT = {"layernorm_before": "norm1", "layernorm_after": "norm2", "intermediate.dense": "fc1", "output.dense": "fc2"}
_DINO = {"norm1": "norm1", "norm2": "norm2", "mlp.fc1": "fc1", "mlp.fc2": "fc2"}
_DINO |= {"layer_scale1.lambda1": "add1.scale", "layer_scale2.lambda1": "add2.scale"}
_IN_MEMORY = {f"attention.{name}_proj": f"attention.{name}" for name in "qkv"} | {"attention.o_proj": "attention.proj"}
# Tensors that classification never reads: the masked-image token, and ViTModel's pooler, often untrained.
_UNUSED = "embeddings.mask_token", "pooler.dense."


def convert_config(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("model_type")
    if kind not in ("vit", "deit", "dinov2", "dinov2_with_registers"):
        raise NotImplementedError(f"the model type {kind!r}")
    if config.get("use_swiglu_ffn"):
        raise NotImplementedError("a SwiGLU feed-forward layer (use_swiglu_ffn)")
    full = transformers.CONFIG_MAPPING[kind]().to_dict() | config
    if full.get("head_dim") not in (None, full["hidden_size"] // full["num_attention_heads"]):
        raise NotImplementedError("attention heads of their own width (head_dim)")
    architecture = (config.get("architectures") or [""])[0]
    settings = {name: full[name] for name in _SHARED_SETTINGS} | {
        "dtype": config.get("dtype", config.get("torch_dtype"))
    }
    settings["architectures"] = ["ViTForImageClassification" if "Classification" in architecture else "ViTModel"]
    if kind == "dinov2_with_registers":
        settings |= {"num_register_tokens": full["num_register_tokens"], "antialias_positions": True}
    if kind.startswith("dinov2"):
        return settings | {
            "intermediate_size": int(full["hidden_size"] * full["mlp_ratio"]),
            "layerscale_value": full["layerscale_value"],
            "drop_path_rate": full["drop_path_rate"],
            "pooling": "cls_mean" if "Classification" in architecture else "cls",
        }
    return settings | {
        "intermediate_size": full["intermediate_size"],
        "use_distillation_token": kind == "deit",
        # DeiTForImageClassification has the token, but only the class head.
        "use_distillation_head": architecture != "DeiTForImageClassification",
    }


def convert_weights(theirs: State, config: dict[str, Any]) -> State:
    state = {re.sub(r"^(vit|deit|dinov2|dinov2_with_registers)\.", "", key): theirs.pop(key) for key in list(theirs)}
    parts = _ATTENTION | _VIT | _DINO | _IN_MEMORY
    names = [
        *_OUTER,
        ("cls_classifier", "classifier"),
        *block_names("encoder.layer", parts),
        *block_names("layers", parts),
    ]
    state = rename({key: value for key, value in state.items() if not key.startswith(_UNUSED)}, names)
    tokens = ["cls_token", "distillation_token"] if config["model_type"] == "deit" else ["cls_token"]
    state[TOKENS] = torch.cat([state.pop(f"embeddings.{name}") for name in tokens], dim=1)
    if config["model_type"] == "dinov2_with_registers":
        registers = state.pop("embeddings.register_tokens")
        state[TOKENS] = torch.cat([state[TOKENS], registers], dim=1)
        positions = state[POSITIONS]  # A register has none.
        state[POSITIONS] = torch.cat([positions[:, :1], torch.zeros_like(registers), positions[:, 1:]], dim=1)
    return fuse(state)


def convert_preprocessing(stated: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Old files leave out whatever was their processor class's default, so those defaults are spelled out here."""
    kind = str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or config.get("model_type"))
    kind = re.split("image|feature", kind.lower())[0]
    defaults: dict[str, Any] = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "crop_size": 224}
    if kind == "deit":
        defaults |= {"size": 256, "resample": 3, "do_center_crop": True}
    elif kind == "siglip":
        defaults |= {"resample": 3}
    elif kind.startswith("dinov3"):
        defaults |= {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
    elif kind in ("bit", "dinov2", "clip"):
        defaults |= {
            "resample": 3,
            "do_center_crop": True,
            "image_mean": OPENAI_CLIP_MEAN,
            "image_std": OPENAI_CLIP_STD,
        }
    stated = defaults | {name: value for name, value in stated.items() if value is not None}

    size = stated["size"] if stated.get("do_resize", True) else config.get("image_size", 224)
    crop = stated["crop_size"] if stated.get("do_center_crop") else None
    if isinstance(size, int) and kind in ("bit", "dinov2", "clip", "convnext"):
        size = {"shortest_edge": size}
    if isinstance(size, dict) and "shortest_edge" in size and crop is None:
        crop = size["shortest_edge"]
        size = {"shortest_edge": int(crop / stated.get("crop_pct", 1))} if kind != "convnext" or crop < 384 else crop
    scale = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    mean, std = (stated["image_mean"], stated["image_std"]) if stated.get("do_normalize", True) else (0, 1)
    mean, std = ([v] * config.get("num_channels", 3) if isinstance(v, int | float) else v for v in (mean, std))
    return {
        "size": size,
        "crop_size": crop,
        "resample": stated["resample"],
        "image_mean": [value / scale for value in mean],
        "image_std": [value / scale for value in std],
    }


def needs_timm(config: Architecture) -> bool:
    """Only the wrapper of timm's models pools by attention, or averages the patches of an image of any shape."""
    return config.pooling in ("attention", "mean")


def write(model: ViTForImageClassification, folder: Path) -> torch.nn.Module:
    """Write a stock checkpoint, and return it as transformers loads it."""
    if needs_timm(model.config):
        _save_wrapped(model, folder)
    else:
        _save(model, folder)
    return transformers.AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=False)


def _save_wrapped(model: ViTForImageClassification, folder: Path) -> None:
    settings = timm_format.settings_of(model)
    settings |= {"model_type": "timm_wrapper", "architectures": ["TimmWrapperForImageClassification"]}
    if model.image_processor.pads:  # timm's preprocessing would pad in another colour.
        del settings["pretrained_cfg"]
        _save_processor(model.image_processor, folder)
    write_json(folder / "config.json", settings)
    save_weights(timm_format.tensors_of(model), folder)


def _save(model: ViTForImageClassification, folder: Path) -> None:
    config = model.config
    dino = config.pooling == "cls_mean"
    if config.norm_after_pooling or (dino and config.use_distillation_token):
        raise NotImplementedError(f"pooling={config.pooling!r}")
    if dino and config.intermediate_size % config.hidden_size:
        raise NotImplementedError("pooling='cls_mean' with an MLP that is no whole multiple of the width")
    settings = {name: getattr(config, name) for name in (*_SHARED_SETTINGS, "label2id")}
    if dino:
        kind, settings["mlp_ratio"] = "dinov2", config.intermediate_size // config.hidden_size
    else:
        kind = "deit" if config.use_distillation_token else "vit"
        settings["intermediate_size"] = config.intermediate_size
    stock = transformers.CONFIG_MAPPING[kind](**settings)
    head = "ForImageClassificationWithTeacher" if config.has_two_heads else "ForImageClassification"
    stock.architectures = [type(stock).__name__.replace("Config", head)]
    stock.save_pretrained(folder)

    state = {key.removeprefix("vit."): value for key, value in model.state_dict().items()}
    for i in range(config.num_hidden_layers):
        block = f"encoder.blocks.{i}."
        for scale, layer in ("add1.scale", "attention.proj"), ("add2.scale", "fc2"):
            if dino:
                state.setdefault(block + scale, torch.ones(config.hidden_size))
            elif block + scale in state:  # LayerScale folds exactly into its layer.
                factor = state.pop(block + scale)
                state[f"{block}{layer}.weight"] = state[f"{block}{layer}.weight"] * factor[:, None]
                state[f"{block}{layer}.bias"] = state[f"{block}{layer}.bias"] * factor
    for key in [key for key in state if ".qkv." in key]:
        state |= {key.replace("qkv", name): part for name, part in zip("qkv", state.pop(key).chunk(3), strict=True)}
    tokens = state.pop(TOKENS).split(1, dim=1)
    state |= dict(zip(("embeddings.cls_token", "embeddings.distillation_token"), tokens, strict=False))
    if dino:
        state["embeddings.mask_token"] = torch.zeros(1, config.hidden_size)
    state = {key if key.startswith(HEAD_PARTS) else f"{kind}.{key}": value for key, value in state.items()}
    names = [*_OUTER, *block_names("encoder.layer", _ATTENTION | (_DINO if dino else _VIT))]
    names = [(f"{kind}.{theirs}", f"{kind}.{ours}") for theirs, ours in names]
    if config.has_two_heads:
        names.append(("cls_classifier", "classifier"))
    save_weights(rename(state, names, outward=True), folder)
    _save_processor(model.image_processor, folder)


def _save_processor(processor: Preprocessor, folder: Path) -> None:
    stock_processor = transformers.BitImageProcessor if processor.crop_size else transformers.ViTImageProcessor
    steps = processor.settings() | {"do_center_crop": processor.do_center_crop}
    del steps["round_crop"], steps["bit_depth"]
    stock_processor(**steps, do_convert_rgb=processor.num_channels == 3).save_pretrained(folder)
