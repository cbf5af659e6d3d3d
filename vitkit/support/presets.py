"""Named architectures for training from scratch. Each `vit-*` has a `deit-*` twin with the distillation token."""

from typing import Any

_FIELDS = "image_size", "patch_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
_SHAPES = {
    "pico-28": (28, 7, 96, 4, 3, 192),
    "nano-28": (28, 4, 64, 4, 2, 128),
    "nano-32": (32, 4, 128, 6, 4, 256),
    "mini-32": (32, 4, 256, 7, 4, 512),
    "mini-48": (48, 6, 256, 7, 4, 512),
    "mini-64": (64, 8, 256, 7, 4, 512),
    "tiny": (224, 16, 192, 12, 3, 768),
    "small": (224, 16, 384, 12, 6, 1536),
    "base": (224, 16, 768, 12, 12, 3072),
    "large": (224, 16, 1024, 24, 16, 4096),
    "huge": (224, 14, 1280, 32, 16, 5120),
}

PRESETS: dict[str, dict[str, Any]] = {
    f"{family}-{name}": {**dict(zip(_FIELDS, shape, strict=True)), "use_distillation_token": family == "deit"}
    for family in ("vit", "deit")
    for name, shape in _SHAPES.items()
}
