"""What the model classes share: loading that accounts for every tensor, and saving that leaves a whole repository."""

import copy
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .compatibility import for_state_dict
from .configuration import ViTConfig
from .framing import PROCESSOR_FILE
from .image_processing import VitkitImageProcessor
from .network import initialise_part
from .repository import (
    ADAPTER_CONFIG,
    expanded,
    files_in_the_way,
    keep_records_local,
    read_json,
    require_room,
    ship_code,
)
from .vit import pair
from .weights import Checkpoint, fit_state

_LUMA = 0.299, 0.587, 0.114  # Pillow's weights for grey
logger = logging.getLogger("vitkit")


class ViTPreTrainedModel(PreTrainedModel):
    config_class = ViTConfig
    post_init: Callable[[], None]  # These two are transformers' own; mypy would take them for tensors.
    num_parameters: Callable[[], int]
    base_model_prefix = "vit"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # Our loss is a mean, so Trainer must divide it by the accumulation steps.
    _supports_sdpa = True
    _no_split_modules: ClassVar[list[str]] = ["Embeddings", "Block", "AttentionPool"]
    _image_processor: VitkitImageProcessor | None = None
    _lacks_processor = False  # The checkpoint did not say how its images are prepared.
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

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.encoder.embeddings

    def _init_weights(self, module: nn.Module) -> None:
        initialise_part(module, self.config.initializer_range)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Load a vitkit model, or a ViT, DeiT or DINOv2 saved by transformers or timm.

        Other labels give a new head; another `image_size` or `num_channels` adapts the embeddings. Any other
        difference between checkpoint and config is an error. Pickled weights need `use_safetensors=False`.
        A PEFT adapter is applied, and with `merge_adapter=True` folded into the weights.
        """
        source = None if pretrained_model_name_or_path is None else expanded(pretrained_model_name_or_path)
        with_info = kwargs.pop("output_loading_info", False)
        merge_adapter = kwargs.pop("merge_adapter", False)
        allow_pickle = kwargs.pop("use_safetensors", None) is False
        variant = kwargs.pop("variant", None)
        given = kwargs.pop("config", None)
        checkpoint = None if source is None else Checkpoint.requested(source, kwargs)
        if source and checkpoint and checkpoint.has_config_other_than(source):
            given = None  # An Auto class has read the base model's config, and not the one beside the adapter.
        # A config would take "auto" for the name of a type.
        automatic = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if kwargs.get(name) == "auto"}
        config, kwargs = _wanted_config(given, checkpoint, kwargs)
        kwargs |= automatic
        if checkpoint is None:
            saved, state = config, kwargs.pop("state_dict")
        else:
            saved, state = checkpoint.config(), checkpoint.weights(allow_pickle, variant)

        with torch.device("meta"):
            expected = cls(copy.deepcopy(config)).state_dict()
        state, new_head = fit_state(state, saved, config, expected)
        model, info = super().from_pretrained(
            None, *args, config=config, state_dict=state, output_loading_info=True, **for_state_dict(kwargs)
        )
        model.name_or_path = model.config.name_or_path = str(checkpoint.source) if checkpoint else ""
        untrained = set(new_head)
        if checkpoint is not None:
            model._image_processor = checkpoint.processor_for(config, saved)
            model._lacks_processor = model._image_processor is None
            if checkpoint.adapter is not None:
                untrained -= checkpoint.adapter.apply(model, merge_adapter, allow_pickle, config.labels != saved.labels)

        model.was_given_new_head = bool(untrained)
        if with_info:
            return model, info | {"missing_keys": untrained}
        if untrained:
            logger.warning(f"{source} has no head for these {config.num_labels} labels; train the new one before use")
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
        keep_records_local(folder)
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
        if has_strip and (any_size or (height, width) == before_crop):
            return pixels[:, :, : height - height % patch_h, : width - width % patch_w]
        return pixels


def _wanted_config(
    given: Any, checkpoint: Checkpoint | None, options: dict[str, Any]
) -> tuple[ViTConfig, dict[str, Any]]:
    """The config that `from_pretrained` is asked for, and the options that are not part of it."""
    if isinstance(given, ViTConfig):
        return given, options
    if getattr(given, "model_type", None) == ViTConfig.model_type:  # Each saved model has its own copy of the class.
        config = ViTConfig.from_dict(given.to_dict(), attn_implementation=given._attn_implementation)
        return config, options
    if isinstance(given, str | Path):
        return ViTConfig.from_pretrained(given, return_unused_kwargs=True, **options)
    if given is None and checkpoint is not None:
        return checkpoint.changed_config(options)
    raise TypeError("`config` must be vitkit's ViTConfig; load one with ViTConfig.from_pretrained")
