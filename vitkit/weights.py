"""Find a checkpoint and any PEFT adapter, fit their tensors to the model that was asked for, and account for each."""

import importlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .architecture import split_heads
from .configuration import ViTConfig
from .head import FEATURE_PARTS, HEAD_PARTS, migrate_heads
from .image_processing import VitkitImageProcessor
from .positions import refit_positions
from .preprocessor import PROCESSOR_FILE
from .repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB_OPTIONS,
    NeedsVitkit,
    State,
    converters_for,
    find_file,
    has_weights,
    hub_options,
    read_config,
    read_json,
    read_tensors,
    read_weights,
)
from .vit import pair, patch_grid, resize_positions

_EMBEDDINGS = "encoder.embeddings."


@dataclass(frozen=True)
class Checkpoint:
    source: str | Path  # the folder or Hub id with the weights
    hub: dict[str, Any]  # its `hub_options`
    adapter: "Adapter | None" = None

    @classmethod
    def find(cls, source: str | Path, **hub: Any) -> "Checkpoint":
        """`source` may hold a model, an adapter, or both."""
        adapter = Adapter.find(source, **hub)
        return cls(source, hub) if adapter is None else cls(*adapter.base(), adapter)

    @classmethod
    def requested(cls, source: str | Path, options: dict[str, Any]) -> "Checkpoint":
        """The one that the arguments of `from_pretrained` ask for."""
        passed_on = options.get("adapter_kwargs") or {}  # The Auto classes swap an adapter's name for its base's.
        adapter_source = passed_on.get("_adapter_model_path")
        if adapter_source is None:
            return cls.find(source, **hub_options(options))
        revision = passed_on.get("revision", options.get("revision"))
        checkpoint = cls.find(adapter_source, **hub_options(options | {"revision": revision}))
        if checkpoint.adapter is None:
            raise OSError(f"the adapter {adapter_source} is out of reach; check the connection and the cache")
        return checkpoint

    def has_config_other_than(self, source: str | Path) -> bool:
        """Whether an adapter that lies elsewhere than `source` has a config.json beside it."""
        adapter = self.adapter
        if adapter is None or str(adapter.source) == str(source):
            return False
        return adapter.holds("config.json")

    def config(self) -> ViTConfig:
        """The config that the weights were saved with."""
        config: ViTConfig = ViTConfig.from_pretrained(self.source, **self.hub)
        config.name_or_path = self.source
        return config

    def changed_config(self, options: dict[str, Any]) -> tuple[ViTConfig, dict[str, Any]]:
        """The config with those of the options that belong to it, and the other options."""
        source, hub = self._holder("config.json")
        options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
        return ViTConfig.from_pretrained(source, return_unused_kwargs=True, **options, **hub)

    def weights(self, allow_pickle: bool, variant: str | None) -> State:
        settings = read_config(self.source, **self.hub)
        if settings.get("model_type") == ViTConfig.model_type:
            return read_weights(self.source, allow_pickle, variant, **self.hub)
        converters = converters_for(self.source)
        state = converters.read_needed_weights(self.source, allow_pickle, variant, **self.hub)
        return converters.convert_weights(state, settings, self.source)

    def processor(self) -> VitkitImageProcessor | None:
        source, hub = self._holder(PROCESSOR_FILE)
        return VitkitImageProcessor.of_checkpoint(source, **hub)

    def processor_for(self, wanted: ViTConfig, saved: ViTConfig) -> VitkitImageProcessor | None:
        """The preprocessing, if there is one that this code can read. It follows any change of size or channels."""
        try:
            processor = self.processor()
        except NeedsVitkit:
            return None
        if processor is None:
            return None
        resized = pair(wanted.image_size) != pair(saved.image_size)
        return processor.fitted(wanted.image_size if resized else None, wanted.num_channels)

    def _holder(self, name: str) -> tuple[str | Path, dict[str, Any]]:
        """A file saved beside an adapter, such as a config with its labels, comes before its base model's."""
        if self.adapter and self.adapter.holds(name):
            return self.adapter.source, self.adapter.hub
        return self.source, self.hub


