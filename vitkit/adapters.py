"""PEFT adapters: find the one that a folder or repository holds, and apply it with every tensor accounted for."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .loading import HEADS, require_same_tensors
from .repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    State,
    find_file,
    has_weights,
    hub_options,
    read_json,
    read_tensors,
)


@dataclass(frozen=True)
class Adapter:
    source: str | Path
    hub: dict[str, Any]  # `hub_options` for the source
    config_file: Path

    @classmethod
    def find(cls, source: str | Path, **hub: Any) -> "Adapter | None":
        config_file = find_file(source, ADAPTER_CONFIG, **hub)
        return cls(source, hub, config_file) if config_file else None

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
        if other_labels and not _head_fits(state, model.state_dict()):
            state = {key: value for key, value in state.items() if not key.startswith(HEADS)}
            config.modules_to_save = [name for name in config.modules_to_save or () if "classifier" not in name]

        if merge:
            wrapper = peft.get_peft_model(model, config)
        else:
            model.add_adapter(config)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        cure = "Restore it, or pass the id2label and other options that it was trained with"
        require_same_tensors(state, expected, f"the adapter {self.source} does not fit its model", cure)
        peft.set_peft_model_state_dict(model, state)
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
            if not name.startswith(HEADS):
                state[f"vit.{name}" if has_head else name] = value
            elif has_head:
                state[name] = value
        return state


def _head_fits(adapter: State, model: State) -> bool:
    return all(value.shape == model[key].shape for key, value in adapter.items() if key in model)
