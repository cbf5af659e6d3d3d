"""The transformers classes: ViTModel, ViTForImageClassification and ViTBackbone, all on the blocks of vit.py.

The Auto classes enter a saved model's code here. Before transformers 5, they find only the files that this one
imports itself, so it imports every one.

transformers has classes of those names too, and it and MLflow look a class up by its name. So each is defined under a
name of its own, which starts with Vitkit.
"""

import copy
import logging
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers import AutoBackbone, AutoModel, AutoModelForImageClassification, PreTrainedModel
from transformers.modeling_outputs import BackboneOutput, BaseModelOutputWithPooling, ImageClassifierOutput

# Before the other files, which would fail in less plain words.
if sys.version_info < (3, 10):  # noqa: UP036  (saved models meet Pythons that the package does not)
    raise ImportError("this model needs Python 3.10 or newer; install one")
if Version(transformers.__version__).release < (4, 57):
    raise ImportError(
        f"this model needs transformers 4.57 or newer, not {transformers.__version__}; "
        'run `pip install --upgrade "transformers>=4.57"`'
    )

from .architecture import ProblemType, problem_type_of
from .configuration import ViTConfig, VitkitConfig  # noqa: F401
from .head import HEAD_PARTS  # noqa: F401
from .image_processing import VitkitImageProcessor
from .image_reading import read_image  # noqa: F401
from .network import Network, Trunk, initialise_part
from .pipelines import VitkitClassificationPipeline  # noqa: F401
from .positions import refit_positions  # noqa: F401
from .preprocessor import PROCESSOR_FILE
from .quantity import Quantity  # noqa: F401
from .repository import ADAPTER_CONFIG, expanded, files_in_the_way, read_json, require_room, ship_code
from .vit import has_hooks, pair, patch_grid
from .weights import Checkpoint, fit_state, wanted_config, with_distillation_token

_LUMA = 0.299, 0.587, 0.114  # Pillow's weights for grey
logger = logging.getLogger("vitkit")


@dataclass
class ViTEncoderOutput(BaseModelOutputWithPooling):
    """What a classifier gets from its encoder. After merging, `token_sizes` says how many patches each token holds."""

    token_sizes: Tensor | None = None
    block_summaries: Tensor | None = None  # for a summary head
    block_patches: Tensor | None = None  # for patch scorers or a patch head


@dataclass
class ViTClassifierOutput(ImageClassifierOutput):
    """For DeiT, `logits` is the mean of the two heads' logits, which follow; otherwise those are None."""

    cls_logits: Tensor | None = None
    distillation_logits: Tensor | None = None


