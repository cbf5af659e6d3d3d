"""The transformers classes: ViTModel, ViTForImageClassification and ViTBackbone, all on the blocks of vit.py.

The Auto classes enter a saved model's code here. Before transformers 5, they find only the files that this one
imports itself, so it imports every one.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoBackbone, AutoModel, AutoModelForImageClassification
from transformers.modeling_outputs import BackboneOutput, BaseModelOutputWithPooling, ImageClassifierOutput

from .compatibility import OLDEST_TRANSFORMERS  # noqa: F401  (first, since it checks the versions)

# isort: split
from .architecture import Task
from .configuration import ViTConfig
from .framing import Framing  # noqa: F401
from .image_processing import VitkitImageProcessor
from .image_reading import read_image  # noqa: F401
from .nesting import DEEPEST  # noqa: F401
from .network import Network, Trunk
from .pipelines import VitkitClassificationPipeline  # noqa: F401
from .pretrained import ViTPreTrainedModel
from .repository import SHIPPED  # noqa: F401
from .vit import has_hooks, patch_grid
from .weights import (
    Adapter,  # noqa: F401
    Checkpoint,  # noqa: F401
    with_distillation_token,
)


def task_loss(logits: Tensor, labels: Tensor, task: Task) -> Tensor:
    """The mean loss for class ids, soft labels, multi-hot rows or regression targets."""
    logits, labels = logits.float(), labels.to(logits.device)
    if task is Task.SINGLE_LABEL and labels.shape != logits.shape:
        if labels.numel() != logits.shape[0] or labels.is_floating_point():
            raise ValueError(
                f"labels must be integer class ids of shape ({logits.shape[0]},) or probabilities of shape "
                f"{tuple(logits.shape)}, not {labels.dtype} of shape {tuple(labels.shape)}"
            )
        return F.cross_entropy(logits, labels.long().flatten())
    labels = labels.float()[:, None] if labels.ndim == 1 else labels.float()
    if labels.shape != logits.shape:
        raise ValueError(f"{task.value} needs labels of shape {tuple(logits.shape)}, not {tuple(labels.shape)}")
    if task is Task.REGRESSION:
        return F.mse_loss(logits, labels)
    if task is Task.MULTI_LABEL:
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels)


def task_of_labels(labels: Tensor, outputs: int) -> Task:
    """Class ids and float rows that sum to one are single labels; other rows are several."""
    if outputs == 1:
        return Task.REGRESSION
    if labels.shape[1:] != (outputs,):
        return Task.SINGLE_LABEL
    if not labels.is_floating_point():
        return Task.MULTI_LABEL
    sums_to_one = ((labels.float().sum(-1) - 1).abs() < 0.02).all()
    if torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
        torch._assert_async(sums_to_one, "these labels do not sum to 1; set config.problem_type")
        return Task.SINGLE_LABEL
    if sums_to_one:
        return Task.SINGLE_LABEL
    if labels.min() < 0 or labels.max() > 1:
        raise ValueError("labels outside 0-1 are not classes; set config.problem_type='regression'")
    return Task.MULTI_LABEL


@dataclass
class ViTEncoderOutput(BaseModelOutputWithPooling):
    """What a classifier gets from its encoder. After merging, `token_sizes` says how many patches each token holds."""

    token_sizes: Tensor | None = None
    block_summaries: Tensor | None = None  # for the summary head


@dataclass
class ViTClassifierOutput(ImageClassifierOutput):
    """For DeiT, `logits` is the mean of the two heads' logits, which follow; otherwise those are None."""

    cls_logits: Tensor | None = None
    distillation_logits: Tensor | None = None


def _refuse_other_inputs(inputs: dict[str, Any]) -> None:
    """PEFT's wrappers and transformers' callers pass other models' inputs, such as `bool_masked_pos`, as None."""
    for name, value in inputs.items():
        if value is not None:
            raise TypeError(f"this model has no use for the input {name}; leave it out")


class ViTModel(Trunk, ViTPreTrainedModel):
    """The encoder without a head. `pooler_output` is the class token (or what else the config pools)."""

    config: ViTConfig

    def __init__(self, config: ViTConfig, add_pooling_layer: bool = True) -> None:
        config.check()
        super().__init__(config, config=config)
        self.add_pooling_layer = add_pooling_layer
        self.post_init()

    def forward(
        self,
        pixel_values: Tensor,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        interpolate_pos_encoding: bool | None = None,
        return_dict: bool | None = None,
        *,
        for_heads: bool = False,  # Only the tokens that they read are needed.
        drop_path_noise: Tensor | None = None,
        **other_inputs: Any,
    ) -> BaseModelOutputWithPooling | tuple[Any, ...]:
        _refuse_other_inputs(other_inputs)
        encoding = self.encode(
            self._fit_pixels(pixel_values, interpolate_pos_encoding),
            head_only=for_heads and not has_hooks(self, self.norm),
            with_summaries=for_heads and self.config.summary_head,
            noise=drop_path_noise,
            with_states=self._asked("output_hidden_states", output_hidden_states),
            with_weights=self._asked("output_attentions", output_attentions),
        )
        tokens = self.final_tokens(encoding.tokens)
        pooled = None
        if self.add_pooling_layer and (not for_heads or has_hooks(self)):  # The heads pool for themselves.
            pooled = self.pool_tokens(tokens, encoding.sizes)[:, 0, : self.config.hidden_size]
        fields = {
            "last_hidden_state": tokens,
            "pooler_output": pooled,
            "hidden_states": encoding.hidden_states,
            "attentions": encoding.attentions,
        }
        if for_heads:
            return ViTEncoderOutput(**fields, token_sizes=encoding.sizes, block_summaries=encoding.summaries)
        output = BaseModelOutputWithPooling(**fields)
        return output if self._asked("return_dict", return_dict) else output.to_tuple()


