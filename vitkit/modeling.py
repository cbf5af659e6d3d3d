"""The transformers classes: ViTModel, ViTForImageClassification and ViTBackbone, all on the blocks of vit.py.

The Auto classes enter a saved model's code here. Before transformers 5, they find only the files that this one
imports itself, so it imports every one.
"""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoBackbone, AutoModel, AutoModelForImageClassification
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BackboneOutput, BaseModelOutputWithPooling, ImageClassifierOutput

from .compatibility import OLDEST_TRANSFORMERS  # noqa: F401  (first, since it checks the versions)

# isort: split
from .adapters import Adapter  # noqa: F401
from .checkpoint import Checkpoint  # noqa: F401
from .configuration import ViTConfig
from .image_processing import VitkitImageProcessor  # noqa: F401
from .image_reading import read_image  # noqa: F401
from .loading import with_distillation_token
from .losses import task_loss, task_of_labels
from .merging import plan_merges
from .pipelines import VitkitClassificationPipeline  # noqa: F401
from .pooling import AttentionPool, SummaryHead, mean_patch, summarise, summary_count
from .pretrained import ViTPreTrainedModel
from .repository import SHIPPED  # noqa: F401
from .task import Task
from .vit import Block, Embeddings, Encoder, Encoding, Head, has_hooks, patch_grid, resize_positions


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