class ViTPreTrainedModel(PreTrainedModel):
    """Loading that accounts for every tensor, and saving that leaves a whole repository."""

    config_class = ViTConfig
    post_init: Callable[[], None]  # These two are transformers' own; mypy would take them for tensors.
    num_parameters: Callable[[], int]
    base_model_prefix = "vit"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # Our loss is a mean, so Trainer must divide it by the accumulation steps.
    _supports_sdpa = True
    _no_split_modules: list[str] = ["Embeddings", "Block"]  # noqa: RUF012  (never changed in place)
    _image_processor: VitkitImageProcessor | None = None
    _lacks_processor = False  # The checkpoint did not say how its images are prepared.
    _size_before_crop: tuple[int, int] | None = None  # by the checkpoint's processor, if ours has dropped the crop
    was_given_new_head = False  # by `from_pretrained`, and so answers at random until it is trained

    @property
    def image_processor(self) -> VitkitImageProcessor:
        """The preprocessing that came with the weights, or a default for new ones. It is saved with the model."""
        if self._lacks_processor:
            raise OSError(
                f"{self.name_or_path} has no {PROCESSOR_FILE} that this code can read, so the size and normalisation "
                "of its images are unknown; save its image processor there, or set `model.image_processor`"
            )
        return self._image_processor or VitkitImageProcessor().fitted(self.config.image_size, self.config.num_channels)

    @image_processor.setter
    def image_processor(self, processor: VitkitImageProcessor) -> None:
        self._image_processor, self._lacks_processor = processor, False

    def _drop_centre_crop(self) -> None:
        processor = self._image_processor
        if processor is not None and processor.do_center_crop and not processor.pads:
            self._image_processor, self._size_before_crop = processor.whole(pads=False), processor.resized_size

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.encoder.embeddings

    def _init_weights(self, module: nn.Module) -> None:
        initialise_part(module, self.config.initializer_range)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Load a vitkit model, or a ViT, DeiT or DINOv2 saved by transformers or timm.

        The head keeps the rows of the labels that it knows. A wholly new one sees the whole of each image, unless
        `centre_crop=True`. Another `image_size` or `num_channels` adapts the embeddings; `bicubic_positions=True` does
        so as transformers would. Any other difference between checkpoint and config is an error. Pickled weights need
        `use_safetensors=False`. A PEFT adapter is applied, and with `merge_adapter=True` folded into the weights.
        """
        source = None if pretrained_model_name_or_path is None else expanded(pretrained_model_name_or_path)
        with_info = kwargs.pop("output_loading_info", False)
        merge_adapter = kwargs.pop("merge_adapter", False)
        centre_crop = kwargs.pop("centre_crop", False)
        bicubic_positions = kwargs.pop("bicubic_positions", False)
        allow_pickle = kwargs.pop("use_safetensors", None) is False
        variant = kwargs.pop("variant", None)
        given = kwargs.pop("config", None)
        checkpoint = None if source is None else Checkpoint.requested(source, kwargs)
        if source and checkpoint and checkpoint.has_config_other_than(source):
            given = None  # An Auto class has read the base model's config, and not the one beside the adapter.
        # A config would take "auto" for the name of a type.
        automatic = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if kwargs.get(name) == "auto"}
        config, kwargs = wanted_config(given, checkpoint, kwargs)
        kwargs |= automatic
        if checkpoint is None:
            saved, state = config, kwargs.pop("state_dict")
        else:
            saved, state = checkpoint.config(), checkpoint.weights(allow_pickle, variant)

        adapter = checkpoint.adapter if checkpoint else None
        if adapter is not None:  # It must meet the base model as that was when it was trained.
            centre_crop &= not adapter.adapted_class.endswith("Classification")
            centre_crop |= adapter.is_of_format_2 or adapter.holds(PROCESSOR_FILE)
            bicubic_positions |= adapter.is_of_format_2
        with torch.device("meta"):
            expected = cls(copy.deepcopy(config)).state_dict()
        state, new_head, kept_rows = fit_state(state, saved, config, expected, bicubic_positions)
        # Unless it is told not to, transformers 5 may download and run compiled kernels.
        kwargs = {"use_kernels": False, **kwargs, "adapter_kwargs": {}, "output_loading_info": True}
        model, info = super().from_pretrained(None, *args, config=config, state_dict=state, **kwargs)
        model.name_or_path = model.config.name_or_path = str(checkpoint.source) if checkpoint else ""
        untrained = set(new_head)
        if new_head:
            model.drop_plain_head()
        if checkpoint is not None:
            model._image_processor = checkpoint.processor_for(config, saved)
            model._lacks_processor = model._image_processor is None
            if new_head and not (kept_rows or centre_crop):
                model._drop_centre_crop()
        if adapter is not None:
            untrained -= adapter.apply(model, merge_adapter, allow_pickle, config.labels != saved.labels)

        model.was_given_new_head = bool(untrained)
        if with_info:
            return model, info | {"missing_keys": untrained}
        if untrained:
            which = f"{config.num_labels - kept_rows} of these" if kept_rows else "these"
            logger.warning(f"{source} has no head for {which} {config.num_labels} labels; train the new one before use")
        return model

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **kwargs: Any) -> None:
        """Save safetensors, config, preprocessing and code: all that the Auto classes need without vitkit."""
        folder = Path(expanded(save_directory))
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file; give a folder to save the model in")
        require_room(folder)
        if (folder / ADAPTER_CONFIG).exists() and not hasattr(self, "peft_config"):
            raise FileExistsError(
                f"{folder} holds {ADAPTER_CONFIG}, and loading would apply that adapter to these weights even if it is "
                "merged into them; save into another folder, or save the model first and the adapter after it"
            )
        push = kwargs.pop("push_to_hub", False)
        super().save_pretrained(folder, is_main_process=is_main_process, **kwargs)
        if not is_main_process:
            return
        self._complete(folder)
        for weights in folder.glob("*model*.safetensors"):  # safetensors lets only the owner read them.
            shutil.copymode(folder / "modeling.py", weights)
        if re.fullmatch(r"checkpoint-\d+", folder.name) and not files_in_the_way(folder.parent):
            # Mid-training, Trainer uploads the parent folder with only the checkpoint's weights and config added.
            self._complete(folder.parent, overwrite=False)
        if push:
            names = kwargs.keys() & {"private", "token", "commit_message", "create_pr"}
            self.push_to_hub(kwargs.get("repo_id", folder.name), **{name: kwargs[name] for name in names})

    def _complete(self, folder: Path, overwrite: bool = True) -> None:
        """Add what goes with the weights and the config."""
        ship_code(folder, overwrite)
        processor = folder / PROCESSOR_FILE
        if not self._lacks_processor:
            self.image_processor.save_with_model(folder)
        elif overwrite and processor.exists() and read_json(processor).get("saved_with_model"):
            processor.unlink()  # It was that of the weights that these have replaced.

    def _asked(self, name: str, value: bool | None) -> bool:
        return bool(getattr(self.config, name) if value is None else value)

    def _fit_pixels(self, pixels: Tensor, any_size: bool | None) -> Tensor:
        """Take what transformers' fine-tuning scripts send: always RGB, and at the processor's size before its crop.

        As in transformers, the strip that no whole patch covers is then left out. Any other misfit stays an error.
        """
        if pixels.ndim != 4:
            return pixels
        if self.config.num_channels == 1 and pixels.shape[1] == 3 and pixels.is_floating_point():
            pixels = (pixels * pixels.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
        height, width = pixels.shape[2:]
        patch_h, patch_w = pair(self.config.patch_size)
        has_strip = height % patch_h or width % patch_w
        before_crop = self.image_processor.resized_size if has_strip and not self._lacks_processor else None
        if has_strip and (any_size or (height, width) in (before_crop, self._size_before_crop)):
            return pixels[:, :, : height - height % patch_h, : width - width % patch_w]
        return pixels


class VitkitModel(Trunk, ViTPreTrainedModel):
    """The encoder without a head. `pooler_output` is the class token (or what else the config pools)."""

    config: ViTConfig

    def __init__(self, config: ViTConfig, add_pooling_layer: bool = True) -> None:
        config.check()
        super().__init__(config, config=config)
        self.add_pooling_layer = add_pooling_layer
        if config.pooling == "attention":  # Before accelerate 1.16, FSDP refuses a name that the model lacks.
            self._no_split_modules = [*self._no_split_modules, "AttentionPool"]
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
            with_patches=for_heads and self.config.reads_patches,
            noise=drop_path_noise,
            with_states=self._asked("output_hidden_states", output_hidden_states),
            with_weights=self._asked("output_attentions", output_attentions),
        )
        tokens = self.final_tokens(encoding.tokens)
        pooled = None
        if self.add_pooling_layer and (not for_heads or has_hooks(self)):  # The heads pool for themselves.
            pooled = self.pool_tokens(tokens, encoding.sizes)[:, 0, : self.config.hidden_size]
        fields: dict[str, Any] = {
            "last_hidden_state": tokens,
            "pooler_output": pooled,
            "hidden_states": encoding.hidden_states,
            "attentions": encoding.attentions,
        }
        if for_heads:
            of_blocks = {"block_summaries": encoding.summaries, "block_patches": encoding.patches}
            return ViTEncoderOutput(**fields, token_sizes=encoding.sizes, **of_blocks)
        output = BaseModelOutputWithPooling(**fields)
        return output if self._asked("return_dict", return_dict) else output.to_tuple()


ViTModel = VitkitModel


class VitkitForImageClassification(Network, ViTPreTrainedModel):
    """ViTModel with a head, or with DeiT's two when `config.use_distillation_token` is set."""

    config: ViTConfig
    vit: ViTModel
    image_processor: VitkitImageProcessor

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config, ViTModel(config), config=config)
        self.num_labels = config.num_labels
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name, None) if name == "classifier" and value is not None else None
        # An adapter wraps the head, and later unwraps it.
        if old is not None and old not in value.modules() and value not in old.modules():
            self._make_room_for(value)
        super().__setattr__(name, value)

    def _make_room_for(self, head: nn.Module) -> None:
        """Give a head of the user's own the features that it is made for, and keep the config true to it."""
        config, layers = self.config, [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
        if layers and config.reads_blocks and layers[0].in_features == config.pooled_size:
            config.use_distillation_head &= not config.use_distillation_token
            self.drop_summary_head()
        if layers and layers[-1].out_features != config.num_labels:
            self.num_labels = config.num_labels = layers[-1].out_features
        config.measured = config.operating_points = None
        self.drop_plain_head()

    def add_distillation_head(self) -> None:
        """Become a DeiT in place: the new token and head start as copies of the class token and head."""
        if not self.config.use_cls_token:
            raise ValueError("this model has no class token, so it cannot take a distillation token; choose another")
        self.drop_summary_head()
        if not self.config.use_distillation_token:
            embeddings = self.vit.encoder.embeddings
            embeddings.tokens = nn.Parameter(with_distillation_token(embeddings.tokens.detach()))
            embeddings.positions = nn.Parameter(with_distillation_token(embeddings.positions.detach()))
        self.distillation_classifier = self.distillation_classifier or copy.deepcopy(self.classifier)
        self.config.use_distillation_token = self.config.use_distillation_head = True

    def decide_task(self, labels: Tensor) -> ProblemType:
        """The config's task. If that is open, the first labels that are not single ones settle it, for pipelines."""
        if self.config.problem_type is None:
            task = task_of_labels(labels, self.config.num_labels)
            if task is not ProblemType.SINGLE_LABEL:
                self.config.problem_type = task.value
        return problem_type_of(self.config)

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
        outputs = self.answer(features, encoding.block_summaries, encoding.block_patches)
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


def _of_config(name: str) -> Any:
    return property(lambda self: getattr(self.config, name), lambda self, value: setattr(self.config, name, value))


class VitkitBackbone(ViTModel):
    """Normalised (batch, width, rows, columns) feature maps of the stages in `config.out_indices`.

    A map needs every patch, so token merging does not apply here.
    """

    has_attentions = True
    out_features = _of_config("out_features")
    out_indices = _of_config("out_indices")

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.stage_names = config.stage_names
        self.num_features = [config.hidden_size] * len(config.stage_names)
        self.out_feature_channels = dict(zip(self.stage_names, self.num_features, strict=True))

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


ViTForImageClassification = VitkitForImageClassification
ViTBackbone = VitkitBackbone


def task_loss(logits: Tensor, labels: Tensor, task: ProblemType) -> Tensor:
    """The mean loss for class ids, soft labels, multi-hot rows or regression targets."""
    logits, labels = logits.float(), labels.to(logits.device)
    if task is ProblemType.SINGLE_LABEL and labels.shape != logits.shape:
        if labels.numel() != logits.shape[0] or labels.is_floating_point():
            raise ValueError(
                f"labels must be integer class ids of shape ({logits.shape[0]},) or probabilities of shape "
                f"{tuple(logits.shape)}, not {labels.dtype} of shape {tuple(labels.shape)}"
            )
        return F.cross_entropy(logits, labels.long().flatten())
    labels = labels.float()[:, None] if labels.ndim == 1 else labels.float()
    if labels.shape != logits.shape:
        raise ValueError(f"{task.value} needs labels of shape {tuple(logits.shape)}, not {tuple(labels.shape)}")
    if task is ProblemType.REGRESSION:
        return F.mse_loss(logits, labels)
    if task is ProblemType.MULTI_LABEL:
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels)