@dataclass(frozen=True)
class Adapter:
    source: str | Path
    hub: dict[str, Any]  # `hub_options` for the source
    config_file: Path

    @classmethod
    def find(cls, source: str | Path, **hub: Any) -> "Adapter | None":
        config_file = find_file(source, ADAPTER_CONFIG, **hub)
        return cls(source, hub, config_file) if config_file else None

    def holds(self, name: str) -> bool:
        return find_file(self.source, name, **self.hub) is not None

    @property
    def adapted_class(self) -> str:
        """Its name, if PEFT noted that."""
        return str((read_json(self.config_file).get("auto_mapping") or {}).get("base_model_class", ""))

    @property
    def is_of_format_2(self) -> bool:
        """Whether it was trained before the classes had names of their own, and configs the option `plain_head`."""
        has_later_config = self.holds("config.json") and "plain_head" in read_config(self.source, **self.hub)
        return not (self.adapted_class.startswith("Vitkit") or has_later_config)

    def base(self) -> tuple[str | Path, dict[str, Any]]:
        """The model to adapt, and its `hub_options`: the one saved beside the adapter, or else the one it names."""
        if has_weights(self.source, **self.hub):
            return self.source, self.hub
        stated = read_json(self.config_file)
        if not stated.get("base_model_name_or_path"):
            raise ValueError(f"{self.config_file} names no model; set base_model_name_or_path, or save one beside it")
        base_hub = hub_options(self.hub | {"revision": stated.get("revision"), "subfolder": None})
        return stated["base_model_name_or_path"], base_hub

    def apply(self, model: Any, merge: bool, allow_pickle: bool, other_labels: bool) -> set[str]:
        """Adapt the model in place, and return the names of the tensors that came from the adapter.

        With `other_labels` the caller asked for labels of their own, so a head of another size is left out.
        """
        try:
            peft = importlib.import_module("peft")
        except ImportError:
            raise ImportError(f"{self.source} holds a PEFT adapter; run `pip install peft` to load it") from None
        config = peft.PeftConfig.from_pretrained(str(self.config_file.parent))
        config.task_type = None  # It chooses a wrapper for text models, and has no bearing on the tensors.
        state = self._tensors_for(model, allow_pickle)
        if model.base_model is not model and model.config.summary_head:
            state = _migrated_to_summary_head(state, model, config)
        if other_labels and not _head_fits(state, model.state_dict()):
            state = {key: value for key, value in state.items() if not key.startswith(HEAD_PARTS)}
            config.modules_to_save = [name for name in config.modules_to_save or () if "classifier" not in name]

        if merge:
            wrapper = peft.get_peft_model(model, config)
        else:
            model.add_adapter(config)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        cure = "Restore it, or pass the id2label and other options that it was trained with"
        _require_same_tensors(state, expected, f"the adapter {self.source} does not fit its model", cure)
        peft.set_peft_model_state_dict(model, dict(state))  # Before 0.21, it takes tensors out of the dict.
        if merge:
            wrapper.merge_and_unload().requires_grad_(True)
        model.eval()
        return set(state)

    def _tensors_for(self, model: Any, allow_pickle: bool) -> State:
        """Named as in `model`, which may have a head where the adapted one had none, or the reverse."""
        file = find_file(self.source, ADAPTER_WEIGHTS, **self.hub)
        if file is None and allow_pickle:
            file = find_file(self.source, "adapter_model.bin", **self.hub)
        if file is None:
            raise OSError(f"{self.source} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}; restore one or remove both")
        has_head, state = model.base_model is not model, {}
        for key, value in read_tensors(file).items():
            name = key.removeprefix("base_model.model.").removeprefix("vit.")
            if not name.startswith((*HEAD_PARTS, "summary_classifier.")):
                state[f"vit.{name}" if has_head else name] = value
            elif has_head:
                state[name] = value
        return state


def _migrated_to_summary_head(state: State, model: Any, config: Any) -> State:
    """An adapter of format 2 holds the plain head as `classifier`, and the summary head only if it named that too.

    Only the summary head's weights could learn, so only they are kept. PEFT's `config` is changed to match.
    """
    plain = state.get("classifier.weight")
    holds_plain = plain is not None and plain.shape[1] == model.config.pooled_size
    if not (holds_plain or "summary_classifier.weight" in state):
        return state
    migrate_heads(state)
    if "summary_scaler.gain" not in state:
        state = {key: value for key, value in state.items() if not key.startswith(HEAD_PARTS)}
    others = [name for name in config.modules_to_save or () if "classifier" not in name]
    config.modules_to_save = others + ["classifier"] * ("classifier.weight" in state)
    return {key: value for key, value in state.items() if not key.startswith(("summary_scaler.", "plain_head."))}


def _head_fits(adapter: State, model: State) -> bool:
    return all(value.shape == model[key].shape for key, value in adapter.items() if key in model)