class ViTForImageClassification(Network, ViTPreTrainedModel):
    """ViTModel with a head, or with DeiT's two when `config.use_distillation_token` is set."""

    config: ViTConfig
    vit: ViTModel
    image_processor: VitkitImageProcessor

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config, ViTModel(config), config=config)
        self.num_labels = config.num_labels
        self.post_init()

    def add_distillation_head(self) -> None:
        """Become a DeiT in place: the new token and head start as copies of the class token and head."""
        if not self.config.use_cls_token:
            raise ValueError("this model has no class token, so it cannot take a distillation token; choose another")
        self.set_summary_head(False)
        if not self.config.use_distillation_token:
            embeddings = self.vit.encoder.embeddings
            embeddings.tokens = nn.Parameter(with_distillation_token(embeddings.tokens.detach()))
            embeddings.positions = nn.Parameter(with_distillation_token(embeddings.positions.detach()))
        self.distillation_classifier = self.distillation_classifier or copy.deepcopy(self.classifier)
        self.config.use_distillation_token = self.config.use_distillation_head = True

    def decide_task(self, labels: Tensor) -> Task:
        """The config's task. If that is open, the first labels that are not single ones settle it, for pipelines."""
        if self.config.problem_type is None:
            task = task_of_labels(labels, self.config.num_labels)
            if task is not Task.SINGLE_LABEL:
                self.config.problem_type = task.value
        return self.config.task

    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        interpolate_pos_encoding: bool | None = None,
        return_dict: bool | None = None,
        drop_path_noise: Tensor | None = None,
        **other_inputs: Any,
    ) -> ViTClassifierOutput | tuple[Any, ...]:
        encoding = self.vit(
            self._fit_pixels(pixel_values, interpolate_pos_encoding),
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            for_heads=True,
            drop_path_noise=drop_path_noise,
            **other_inputs,
        )
        features = self.vit.pool_tokens(encoding.last_hidden_state, encoding.token_sizes)
        outputs = self.answer(features, encoding.block_summaries)
        logits = outputs.head_logits.unbind(1)
        distilled = len(logits) == 2
        loss = None
        if labels is not None:
            task = self.decide_task(labels)
            loss = sum(task_loss(each, labels, task) for each in logits) / len(logits)
        output = ViTClassifierOutput(
            loss=loss,
            logits=outputs.logits,
            hidden_states=encoding.hidden_states,
            attentions=encoding.attentions,
            cls_logits=logits[0].contiguous() if distilled else None,
            distillation_logits=logits[1].contiguous() if distilled else None,
        )
        return output if self._asked("return_dict", return_dict) else output.to_tuple()


class ViTBackbone(ViTModel):
    """Normalised (batch, width, rows, columns) feature maps of the stages in `config.out_indices`.

    A map needs every patch, so token merging does not apply here.
    """

    has_attentions = True

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.stage_names = config.stage_names
        self.num_features = [config.hidden_size] * len(config.stage_names)
        self.out_feature_channels = dict(zip(self.stage_names, self.num_features, strict=True))

    @property
    def out_features(self) -> list[str]:
        return self.config.out_features

    @out_features.setter
    def out_features(self, names: list[str]) -> None:
        self.config.out_features = names

    @property
    def out_indices(self) -> list[int]:
        return self.config.out_indices

    @out_indices.setter
    def out_indices(self, indices: list[int]) -> None:
        self.config.out_indices = indices

    @property
    def channels(self) -> list[int]:
        return [self.config.hidden_size] * len(self.out_indices)

    def forward_with_filtered_kwargs(self, *args: Any, **kwargs: Any) -> Any:
        """How transformers' segmentation and depth models call a backbone."""
        return self(*args, **kwargs)

    def forward(  # type: ignore[override]
        self,
        pixel_values: Tensor,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,  # Detection and segmentation models pass their own options down.
    ) -> BackboneOutput | tuple[Any, ...]:
        with_weights = self._asked("output_attentions", output_attentions)
        encoding = self.encoder(pixel_values, with_states=True, with_weights=with_weights)
        grid, prefix = patch_grid(pixel_values.shape[2:], self.config.patch_size), self.config.num_prefix_tokens
        stages = (self.norm(encoding.hidden_states[i][:, prefix:]) for i in self.out_indices)
        output = BackboneOutput(
            feature_maps=tuple(stage.transpose(1, 2).unflatten(2, grid).contiguous() for stage in stages),
            hidden_states=encoding.hidden_states if self._asked("output_hidden_states", output_hidden_states) else None,
            attentions=encoding.attentions,
        )
        return output if self._asked("return_dict", return_dict) else output.to_tuple()


# transformers looks models up by class name, and has a ViTConfig too: unregistered, `from_config` would build its ViT.
AutoModel.register(ViTConfig, ViTModel, exist_ok=True)
AutoModelForImageClassification.register(ViTConfig, ViTForImageClassification, exist_ok=True)
AutoBackbone.register(ViTConfig, ViTBackbone, exist_ok=True)
