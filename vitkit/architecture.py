"""A model's options, what follows from them, and their limits. This file needs neither torch nor transformers."""

import math
from enum import Enum
from numbers import Real
from typing import Any

from .quantity import Quantity

FORMAT_VERSION = 5
PRECISION_KEY = "optimized_precision"
MOST_BLOCKS, MOST_WIDTH, MOST_PATCHES = 256, 65_536, 65_536
_POOLINGS = "cls", "mean", "cls_mean", "attention"
_LATER_BACKBONE_OPTIONS = "num_register_tokens", "norm_before_blocks", "rotary_base", "gated_mlp"
FITTED_OPTIONS = "patch_blocks", "normal_label", "measured", "operating_points"  # They hold for one head alone.
_ADDED_IN_FORMAT = dict.fromkeys(("summary_head", *_LATER_BACKBONE_OPTIONS), 2) | {"plain_head": 3}
_ADDED_IN_FORMAT |= dict.fromkeys(FITTED_OPTIONS, 4) | dict.fromkeys(("scored_blocks", "patch_scorers"), 5)
ANSWERING_HEADS = "classifier", "distillation_classifier"
CENTROIDS = 64  # of each block that a patch head reads
TOP_PATCHES = 5  # An image's logit from a patch head is the mean of this many patches'.
PATCHES_A_TOP_ONE = 16  # A patch scorer gives the mean of the highest scores: of one patch in this many.
_SCORED_DEPTHS = 0.75, 1.0
ANOMALY = "anomaly"  # the second class of a model that has seen only normal images


class ProblemType(Enum):
    """The values are those of transformers' `problem_type`."""

    SINGLE_LABEL = "single_label_classification"
    MULTI_LABEL = "multi_label_classification"
    REGRESSION = "regression"


_PROBLEMS = None, *(each.value for each in ProblemType)


def problem_type_of(config: Any) -> ProblemType:
    """Where a config leaves it open, as transformers would take it."""
    if config.problem_type is not None:
        return ProblemType(config.problem_type)
    return ProblemType.REGRESSION if config.num_labels == 1 else ProblemType.SINGLE_LABEL


