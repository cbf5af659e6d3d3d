"""ViTConfig and its validation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import transformers
from transformers.activations import ACT2FN

from .architecture import FITTED_OPTIONS, OPTIONS, PRECISION_KEY, Architecture, ids_by_label, require_whole
from .repository import converters_for, expanded, hub_options, read_config, require_room

BaseConfig: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig  # Renamed in 5.0.
_MOST_LABELS = 1_000_000
# All through one file: transformers imports a folder's code anew for each file that it enters by.
_AUTO_MAP = {
    "AutoConfig": "modeling.VitkitConfig",
    "AutoModel": "modeling.VitkitModel",
    "AutoModelForImageClassification": "modeling.VitkitForImageClassification",
    "AutoBackbone": "modeling.VitkitBackbone",
    "AutoImageProcessor": "modeling.VitkitImageProcessor",
}
# transformers' own classes would match none of our tensors, and answer from random ones. This entry names the file
# that they are to read. It is no such name, so they stop, and quote it.
_WEIGHTS_KEY = "transformers_weights"
_NOT_FOR_BUILT_IN_CLASSES = (
    "this is a vitkit model, which transformers' built-in classes cannot load; use "
    "AutoModelForImageClassification or AutoModel with trust_remote_code=True, or import the class from vitkit"
)


def loading_entries(architectures: list[str] | None) -> dict[str, Any]:
    """The part of config.json that tells transformers which code to run."""

    def pipeline(name: str, auto_class: str) -> dict[str, Any]:
        return {"impl": f"pipelines.{name}", "pt": [auto_class], "type": "image"}

    return {
        "architectures": architectures and [re.sub(r"^(vitkit\.)?ViT", "Vitkit", name) for name in architectures],
        "auto_map": dict(_AUTO_MAP),
        "custom_pipelines": {
            "image-classification": pipeline("VitkitClassificationPipeline", "AutoModelForImageClassification"),
            "image-feature-extraction": pipeline("VitkitFeaturePipeline", "AutoModel"),
        },
        _WEIGHTS_KEY: _NOT_FOR_BUILT_IN_CLASSES,
    }


class VitkitConfig(Architecture, BaseConfig):
    """The architecture of a ViT or DeiT. `Architecture` lists the options; the defaults are ViT-B/16."""

    model_type = "vitkit"
    # Keeps Trainer's predictions a single array of logits.
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cls_logits", "distillation_logits"]

    def __init__(self, **settings: Any) -> None:
        for name in OPTIONS:
            setattr(self, name, settings.pop(name, getattr(type(self), name)))
        if (settings.get("num_labels") or 0) > _MOST_LABELS:  # transformers would make up a name for each.
            raise ValueError(f"config option num_labels is past the limit of {_MOST_LABELS:,}; use fewer classes")
        out_features = settings.pop("out_features", None)
        out_indices = settings.pop("out_indices", None)
        # `vitkit optimize` notes its choice for one folder's weights; a model saved from here on may have others.
        settings.pop(PRECISION_KEY, None)
        output_attentions = settings.pop("output_attentions", False)  # transformers would refuse it beside sdpa.
        settings |= loading_entries(settings.get("architectures"))
        del settings[_WEIGHTS_KEY]
        super().__init__(**settings)
        self.output_attentions = output_attentions
        self.check()
        self.label2id = ids_by_label(self.id2label)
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
        super().check()
        if self.hidden_act not in ACT2FN:
            raise ValueError(
                f"config option hidden_act={self.hidden_act!r} is impossible; "
                "it must be one of transformers' activations, such as 'gelu'"
            )

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """transformers copies the code too, if the config came from a saved model's own."""
        folder = expanded(save_directory)
        require_room(Path(folder))
        super().save_pretrained(folder, *args, **kwargs)

    @classmethod
    def get_config_dict(cls, source: str | Path, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        source = expanded(source)
        settings = read_config(source, **hub_options(kwargs))
        if settings.get("model_type") != cls.model_type:
            settings = converters_for(source).convert_config(settings, source)
        _, unused = super().get_config_dict(source, **kwargs)  # Only transformers knows which arguments are its own.
        return settings, unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Apply overrides before validation, not after as transformers does, and keep the label maps in step."""
        require_whole(config_dict)
        label_options = {name: kwargs.pop(name, None) for name in ("num_labels", "id2label", "label2id")}
        settings = config_dict | _relabelled(config_dict, **label_options)
        if kwargs.keys() & {"out_features", "out_indices"}:
            settings |= {name: kwargs.pop(name, None) for name in ("out_features", "out_indices")}
        settings |= {name: kwargs.pop(name) for name in (*OPTIONS, "problem_type") if name in kwargs}
        return super().from_dict(settings, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict() | loading_entries(self.architectures)
        settings["label2id"] = ids_by_label(self.id2label)
        settings["out_indices"] = settings.pop("_out_indices", None)
        settings["out_features"] = self.out_features if settings["out_indices"] else None
        settings["format_version"] = self.least_format_version
        return settings

    def to_diff_dict(self) -> dict[str, Any]:
        # Spelled out even when they are the default, so that a later load can tell whether they were changed.
        return super().to_diff_dict() | {"id2label": self.id2label, "label2id": ids_by_label(self.id2label)}


ViTConfig = VitkitConfig  # modeling.py says why there are two names.


def _relabelled(
    settings: dict[str, Any], num_labels: int | None, id2label: dict[Any, str] | None, label2id: dict[str, Any] | None
) -> dict[str, Any]:
    """The settings that other labels change. The task was that of the old ones, so it is open again.

    A mostly new head is a plain one, since the summary head is solved for, and too wide to learn well from nothing.
    """
    if id2label is None and label2id is not None:
        id2label = {index: name for name, index in label2id.items()}
    if id2label is not None and num_labels not in (None, len(id2label)):
        raise ValueError(f"num_labels={num_labels} disagrees with the {len(id2label)} names in id2label; drop one")
    old = {int(index): name for index, name in (settings.get("id2label") or {}).items()}
    reopened: dict[str, Any] = dict.fromkeys(("problem_type", "measured", "operating_points"))
    plain = reopened | dict.fromkeys(FITTED_OPTIONS) | {"summary_head": False}
    if id2label is not None and {int(index): name for index, name in id2label.items()} != old:
        is_mostly_new = 2 * len(set(id2label.values()) - set(old.values())) > len(id2label)
        return {"id2label": id2label} | (plain if is_mostly_new or settings.get("patch_blocks") else reopened)
    if num_labels not in (None, len(old)):
        return {"id2label": None, "num_labels": num_labels} | plain
    return {}
