"""Any image classifier as a teacher: at its own size and normalisation, answering in the student's classes."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, PreTrainedModel

from ..checkpoint import Checkpoint
from ..data.splits import Split
from ..evaluation.metrics import is_right
from ..formats import importing, timm_format
from ..formats.registration import ViTForImageClassification
from ..image_processing import VitkitImageProcessor
from ..repository import has_weights
from ..text import clean_label
from .heads import encode, fit_head

_MOST_IMAGES = 20_000  # for fitting a head
logger = logging.getLogger("vitkit")
Labelled = tuple[Split, np.ndarray]


class Teacher:
    """Wraps a network that takes normalised pixels and returns logits.

    `processor` gives its size and normalisation, and `classes` the names of its outputs. Models of transformers, timm
    and vitkit bring their own. A bare module without them takes the student's.
    """

    def __init__(
        self, network: nn.Module, processor: VitkitImageProcessor | None = None, classes: list[str] | None = None
    ) -> None:
        self.network, self.processor, self.classes = network, processor or _own_processor(network), classes
        if classes is None and isinstance(network, PreTrainedModel):
            self.classes = [network.config.id2label[i] for i in range(network.config.num_labels)]
        elif classes is None:
            self.classes = getattr(network, "pretrained_cfg", {}).get("label_names")
        self.columns: list[int] | slice = slice(None)
        self.head: nn.Linear | None = None
        self.accuracy: float | None = None

    @classmethod
    def load(cls, source: str | Path, allow_pickle: bool = False) -> "Teacher":
        """From a Hub id or folder. The repository's own code is never run."""
        checkpoint = Checkpoint.find(source)
        settings, processor = checkpoint.settings(), checkpoint.processor()
        if processor is None and settings.get("model_type") != "vitkit":
            raise ValueError(f"the teacher {source} has no preprocessor_config.json; save its image processor there")
        safe = has_weights(checkpoint.source)
        if not (safe or allow_pickle):
            raise ValueError(f"the teacher {source} has no safetensors; if you trust its pickle, pass --allow-pickle")
        options = {"output_loading_info": True, "use_safetensors": safe, "dtype": torch.float32}
        try:
            network, info = ViTForImageClassification.from_pretrained(source, **options)
        except importing.UnsupportedModel:
            if "architecture" in settings:
                network = timm_format.load_with_timm(source)
                return cls(network, processor, list(timm_format.read_labels(settings, network.num_classes).values()))
            network, info = AutoModelForImageClassification.from_pretrained(source, trust_remote_code=False, **options)
        if lost := [key for key in info["missing_keys"] if "classifier" not in key and "num_batches" not in key]:
            raise ValueError(f"the teacher {source} lacks the tensor {lost[0]}; restore or download it again")
        headless = any("classifier" in key for key in info["missing_keys"])
        return cls(network, processor, [] if headless else None)

    def prepare(
        self,
        student: VitkitImageProcessor,
        classes: list[str],
        device: torch.device,
        train: Labelled | None,
        held_out: Labelled | None,
    ) -> None:
        """Match classes by name, or else fit a head to the data; then report the accuracy."""
        self.student, self.head, self.columns = student, None, slice(None)
        self.own = own = self.processor or student
        self.network.to(device).eval()
        self.dtype = next((p.dtype for p in self.network.parameters() if p.is_floating_point()), torch.float32)
        names, wanted = [clean_label(name) for name in self.classes or ()], [clean_label(name) for name in classes]
        if self.classes is None:
            blank = torch.zeros(2, own.num_channels, *own.output_size, device=device)
            matched = self._logits(blank).shape[1] == len(wanted)
        elif matched := names == wanted or set(map(Counter(names).get, wanted)) == {1}:
            self.columns = slice(None) if names == wanted else [names.index(name) for name in wanted]

        if matched:
            logits = (
                held_out and encode(self._logits, held_out[0], own, device, "checking the teacher")[:, self.columns]
            )
        elif train is None:
            raise ValueError(
                "the teacher has other classes than the student, and a head for it needs the images themselves; "
                "give a dataset with an 'image' column, or a teacher with the student's class names"
            )
        else:
            logger.info("the teacher has other classes; fitting it a head on this data")
            known = np.flatnonzero(train[1].reshape(len(train[1]), -1)[:, 0] >= 0)
            chosen = np.sort(np.random.default_rng(0).permutation(known)[:_MOST_IMAGES])
            fitting = encode(self._features, train[0].select(chosen), own, device, "teacher features"), train[1][chosen]
            checking = held_out and (
                encode(self._features, held_out[0], own, device, "checking the teacher"),
                held_out[1],
            )
            head = fit_head(fitting, checking or fitting, len(classes)).requires_grad_(False)
            logits, self.head = checking and head(checking[0]), head.to(device)
        if held_out and logits is not None:
            self.accuracy = float(is_right(logits, torch.from_numpy(held_out[1])).float().mean())
            logger.log(
                logging.INFO if logger.handlers else logging.WARNING,
                f"teacher's validation accuracy: {self.accuracy:.1%}",
            )

    @torch.no_grad()
    def __call__(self, pixel_values: Tensor) -> Tensor:
        """Logits in the student's classes, for the very pixels that the student gets."""
        x, own = pixel_values, self.own
        if own.settings() != self.student.settings():
            x = self.student.unstandardize(x)
            if x.shape[1] != own.num_channels:
                x = x.mean(1, keepdim=True).expand(-1, own.num_channels, -1, -1)
            if x.shape[2:] != own.output_size:
                x = F.interpolate(x, own.output_size, mode="bicubic", antialias=True)
            x = own.standardize(x)
        return (self._logits(x)[:, self.columns] if self.head is None else self.head(self._features(x))).float()

    @torch.no_grad()
    def _logits(self, x: Tensor) -> Tensor:
        output = self.network.eval()(x.to(self.dtype))
        return (output if isinstance(output, Tensor) else output[0]).float()

    def _features(self, x: Tensor) -> Tensor:
        """What the network's last linear layer reads, or its output if it does not end in one."""
        seen: dict[str, Tensor] = {}
        layers = [module for module in self.network.modules() if isinstance(module, nn.Linear)]
        hooks = [layer.register_forward_hook(lambda _, args, out: seen.update(x=args[0], y=out)) for layer in layers]
        try:
            logits = self._logits(x)
        finally:
            for hook in hooks:
                hook.remove()
        return seen["x"].float() if seen and seen["y"].shape == logits.shape else logits.flatten(1)


def _own_processor(network: Any) -> VitkitImageProcessor | None:
    if isinstance(processor := getattr(network, "image_processor", None), VitkitImageProcessor):
        return processor
    if stated := getattr(getattr(network, "timm_model", network), "pretrained_cfg", None):
        processor = VitkitImageProcessor.from_dict(importing.convert_preprocessing({}, {"pretrained_cfg": stated}))
        return processor.fitted(getattr(getattr(network, "patch_embed", None), "img_size", None))
    if not isinstance(network, PreTrainedModel):
        return None
    if network.name_or_path and (processor := VitkitImageProcessor.of_checkpoint(network.name_or_path)):
        return processor
    logger.warning("the teacher states no preprocessing; assuming pixels in -1 to 1 (wrap it in a Teacher to say)")
    config = network.config
    return VitkitImageProcessor().fitted(getattr(config, "image_size", None), getattr(config, "num_channels", None))