def task_of_labels(labels: Tensor, outputs: int) -> ProblemType:
    """Class ids and float rows that sum to one are single labels; other rows are several."""
    if outputs == 1:
        return ProblemType.REGRESSION
    if labels.shape[1:] != (outputs,):
        return ProblemType.SINGLE_LABEL
    if not labels.is_floating_point():
        return ProblemType.MULTI_LABEL
    sums_to_one = ((labels.float().sum(-1) - 1).abs() < 0.02).all()
    if torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
        torch._assert_async(sums_to_one, "these labels do not sum to 1; set config.problem_type")
        return ProblemType.SINGLE_LABEL
    if sums_to_one:
        return ProblemType.SINGLE_LABEL
    if labels.min() < 0 or labels.max() > 1:
        raise ValueError("labels outside 0-1 are not classes; set config.problem_type='regression'")
    return ProblemType.MULTI_LABEL


def _refuse_other_inputs(inputs: dict[str, Any]) -> None:
    """PEFT's wrappers and transformers' callers pass other models' inputs, such as `bool_masked_pos`, as None."""
    for name, value in inputs.items():
        if value is not None:
            raise TypeError(f"this model has no use for the input {name}; leave it out")


# So that `from_config` works on a config that is already loaded.
AutoModel.register(ViTConfig, ViTModel, exist_ok=True)
AutoModelForImageClassification.register(ViTConfig, ViTForImageClassification, exist_ok=True)
AutoBackbone.register(ViTConfig, ViTBackbone, exist_ok=True)
