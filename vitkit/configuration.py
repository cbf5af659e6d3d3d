"""ViTConfig and its validation."""

import math
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS
from transformers.backbone_utils import BackboneConfigMixin

from .repository import hub_options, importers, read_config
from .vit import patch_grid

FORMAT_VERSION = 1
PRECISION_KEY = "optimized_precision"
_AUTO_MAP = {
    "AutoConfig": "configuration.ViTConfig",
    "AutoModel": "modeling.ViTModel",
    "AutoModelForImageClassification": "modeling.ViTForImageClassification",
    "AutoBackbone": "modeling.ViTBackbone",
    "AutoImageProcessor": "image_processing.VitkitImageProcessor",
}
_PIPELINES = {
    "image-classification": ("pipelines.VitkitClassificationPipeline", "AutoModelForImageClassification"),
    "image-feature-extraction": ("pipelines.VitkitFeaturePipeline", "AutoModel"),
}
_PROBLEMS = None, "single_label_classification", "multi_label_classification", "regression"


class ViTConfig(BackboneConfigMixin, PreTrainedConfig):
    """The architecture of a ViT or DeiT. Names are transformers' wherever it has one; the defaults are ViT-B/16."""

    model_type = "vitkit"
    # Keeps Trainer's predictions a single array of logits.
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cls_logits", "distillation_logits"]

    image_size: int | list[int] = 224  # one side, or (height, width)
    patch_size: int | list[int] = 16
    num_channels: int = 3
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    qkv_bias: bool = True
    initializer_range: float = 0.02
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    drop_path_rate: float = 0.0  # of the last block; it rises linearly from 0
    layerscale_value: float | None = None  # LayerScale's starting value; None leaves it out
    use_cls_token: bool = True
    use_distillation_token: bool = False
    use_distillation_head: bool = True  # False keeps the token without its head, as DeiTForImageClassification does
    pooling: str = "cls"  # what the head reads: "cls", "mean" of the patches, or both side by side, "cls_mean"
    norm_after_pooling: bool = False  # timm's average-pooled models normalise the mean, not the tokens
    head_hidden_size: int | None = None  # a width makes the head Linear-tanh-Linear
    antialias_positions: bool = False  # timm antialiases when it resizes positions; transformers does not
    token_merging: int | list[int] = 0  # tokens merged away in every block, or a count per block
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        out_features, out_indices = kwargs.pop("out_features", None), kwargs.pop("out_indices", None)
        # `vitkit optimize` notes its choice for one folder's weights; a model saved from here on may have others.
        kwargs.pop(PRECISION_KEY, None)
        self.check()
        super().__post_init__(**kwargs)
        if not self.num_labels:
            raise ValueError("config option num_labels must be at least 1; for a model with no head, use ViTModel")
        self.label2id = _label2id(self.id2label)
        self.set_output_features_output_indices(out_features, out_indices)

    @property
    def stage_names(self) -> list[str]:
        return ["stem", *(f"stage{i + 1}" for i in range(self.num_hidden_layers))]

    @property
    def num_prefix_tokens(self) -> int:
        return self.use_cls_token + self.use_distillation_token

    @property
    def patch_count(self) -> int:
        return math.prod(patch_grid(self.image_size, self.patch_size))

    @property
    def merges_tokens(self) -> bool:
        return bool(self.token_merging if isinstance(self.token_merging, int) else any(self.token_merging))

    @property
    def has_two_heads(self) -> bool:
        return self.use_distillation_token and self.use_distillation_head

    @property
    def labels(self) -> list[str]:
        return [str(self.id2label[i]) for i in range(self.num_labels)]

    # transformers ties attention maps to its eager back end; ours come back under any.
    @property
    def output_attentions(self) -> bool:
        return bool(self._output_attentions)

    @output_attentions.setter
    def output_attentions(self, value: bool) -> None:
        self._output_attentions = value

    def validate(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuse settings that no model can have."""

        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(f"config option {name}={getattr(self, name)!r} is impossible; it must be {expected}")

        require("format_version", _counts(self.format_version), "a positive whole number")
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"this model has format version {self.format_version}, newer than the {FORMAT_VERSION} "
                "that this vitkit reads; upgrade vitkit"
            )
        for name in "num_channels", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size":
            require(name, _counts(getattr(self, name)), "a positive whole number")
        for name in "image_size", "patch_size":
            require(name, _counts(getattr(self, name), length=2), "a positive whole number, or a pair of them")
        for name in "hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate":
            rate = getattr(self, name)
            require(name, isinstance(rate, Real) and 0 <= float(rate) < 1, "at least 0 and below 1")
        require("layer_norm_eps", isinstance(self.layer_norm_eps, Real) and self.layer_norm_eps > 0, "above 0")
        require("layerscale_value", isinstance(self.layerscale_value, Real | None), "a number or None")
        require("head_hidden_size", self.head_hidden_size is None or _counts(self.head_hidden_size), "a width or None")
        heads, layers = self.num_attention_heads, self.num_hidden_layers
        require("hidden_size", self.hidden_size % heads == 0, f"a multiple of num_attention_heads ({heads})")
        require("hidden_act", self.hidden_act in ACT2CLS, "one of transformers' activations, such as 'gelu'")
        require("pooling", self.pooling in ("cls", "mean", "cls_mean"), "'cls', 'mean' or 'cls_mean'")
        needs_cls = self.pooling != "mean" or self.use_distillation_token
        require("use_cls_token", self.use_cls_token or not needs_cls, "True, unless an undistilled head pools 'mean'")
        require("token_merging", _counts(self.token_merging, 0, layers), f"a count, or a list of {layers} counts")
        require("problem_type", self.problem_type in _PROBLEMS, f"one of {_PROBLEMS}")
        ids = sorted(map(str, self.id2label or ()))
        require("id2label", ids == sorted(map(str, range(len(ids)))), "numbered from 0 with no gaps")
        try:
            patch_grid(self.image_size, self.patch_size)
        except ValueError as error:
            raise ValueError(f"config options image_size and patch_size do not fit: {error}") from None

    @classmethod
    def get_config_dict(cls, source: str | Path, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        hub = hub_options(kwargs)
        settings = read_config(source, **hub)
        if settings.get("model_type") != cls.model_type:
            settings = importers().convert_config(settings, source)
        spent = {*hub, "cache_dir", "token", "proxies", "trust_remote_code"}
        return settings, {name: value for name, value in kwargs.items() if name not in spent}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Apply overrides before validation, not after as transformers does, and keep the label maps in step."""
        settings, count = dict(config_dict), kwargs.pop("num_labels", None)
        label2id, id2label = kwargs.pop("label2id", None), kwargs.pop("id2label", None)
        if id2label is None and label2id is not None:
            id2label = {index: name for name, index in label2id.items()}
        if id2label is not None and count not in (None, len(id2label)):
            raise ValueError(f"num_labels={count} disagrees with the {len(id2label)} names in id2label; drop one")
        old = {int(index): name for index, name in (settings.get("id2label") or {}).items()}
        if id2label is not None and {int(index): name for index, name in id2label.items()} != old:
            settings.update(id2label=id2label, problem_type=None)
        elif count not in (None, len(old)):
            settings.update(id2label=None, num_labels=count, problem_type=None)
        if kwargs.keys() & {"out_features", "out_indices"}:
            settings.update({name: kwargs.pop(name, None) for name in ("out_features", "out_indices")})
        settings.update(
            {name: kwargs.pop(name) for name in [*ViTConfig.__annotations__, "problem_type"] if name in kwargs}
        )
        return super().from_dict(settings, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        # Always the whole auto_map: without an entry, an Auto class builds transformers' ViT with random weights.
        pipelines = {task: {"impl": impl, "pt": [auto], "type": "image"} for task, (impl, auto) in _PIPELINES.items()}
        shipped: dict[str, Any] = {
            "auto_map": dict(_AUTO_MAP),
            "custom_pipelines": pipelines,
            "label2id": _label2id(self.id2label),
        }
        if self.out_indices == [self.num_hidden_layers]:  # The default, which should follow a change of depth.
            shipped |= {"out_features": None, "out_indices": None}
        return super().to_dict() | shipped

    def to_diff_dict(self) -> dict[str, Any]:
        # Spelled out even when they are the default, so that a later load can tell whether they were changed.
        return super().to_diff_dict() | {"id2label": self.id2label, "label2id": _label2id(self.id2label)}


def _counts(value: Any, least: int = 1, length: int | None = None) -> bool:
    """Whether `value` is a whole number from `least` up, or a list of `length` of them."""
    values = value if isinstance(value, list | tuple) and len(value) == length else [value]
    return all(type(v) is int and v >= least for v in values)


def _label2id(id2label: dict[int, str]) -> dict[str, int]:
    """A name that two classes share (ImageNet's "crane") maps to the first."""
    return {name: int(index) for index, name in reversed(id2label.items())}