class ViTModel(ViTPreTrainedModel):
    """The encoder without a head. `pooler_output` is the class token (or what else the config pools)."""

    def __init__(self, config: ViTConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        config.check()
        width, prefix, antialias = config.hidden_size, config.num_prefix_tokens, config.antialias_positions
        embeddings = Embeddings(config.image_size, config.patch_size, config.num_channels, width, prefix, antialias)
        blocks = [
            Block(
                width,
                config.num_attention_heads,
                config.intermediate_size,
                activation=lambda: ACT2FN[config.hidden_act],
                eps=config.layer_norm_eps,
                qkv_bias=config.qkv_bias,
                dropout=config.hidden_dropout_prob,
                attention_dropout=config.attention_probs_dropout_prob,
                layer_scale=config.layerscale_value,
                gated=config.gated_mlp,
            )
            for _ in range(config.num_hidden_layers)
        ]
        first_norm = nn.LayerNorm(width, config.layer_norm_eps) if config.norm_before_blocks else None
        self.encoder = Encoder(embeddings, blocks, config.hidden_dropout_prob, first_norm, config.rotary_base)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        if config.pooling == "attention":
            shape = width, config.num_attention_heads, config.intermediate_size
            self.pooler = AttentionPool(*shape, ACT2FN[config.hidden_act], config.layer_norm_eps)
        self.add_pooling_layer = add_pooling_layer
        self.set_drop_path(config.drop_path_rate)
        self.post_init()

    def set_drop_path(self, rate: float) -> None:
        """Drop path rises linearly from 0 in the first block to `rate` in the last."""
        self.config.drop_path_rate = rate
        for i, block in enumerate(self.encoder.blocks):
            assert isinstance(block, Block)
            block.add1.drop_path = block.add2.drop_path = rate * i / max(len(self.encoder.blocks) - 1, 1)

    def resize(self, image_size: tuple[int, int]) -> None:
        """Interpolate the positions once, to spare every later pass at this size from doing so."""
        embeddings, grid = self.encoder.embeddings, patch_grid(image_size, self.config.patch_size)
        if grid != embeddings.grid:
            positions = resize_positions(embeddings.positions.detach(), embeddings.grid, grid, embeddings.antialias)
            embeddings.positions, embeddings.grid = nn.Parameter(positions), grid
            self.config.image_size = image_size[0] if image_size[0] == image_size[1] else list(image_size)

    def encode(
        self, pixel_values: Tensor, head_only: bool = False, with_summaries: bool = False, **options: Any
    ) -> Encoding:
        """Run the blocks. With `head_only`, the last one skips the tokens that pooling does not read."""
        config = self.config
        merges = plan_merges(config.token_merging, config.num_hidden_layers, config.num_prefix_tokens)
        keep = config.num_head_tokens if head_only and config.pooling == "cls" else None
        if with_summaries:
            options["summarise"] = partial(summarise, prefix=config.num_prefix_tokens, has_cls=config.use_cls_token)
        return self.encoder(pixel_values, keep=keep, merges=merges, **options)

    def final_tokens(self, tokens: Tensor) -> Tensor:
        """The last block's output as `last_hidden_state`."""
        return tokens if self.config.norm_after_pooling else self.norm(tokens)

    def pool_tokens(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        """What the heads read of `last_hidden_state`: (batch, heads, features), where DeiT has two heads."""
        config = self.config
        leading = tokens[:, : config.num_head_tokens]
        patches = tokens[:, config.num_prefix_tokens :]
        patch_sizes = None if sizes is None else sizes[:, config.num_prefix_tokens :]
        if config.pooling == "cls":
            parts = [leading]
        elif config.pooling == "cls_mean":
            parts = [leading, mean_patch(patches, patch_sizes).expand_as(leading)]
        else:  # It takes the class token's place.
            pool = self.pooler if config.pooling == "attention" else mean_patch
            parts = [torch.cat([pool(patches, patch_sizes), leading[:, 1:]], dim=1)]
        return torch.cat([self.norm(part) if config.norm_after_pooling else part for part in parts], dim=-1)

    def pool(self, encoding: Encoding) -> Tensor:
        return self.pool_tokens(self.final_tokens(encoding.tokens), encoding.sizes)

    def features(self, pixel_values: Tensor) -> Tensor:
        """`pool` straight from pixels."""
        return self.pool(self.encode(pixel_values, head_only=True))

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


class ViTForImageClassification(ViTPreTrainedModel):
    """ViTModel with a head, or with DeiT's two when `config.use_distillation_token` is set."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.vit = ViTModel(config)
        self.classifier = _head(config)
        self.distillation_classifier = _head(config) if config.has_two_heads else None
        self.summary_classifier = _summary_head(config) if config.summary_head else None
        self.post_init()

    @property
    def heads(self) -> list[nn.Module]:
        """The plain ones."""
        return [head for head in (self.classifier, self.distillation_classifier) if head is not None]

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

    def set_summary_head(self, wanted: bool) -> None:
        """Add an untrained summary head, or remove it, which leaves the answers to the plain head."""
        self.config.summary_head = wanted
        self.summary_classifier = _summary_head(self.config).to(next(self.classifier.parameters())) if wanted else None

    def head_logits(self, features: Tensor, summaries: Tensor | None = None) -> list[Tensor]:
        """Of each head that answers."""
        if self.summary_classifier is not None and summaries is not None:
            return [self.summary_classifier(torch.cat([features.flatten(1), summaries.flatten(1)], dim=1))]
        return [head(features[:, i]) for i, head in enumerate(self.heads)]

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
        logits = self.head_logits(features, encoding.block_summaries)
        distilled = len(logits) == 2
        loss = None
        if labels is not None:
            task = self.decide_task(labels)
            loss = sum(task_loss(each, labels, task) for each in logits) / len(logits)
        output = ViTClassifierOutput(
            loss=loss,
            logits=(logits[0] + logits[1]) / 2 if distilled else logits[0],
            hidden_states=encoding.hidden_states,
            attentions=encoding.attentions,
            cls_logits=logits[0] if distilled else None,
            distillation_logits=logits[1] if distilled else None,
        )
        return output if self._asked("return_dict", return_dict) else output.to_tuple()


def _summary_head(config: ViTConfig) -> SummaryHead:
    pooled = max(config.num_head_tokens, 1) * config.pooled_size
    summaries = config.num_hidden_layers * summary_count(config.use_cls_token) * config.hidden_size
    return SummaryHead(pooled + summaries, config.num_labels)


def _head(config: ViTConfig) -> nn.Module:
    width = config.pooled_size
    if config.head_hidden_size is None:
        return Head(width, config.num_labels)
    hidden, out = nn.Linear(width, config.head_hidden_size), Head(config.head_hidden_size, config.num_labels)
    return nn.Sequential(OrderedDict(hidden=hidden, tanh=nn.Tanh(), out=out))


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