class Architecture:
    """Names are transformers' wherever it has one; the defaults are ViT-B/16."""

    # Whatever builds on this class keeps the labels.
    id2label: Any
    num_labels: int
    problem_type: str | None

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
    format_version: int = 1  # Raised only if one of the options below is used, so that older code opens the rest.
    summary_head: bool = False  # the head also reads a summary of every block
    plain_head: bool = True  # with a summary head, whether a plain one is kept beside it for exports
    num_register_tokens: int = 0
    norm_before_blocks: bool = False  # CLIP
    rotary_base: float | None = None  # DINOv3
    gated_mlp: bool = False
    patch_blocks: list[int] | None = None  # The head scores each patch, as it leaves these blocks, counted from 1.
    normal_label: str | None = None  # the class whose patches it knows as usual
    measured: dict[str, Any] | None = None  # the fields of a regression's `Quantity`
    # For a label, the "recall" that was asked, and the "shift" of its logit for that, which is already in the head
    operating_points: dict[str, dict[str, float]] | None = None
    scored_blocks: list[int] | None = None  # A summary head also reads the best scores of these blocks' patches,
    patch_scorers: int = 0  # by this many linear scorers for each block.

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
    def pooled_width(self) -> int:
        """The width of the pooled vector, with any distillation token's."""
        return max(self.num_head_tokens, 1) * self.pooled_size

    @property
    def plain_width(self) -> int:
        """How much of that the plain heads read between them."""
        return (1 + (self.use_distillation_token and self.use_distillation_head)) * self.pooled_size

    @property
    def summary_count(self) -> int:
        """The vectors that sum up one block."""
        return 3 + self.use_cls_token

    @property
    def summary_shape(self) -> tuple[int, int, int]:
        return self.num_hidden_layers, self.summary_count, self.hidden_size

    @property
    def summary_width(self) -> int:
        """The width of what a summary head reads, but for any patch scores."""
        return self.pooled_width + math.prod(self.summary_shape)

    @property
    def has_patch_scorers(self) -> bool:
        return self.summary_head and self.patch_scorers > 0

    @property
    def reads_patches(self) -> bool:
        return self.has_patch_scorers or bool(self.patch_blocks)

    @property
    def blocks_for_patches(self) -> list[int]:
        """Those whose patches the head reads, or that new scorers would."""
        usual = sorted({round(depth * self.num_hidden_layers) for depth in _SCORED_DEPTHS})
        return self.patch_blocks or (self.has_patch_scorers and self.scored_blocks) or usual

    @property
    def patches_shape(self) -> tuple[int, int, int]:
        return len(self.blocks_for_patches), self.patch_count, self.hidden_size

    @property
    def reads_blocks(self) -> bool:
        """Whether the head needs more than the pooled vector."""
        return self.summary_head or bool(self.patch_blocks)

    @property
    def quantity(self) -> Quantity | None:
        return None if self.measured is None else Quantity(**self.measured)

    @property
    def has_later_encoder(self) -> bool:
        """Whether, before pooling, it has a part that ViT, DeiT and DINOv2 lack."""
        return any(getattr(self, name) != getattr(Architecture, name) for name in _LATER_BACKBONE_OPTIONS)

    @property
    def has_later_backbone(self) -> bool:
        return self.has_later_encoder or self.pooling == "attention"

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return tuple(side for (side,) in _beside(self.patch_size))

    @property
    def patch_grid(self) -> tuple[int, ...]:
        return tuple(side // patch for side, patch in _beside(self.image_size, self.patch_size))

    @property
    def patch_count(self) -> int:
        return math.prod(self.patch_grid)

    @property
    def merges_tokens(self) -> bool:
        return bool(self.token_merging if isinstance(self.token_merging, int) else any(self.token_merging))

    @property
    def has_two_heads(self) -> bool:
        return self.use_distillation_token and self.use_distillation_head and not self.reads_blocks

    @property
    def head_names(self) -> tuple[str, ...]:
        """Of those that answer."""
        return ANSWERING_HEADS[: 1 + self.has_two_heads]

    @property
    def keeps_plain_head(self) -> bool:
        return self.summary_head and self.plain_head and self.head_hidden_size is None

    @property
    def labels(self) -> list[str]:
        return [str(self.id2label[i]) for i in range(self.num_labels)]

    @property
    def least_format_version(self) -> int:
        """The oldest whose code can run this model."""
        needs = {5: self.has_patch_scorers, 4: self.patch_blocks or self.measured, 3: self.summary_head}
        needs |= {2: self.has_later_backbone, 1: True}
        return max(version for version, is_needed in needs.items() if is_needed)

    def use_plain_head(self) -> None:
        """A linear one, on the pooled vector."""
        self.summary_head, self.scored_blocks, self.patch_scorers = False, None, 0
        self.head_hidden_size = self.patch_blocks = self.normal_label = None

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
        require("num_hidden_layers", self.num_hidden_layers <= MOST_BLOCKS, f"at most {MOST_BLOCKS}")
        for name in "hidden_size", "intermediate_size", "num_channels":
            require(name, getattr(self, name) <= MOST_WIDTH, f"at most {MOST_WIDTH:,}")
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
        require("patch_scorers", _counts(self.patch_scorers, 0), "a whole number")
        if self.reads_patches:
            name = "patch_blocks" if self.patch_blocks else "scored_blocks"
            blocks = getattr(self, name)
            are_blocks = blocks and blocks == [block for block in range(1, layers + 1) if block in blocks]
            require(name, are_blocks, f"rising numbers from 1 to {layers}")
        if self.patch_blocks:
            require("patch_blocks", not (self.summary_head or self.merges_tokens), "None with summary_head or merging")
        is_regression = self.problem_type == ProblemType.REGRESSION.value
        are_fields = (self.measured or {}).keys() <= Quantity.__annotations__.keys()
        require("measured", are_fields and (self.quantity is None or is_regression), "None, or a regression's Quantity")
        is_tiled = all(side % patch == 0 for side, patch in _beside(self.image_size, self.patch_size))
        require("image_size", is_tiled, f"a multiple of the patch size (patch_size={self.patch_size})")
        require("image_size", self.patch_count <= MOST_PATCHES, f"small enough for at most {MOST_PATCHES:,} patches")


OPTIONS = [name for name in Architecture.__annotations__ if hasattr(Architecture, name)]


def top_count(patches: int) -> int:
    """How many of an image's patches a scorer's answer is the mean of."""
    return max(1, patches // PATCHES_A_TOP_ONE)


def ids_by_label(id2label: dict[int, str]) -> dict[str, int]:
    """A name that two classes share (ImageNet's "crane") maps to the first."""
    return {name: int(index) for index, name in reversed(id2label.items())}


def require_whole(settings: dict[str, Any]) -> None:
    """A saved config states every option. A default in place of a lost one could fit the weights, and be wrong."""
    was_saved = settings.keys() & {"auto_map", "custom_pipelines"}
    version = settings["format_version"] if _counts(settings.get("format_version")) else 1
    stated = [name for name in (*OPTIONS, "id2label") if _ADDED_IN_FORMAT.get(name, 1) <= version]
    lost = [name for name in stated if name not in settings]
    if was_saved and lost and version <= FORMAT_VERSION:  # `check` refuses a later one.
        raise ValueError(f"this model's config.json has lost {', '.join(lost)}; restore or download it again")


def split_heads(weight: Any, bias: Any, width: int) -> dict[str, Any]:
    """One linear layer in numpy or torch, as new heads that each read `width` features. Their mean is its answer."""
    count, state = weight.shape[1] // width, {}
    for place, name in enumerate(ANSWERING_HEADS[:count]):
        state[f"{name}.weight"] = count * weight[:, place * width : (place + 1) * width]
        state[f"{name}.bias"] = 1 * bias
    return state


def _counts(value: Any, least: int = 1, length: int | None = None) -> bool:
    """Whether `value` is a whole number from `least` up, or a list of `length` of them."""
    values = value if isinstance(value, list | tuple) and len(value) == length else [value]
    return all(type(v) is int and v >= least for v in values)


def _beside(*sizes: int | list[int]) -> list[tuple[int, ...]]:
    """Their heights, and their widths."""
    return list(zip(*((size, size) if isinstance(size, int) else size for size in sizes), strict=True))
