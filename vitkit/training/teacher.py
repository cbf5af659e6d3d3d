"""Any image classifier as a teacher: at its own size and normalisation, answering in the student's classes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, PreTrainedModel

from ..data.splits import Split, has_label
from ..evaluation.metrics import with_interval
from ..features.encoder import Encoder
from ..features.probing import answers_for
from ..formats import importing, timm_format
from ..formats.opening import open_model
from ..formats.registration import ViTForImageClassification
from ..heads.features import MOST_WHOLE_ROWS, join_each
from ..heads.ridge import Linear, Problem, solve_unscaled
from ..heads.tasks import SINGLE_LABEL, Classification
from ..image_processing import VitkitImageProcessor
from ..inference.engines import EngineOutputs
from ..inference.engines.function import FunctionEngine
from ..inference.streaming import outputs_for
from ..inference.training_set import TrainingSet
from ..repository import has_weights, read_config
from ..support.text import clean_label
from ..weights import Checkpoint
from .knowledge import Knowledge, Labelled

_MOST_IMAGES = 20_000  # for fitting a head
logger = logging.getLogger("vitkit")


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
        self.head: Linear | None = None
        self.accuracy: float | None = None
        self.answers: np.ndarray | None = None  # for a run's unlabelled images, which a search needs again and again
        self.has_learnt: np.ndarray | None = None  # the digests of its training images, if it can tell
        self.was_tuned = True  # or only its head has learnt from those
        self._stored: dict[int, np.ndarray] = {}  # `_features`, by digest

    @classmethod
    def load(cls, source: str | Path, allow_pickle: bool = False) -> "Teacher":
        """From a Hub id or folder. The repository's own code is never run."""
        try:
            model = open_model(source, as_transformers=True, head="optional", allow_pickle=allow_pickle)
        except importing.UnsupportedModel:
            return cls._of_other_architecture(source, allow_pickle)
        teacher, known = cls(model, classes=[] if model.was_given_new_head else None), TrainingSet.if_any(source)
        teacher.was_tuned = known is None or known.head_settings is None
        return teacher

    @classmethod
    def _of_other_architecture(cls, source: str | Path, allow_pickle: bool) -> "Teacher":
        """A convnet, say, which only its own library can build."""
        checkpoint = Checkpoint.find(source)
        settings, processor = read_config(checkpoint.source), checkpoint.processor()
        if processor is None:
            raise ValueError(f"the teacher {source} has no preprocessor_config.json; save its image processor there")
        safe = has_weights(checkpoint.source)
        if not (safe or allow_pickle):
            raise ValueError(f"the teacher {source} has no safetensors; if you trust its pickle, pass --allow-pickle")
        if "architecture" in settings:
            network = timm_format.load_with_timm(source)
            return cls(network, processor, list(timm_format.read_labels(settings, network.num_classes).values()))
        options = {"output_loading_info": True, "use_safetensors": safe, "dtype": torch.float32}
        network, info = AutoModelForImageClassification.from_pretrained(source, trust_remote_code=False, **options)
        lost = [key for key in info["missing_keys"] if "classifier" not in key and "num_batches" not in key]
        if lost:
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
        task: Classification = SINGLE_LABEL,
    ) -> None:
        """Match classes by name, or else fit a head to the data; then report the accuracy."""
        self.student, self.own = student, (self.processor or student).changed(bit_depth=student.bit_depth)
        if isinstance(self.network, ViTForImageClassification):
            self.network.image_processor = self.network.image_processor.changed(bit_depth=student.bit_depth)
        self.device = device
        self.network.to(device).eval()
        self.dtype = next((p.dtype for p in self.network.parameters() if p.is_floating_point()), torch.float32)
        columns = self._columns_for(classes)
        self.head, self.columns = None, columns or slice(None)
        if columns is None:
            logits = self._fit_head(train, held_out, len(classes), task)
        elif held_out is not None:
            logits = self._outputs(self._logits, held_out[0], "checking the teacher")[:, columns]
        if held_out is not None and logits is not None:
            self.accuracy = task.accuracy(logits, task.label_rows(held_out.targets, len(classes)))
            level = logging.INFO if logger.handlers else logging.WARNING  # So that a notebook shows it too.
            logger.log(level, f"teacher's validation accuracy: {with_interval(self.accuracy, len(logits))}")

    def knowledge_of(self, images: Split) -> Knowledge:
        """From before this run. Once it is prepared, a head that was made for it has taken the place of its own."""
        if self.has_learnt is None:
            return Knowledge.LASTING if self.head is None else Knowledge.NONE
        if not np.isin(np.asarray(images.digests), self.has_learnt).any():
            return Knowledge.NONE
        return Knowledge.LASTING if self.was_tuned else Knowledge.IN_HEAD

    def forget_head(self) -> None:
        """`prepare` then fits another, to the training images alone."""
        self.classes, self.has_learnt = [], np.empty(0, np.uint64)

    def without_each_fold(
        self, train: Split, fold_of: np.ndarray, unlabelled: Split, classes: Sequence[str], task: Classification
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each fold, and the `chances` of a head that has learnt from the other folds."""
        chosen = np.sort(train.even_order(seed=0)[:MOST_WHOLE_ROWS])
        read = self._cached_features if self.head is None else self._features_of
        features, others = read(train.select(chosen), "asking the teacher"), read(unlabelled, "asking the teacher")
        for fold in np.unique(fold_of).tolist():
            rows = np.flatnonzero(fold_of[chosen] != fold)
            head = _ridge_head(features[rows], task.labels(train.select(chosen[rows]), classes), task)
            yield fold, task.chances(head(others))

    def _columns_for(self, classes: list[str]) -> list[int] | slice | None:
        """Where the student's classes are among the network's outputs, if they all are."""
        if self.classes is None:
            blank = torch.zeros(2, self.own.num_channels, *self.own.output_size, device=self.device)
            return slice(None) if self._logits(blank).shape[1] == len(classes) else None
        names = [clean_label(name) for name in self.classes]
        wanted = [clean_label(name) for name in classes]
        if names == wanted:
            return slice(None)
        counts = Counter(names)
        return [names.index(name) for name in wanted] if all(counts[name] == 1 for name in wanted) else None

    def _fit_head(
        self, train: Labelled | None, held_out: Labelled | None, classes: int, task: Classification
    ) -> np.ndarray | None:
        """Returns the new head's logits on `held_out`."""
        if train is None:
            raise ValueError(
                "the teacher has other classes than the student, and a head for it needs the images themselves; "
                "give a dataset with an 'image' column, or a teacher with the student's class names"
            )
        logger.info("the teacher has other classes; fitting it a head on this data")
        split, targets = train
        labelled = np.flatnonzero(has_label(targets))
        most = MOST_WHOLE_ROWS if getattr(self.network, "summary_scaler", None) else _MOST_IMAGES
        chosen = np.sort(np.random.default_rng(0).permutation(labelled)[:most])
        features = self._features_of(split.select(chosen), "teacher features")
        self.head = _ridge_head(features, task.label_rows(targets[chosen], classes), task)
        if held_out is None:
            return None
        return self.head(self._outputs(self._features, held_out.split, "checking the teacher"))

    def chances(self, split: Split, task: Classification) -> np.ndarray:
        """For each image as the teacher's own processor frames it, in the student's classes."""
        title = "asking the teacher"
        if self.head is not None:
            logits = self.head(self._features_of(split, title))
        elif isinstance(self.network, ViTForImageClassification):
            model = self.network.cpu()
            logits = answers_for(model, Encoder(model, self.device), split, title).logits[:, self.columns]
        else:
            logits = self._outputs(self._answer, split, title)
        return task.chances(logits)

    def _cached_features(self, split: Split, title: str) -> np.ndarray:
        """What a vitkit model's own head reads, but for any patch scores."""
        assert isinstance(self.network, ViTForImageClassification)
        read, batches = self.network.summed_up, Encoder(self.network, self.device).batches(split, title=title)
        features = (read(*map(torch.from_numpy, each.arrays)) for each in batches)
        return join_each(((each.numpy(),) for each in features), len(split))[0]

    def _without_scores(self, features: Tensor) -> Tensor:
        """A patch scorer has learnt the labels, which a head that is fitted anew must not see."""
        network: Any = self.network
        return features[:, : network.config.summary_width] if getattr(network, "patch_scorer", None) else features

    def _features_of(self, split: Split, title: str) -> np.ndarray:
        """No image that has a digest is encoded twice."""
        if split.digests is None:
            return self._outputs(self._features, split, title)
        digests = split.digests.tolist()
        if new := [index for index, digest in enumerate(digests) if digest not in self._stored]:
            features = self._outputs(self._features, split.select(new), title)
            self._stored |= zip((digests[index] for index in new), features, strict=True)
        return np.stack([self._stored[digest] for digest in digests])

    def _outputs(self, function: Callable[[Tensor], Tensor], split: Split, title: str) -> np.ndarray:
        engine = FunctionEngine(lambda pixels: EngineOutputs.of_tensors(logits=function(pixels)), self.own, self.device)
        return outputs_for(split, engine, self.own, title).logits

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
        return self._answer(x)

    def _answer(self, x: Tensor) -> Tensor:
        if self.head is None:
            return self._logits(x)[:, self.columns]
        weight, bias = (torch.from_numpy(each).to(self.device) for each in self.head)
        return F.linear(self._features(x), weight, bias).float()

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
        return (
            self._without_scores(seen["x"].float()) if seen and seen["y"].shape == logits.shape else logits.flatten(1)
        )


def _ridge_head(features: np.ndarray, labels: Any, task: Classification) -> Linear:
    return solve_unscaled(features, Problem.of(task, labels)).linear


def _own_processor(network: Any) -> VitkitImageProcessor | None:
    processor = getattr(network, "image_processor", None)
    if type(processor).__name__ == VitkitImageProcessor.__name__:  # A saved model has its own copy of the class.
        return VitkitImageProcessor.from_dict(processor.to_dict())  # type: ignore[union-attr]
    stated = getattr(getattr(network, "timm_model", network), "pretrained_cfg", None)
    if stated:
        settings = importing.convert_preprocessing({}, {"pretrained_cfg": stated})
        size = getattr(getattr(network, "patch_embed", None), "img_size", None)
        return VitkitImageProcessor.from_dict(settings).fitted(size)
    if not isinstance(network, PreTrainedModel):
        return None
    processor = VitkitImageProcessor.of_checkpoint(network.name_or_path) if network.name_or_path else None
    if processor is None:
        raise ValueError(
            "the teacher states no preprocessing; pass Teacher(module, VitkitImageProcessor(...)) to say it"
        )
    return processor
