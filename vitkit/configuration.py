"""ViTConfig and its validation."""

import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

from transformers.activations import ACT2FN

from .compatibility import BaseConfig
from .repository import converters_for, hub_options, read_config
from .task import Task
from .vit import patch_grid

FORMAT_VERSION = 2
PRECISION_KEY = "optimized_precision"
# All through one file: transformers imports a folder's code anew for each file that it enters by.
_AUTO_MAP = {
    "AutoConfig": "modeling.ViTConfig",
    "AutoModel": "modeling.ViTModel",
    "AutoModelForImageClassification": "modeling.ViTForImageClassification",
    "AutoBackbone": "modeling.ViTBackbone",
    "AutoImageProcessor": "modeling.VitkitImageProcessor",
}
_POOLINGS = "cls", "mean", "cls_mean", "attention"
_LATER_BACKBONE_OPTIONS = "num_register_tokens", "norm_before_blocks", "rotary_base", "gated_mlp"
_FORMAT_2_OPTIONS = "summary_head", *_LATER_BACKBONE_OPTIONS
_PROBLEMS = None, *(task.value for task in Task)


def loading_entries(architectures: list[str] | None) -> dict[str, Any]:
    """The part of config.json that tells transformers which code to run.

    transformers has classes with our names, and builds those, with random weights, if `auto_map` lacks an entry or,
    in a pipeline, if ours fails and `architectures` names one. So the map is always whole, and the names qualified.
    """

    def pipeline(name: str, auto_class: str) -> dict[str, Any]:
        return {"impl": f"pipelines.{name}", "pt": [auto_class], "type": "image"}

    return {
        "architectures": architectures and [f"vitkit.{name.removeprefix('vitkit.')}" for name in architectures],
        "auto_map": dict(_AUTO_MAP),
        "custom_pipelines": {
            "image-classification": pipeline("VitkitClassificationPipeline", "AutoModelForImageClassification"),
            "image-feature-extraction": pipeline("VitkitFeaturePipeline", "AutoModel"),
        },
    }