def wanted_config(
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


def fit_state(
    state: State, saved: ViTConfig, wanted: ViTConfig, expected: State, bicubic_positions: bool
) -> tuple[State, list[str], int]:
    """Return a value for each of the `expected` keys, those keys that hold new weights, and how many labels do not."""
    state = dict(state)
    migrate_heads(state)
    head = {key: value for key, value in state.items() if key.startswith(HEAD_PARTS)}
    body = {key.removeprefix("vit."): value for key, value in state.items() if key not in head}
    _fit_embeddings(body, saved, wanted, bicubic_positions)
    prefix = "vit." if any(key.startswith("vit.") for key in expected) else ""
    fitted, new, rows = {prefix + key: value for key, value in body.items()}, [], {}
    if prefix:  # The wanted model has a head.
        had_head = bool(head) or any("Classification" in name for name in saved.architectures or ())
        rows = _known_rows(saved, wanted) if had_head else {}
        head = _of_wanted_kind(head, saved, wanted) if rows else {}
        if len(rows) < wanted.num_labels or wanted.labels != saved.labels:
            fresh = {
                key: _fresh(key, like.shape, wanted) for key, like in expected.items() if key.startswith(HEAD_PARTS)
            }
            head = _with_rows(head, rows, fresh) if rows else fresh
        if len(rows) < wanted.num_labels:
            new = [key for key in head if "classifier." in key and (_has_rows(key) or not rows)]
        fitted |= head

    cure = "Restore the checkpoint, or drop the options that change its architecture"
    _require_same_tensors(fitted, expected, f"the tensors of {saved.name_or_path} do not fit its config", cure)
    return fitted, new, len(rows)


def _require_same_tensors(found: State, expected: State, fault: str, cure: str) -> None:
    misshapen = [
        f"{key} is {tuple(value.shape)}, not {tuple(expected[key].shape)}"
        for key, value in found.items()
        if key in expected and value.shape != expected[key].shape
    ]
    differences = {
        "missing": sorted(expected.keys() - found.keys()),
        "unexpected": sorted(found.keys() - expected.keys()),
        "wrongly shaped": misshapen,
    }
    listed = [f"{len(keys)} {kind} ({', '.join(keys[:4])})" for kind, keys in differences.items() if keys]
    if listed:
        raise ValueError(f"{fault}: {'; '.join(listed)}. {cure}")


def with_distillation_token(rows: Tensor) -> Tensor:
    """Tokens or positions with a row for the distillation token, which starts as a copy of the class token's."""
    return torch.cat([rows[:, :1], rows], dim=1)


def _fit_embeddings(body: State, saved: ViTConfig, wanted: ViTConfig, bicubic_positions: bool) -> None:
    tokens, positions, projection = (_EMBEDDINGS + name for name in ("tokens", "positions", "projection.weight"))
    old, new = (patch_grid(config.image_size, config.patch_size) for config in (saved, wanted))
    if not {tokens, positions, projection} <= body.keys():
        return  # Reported with the other faults, as are positions that do not match their own config.
    if body[positions].shape[1] == saved.num_prefix_tokens + old[0] * old[1]:
        resample = resize_positions if bicubic_positions else refit_positions
        body[positions] = resample(body[positions], old, new, wanted.antialias_positions)
    if wanted.use_distillation_token and not saved.use_distillation_token:
        body |= {key: with_distillation_token(body[key]) for key in (tokens, positions)}
    if wanted.num_channels != saved.num_channels:
        # Either way, an image with the same picture in every channel gives the tokens that it gave before.
        weight, channels = body[projection], wanted.num_channels
        if channels > saved.num_channels:
            source = torch.arange(channels) % saved.num_channels
            body[projection] = weight[:, source] / source.bincount()[source, None, None]
        else:
            body[projection] = weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def _known_rows(saved: ViTConfig, wanted: ViTConfig) -> dict[int, int]:
    """For each wanted label that the saved head can answer, its row there."""
    if any(getattr(saved, name) != getattr(wanted, name) for name in ("pooling", "head_hidden_size", "patch_blocks")):
        return {}
    if saved.measured and not wanted.measured:
        return {}
    if saved.summary_head and not (wanted.summary_head or saved.keeps_plain_head):
        return {}
    if wanted.labels == saved.labels:
        return {row: row for row in range(wanted.num_labels)}
    counts = Counter(name for name in saved.labels if not name.startswith("LABEL_"))
    return {row: saved.label2id[name] for row, name in enumerate(wanted.labels) if counts[name] == 1}


def _of_wanted_kind(head: State, saved: ViTConfig, wanted: ViTConfig) -> State:
    """The saved head's tensors, with or without a summary head, a plain one beside it, and DeiT's second."""
    if wanted.summary_head:
        return {key: value for key, value in head.items() if wanted.keeps_plain_head or "plain_head." not in key}
    if head.keys() >= {"plain_head.weight", "plain_head.bias"}:
        head = split_heads(head["plain_head.weight"], head["plain_head.bias"], saved.pooled_size)
    if wanted.has_two_heads and not any(key.startswith("distillation_") for key in head) and not saved.has_two_heads:
        head = head | {f"distillation_{key}": value.clone() for key, value in head.items()}
    return head


def _fresh(key: str, shape: torch.Size, config: ViTConfig) -> Tensor:
    if key.endswith("weight"):
        return torch.zeros(shape).normal_(std=config.initializer_range)
    return torch.ones(shape) if key.endswith("gain") else torch.zeros(shape)


def _has_rows(key: str) -> bool:
    """Whether a head's tensor has one for each label."""
    return ".hidden." not in key and not key.startswith(FEATURE_PARTS)


def _with_rows(head: State, rows: dict[int, int], fresh: State) -> State:
    """The known rows in their new places, among `fresh` ones. A tensor that does not fit is left to be reported."""
    arranged = dict(head)
    for key, value in head.items():
        if _has_rows(key) and key in fresh and value.shape[1:] == fresh[key].shape[1:]:
            arranged[key] = fresh[key].to(value.dtype)
            arranged[key][list(rows)] = value[list(rows.values())]
    return arranged