class ViTConfig(BaseConfig):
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
    pooling: str = "cls"  # what the head reads: "cls", "mean" of the patches, both ("cls_mean"), or "attention"
    norm_after_pooling: bool = False  # timm's average-pooled models normalise the mean, not the tokens
    head_hidden_size: int | None = None  # a width makes the head Linear-tanh-Linear
    antialias_positions: bool = False  # timm antialiases when it resizes positions; transformers does not
    token_merging: int | list[int] = 0  # tokens merged away in every block, or a count per block
    format_version: int = 1  # Saved as 2 only if one of the options below is used, so that older code opens the rest.
    summary_head: bool = False  # a second head, on a summary of every block, gives the logits
    num_register_tokens: int = 0
    norm_before_blocks: bool = False  # CLIP
    rotary_base: float | None = None  # DINOv3
    gated_mlp: bool = False

    def __init__(self, **settings: Any) -> None:
        for name in _OPTIONS:
            setattr(self, name, settings.pop(name, getattr(type(self), name)))
        out_features = settings.pop("out_features", None)
        out_indices = settings.pop("out_indices", None)
        # `vitkit optimize` notes its choice for one folder's weights; a model saved from here on may have others.
        settings.pop(PRECISION_KEY, None)
        output_attentions = settings.pop("output_attentions", False)  # transformers would refuse it beside sdpa.
        super().__init__(**settings | loading_entries(settings.get("architectures")))
        self.output_attentions = output_attentions
        self.check()
        self.label2id = _label2id(self.id2label)
        self.set_output_features_output_indices(out_features, out_indices)

    @property
    def stage_names(self) -> list[str]:
        return ["stem", *(f"stage{i + 1}" for i in range(self.num_hidden_layers))]

    @property
    def out_indices(self) -> list[int]:
        """The stages that ViTBackbone returns; by default the last, however the depth changes."""
        return vars(self).get("_out_indices") or [self.num_hidden_layers]

    @out_indices.setter
    def out_indices(self, indices: Sequence[int] | None) -> None:
        self.set_output_features_output_indices(None, indices)

    @property
    def out_features(self) -> list[str]:
        return [self.stage_names[index] for index in self.out_indices]

    @out_features.setter
    def out_features(self, names: Sequence[str] | None) -> None:
        self.set_output_features_output_indices(names, None)

    def set_output_features_output_indices(
        self, out_features: Sequence[str] | None, out_indices: Sequence[int] | None
    ) -> None:
        stages = self.stage_names
        try:
            by_name = [stages.index(name) for name in out_features or ()]
            by_index = [range(len(stages))[index] for index in out_indices or ()]
        except (ValueError, IndexError):
            raise ValueError(f"out_features or out_indices name a stage that is not among {stages}") from None
        chosen = by_index or by_name
        if chosen != sorted(set(chosen)) or (by_name and by_name != chosen):
            raise ValueError("out_features and out_indices must agree, and name each stage once, in order")
        self._out_indices = None if chosen in ([], [self.num_hidden_layers]) else list(out_indices or by_name)

    @property
    def num_head_tokens(self) -> int:
        return self.use_cls_token + self.use_distillation_token

    @property
    def num_prefix_tokens(self) -> int:
        return self.num_head_tokens + self.num_register_tokens

    @property
    def pooled_size(self) -> int:
        """The width of what a plain head reads."""
        return self.hidden_size * (2 if self.pooling == "cls_mean" else 1)

    @property
    def has_later_backbone(self) -> bool:
        """Whether it has a part that ViT, DeiT and DINOv2 lack."""
        changed = (getattr(self, name) != getattr(ViTConfig, name) for name in _LATER_BACKBONE_OPTIONS)
        return self.pooling == "attention" or any(changed)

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
    def task(self) -> Task:
        """`problem_type`, or where that is open, what transformers assumes."""
        if self.problem_type is not None:
            return Task(self.problem_type)
        return Task.REGRESSION if self.num_labels == 1 else Task.SINGLE_LABEL

    @property
    def labels(self) -> list[str]:
        return [str(self.id2label[i]) for i in range(self.num_labels)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "architectures":  # transformers writes the bare class name here on every save.
            value = loading_entries(value)[name]
        super().__setattr__(name, value)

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
        require("hidden_act", self.hidden_act in ACT2FN, "one of transformers' activations, such as 'gelu'")
        require("pooling", self.pooling in _POOLINGS, f"one of {_POOLINGS}")
        needs_cls = "cls" in self.pooling or self.use_distillation_token
        require("use_cls_token", self.use_cls_token or not needs_cls, "True, where a head reads such a token")
        require("num_register_tokens", _counts(self.num_register_tokens, 0), "a whole number")
        if self.rotary_base is not None:
            require("rotary_base", self.hidden_size % (4 * heads) == 0, "None, unless 4 divides a head's width")
            require("token_merging", not self.token_merging, "0 with rotary positions, which a merged token lacks")
        require("token_merging", _counts(self.token_merging, 0, layers), f"a count, or a list of {layers} counts")
        require("problem_type", self.problem_type in _PROBLEMS, f"one of {_PROBLEMS}")
        require("num_labels", self.num_labels > 0, "at least 1; for a model with no head, use ViTModel")
        ids = sorted(map(str, self.id2label or ()))
        require("id2label", ids == sorted(map(str, range(len(ids)))), "numbered from 0 with no gaps")
        try:
            patch_grid(self.image_size, self.patch_size)
        except ValueError as error:
            raise ValueError(f"config options image_size and patch_size do not fit: {error}") from None

    @classmethod
    def get_config_dict(cls, source: str | Path, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = read_config(source, **hub_options(kwargs))
        if settings.get("model_type") != cls.model_type:
            settings = converters_for(source).convert_config(settings, source)
        _, unused = super().get_config_dict(source, **kwargs)  # Only transformers knows which arguments are its own.
        return settings, unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Apply overrides before validation, not after as transformers does, and keep the label maps in step."""
        _require_whole(config_dict)
        label_options = {name: kwargs.pop(name, None) for name in ("num_labels", "id2label", "label2id")}
        settings = config_dict | _relabelled(config_dict, **label_options)
        if kwargs.keys() & {"out_features", "out_indices"}:
            settings |= {name: kwargs.pop(name, None) for name in ("out_features", "out_indices")}
        settings |= {name: kwargs.pop(name) for name in (*_OPTIONS, "problem_type") if name in kwargs}
        return super().from_dict(settings, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict() | loading_entries(self.architectures)
        settings["label2id"] = _label2id(self.id2label)
        settings["out_indices"] = settings.pop("_out_indices", None)
        settings["out_features"] = self.out_features if settings["out_indices"] else None
        settings["format_version"] = 2 if self.summary_head or self.has_later_backbone else 1
        return settings

    def to_diff_dict(self) -> dict[str, Any]:
        # Spelled out even when they are the default, so that a later load can tell whether they were changed.
        return super().to_diff_dict() | {"id2label": self.id2label, "label2id": _label2id(self.id2label)}


_OPTIONS = [name for name in ViTConfig.__annotations__ if name != "keys_to_ignore_at_inference"]


def _require_whole(settings: dict[str, Any]) -> None:
    """A saved config states every option. A default in place of a lost one could fit the weights, and be wrong."""
    was_saved = settings.keys() & {"auto_map", "custom_pipelines"}
    optional = _FORMAT_2_OPTIONS if settings.get("format_version") != 2 else ()
    lost = [name for name in (*_OPTIONS, "id2label") if name not in settings and name not in optional]
    if was_saved and lost:
        raise ValueError(f"this model's config.json has lost {', '.join(lost)}; restore or download it again")


def _relabelled(
    settings: dict[str, Any], num_labels: int | None, id2label: dict[Any, str] | None, label2id: dict[str, Any] | None
) -> dict[str, Any]:
    """The settings that other labels change. The task was that of the old ones, so it is open again.

    A new head is a plain one, since the summary head is solved for, and too wide to learn well from nothing.
    """
    if id2label is None and label2id is not None:
        id2label = {index: name for name, index in label2id.items()}
    if id2label is not None and num_labels not in (None, len(id2label)):
        raise ValueError(f"num_labels={num_labels} disagrees with the {len(id2label)} names in id2label; drop one")
    old = {int(index): name for index, name in (settings.get("id2label") or {}).items()}
    if id2label is not None and {int(index): name for index, name in id2label.items()} != old:
        keeps_head = set(id2label.values()) <= set(old.values())
        return {"id2label": id2label, "problem_type": None} | ({} if keeps_head else {"summary_head": False})
    if num_labels not in (None, len(old)):
        return {"id2label": None, "num_labels": num_labels, "problem_type": None, "summary_head": False}
    return {}


def _counts(value: Any, least: int = 1, length: int | None = None) -> bool:
    """Whether `value` is a whole number from `least` up, or a list of `length` of them."""
    values = value if isinstance(value, list | tuple) and len(value) == length else [value]
    return all(type(v) is int and v >= least for v in values)


def _label2id(id2label: dict[int, str]) -> dict[str, int]:
    """A name that two classes share (ImageNet's "crane") maps to the first."""
    return {name: int(index) for index, name in reversed(id2label.items())}
