"""Open a model that vitkit saved, without importing transformers, which takes longer than everything else.

This takes only a whole, ordinary folder. Adapters, other libraries' formats and all faults are `opening.py`'s job.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..architecture import OPTIONS, PRECISION_KEY, Architecture, require_whole
from ..framing import PROCESSOR_FILE, Framing
from ..network import Heads, Trunk
from ..repository import ADAPTER_CONFIG, expanded, find_file, read_config, read_json, read_tensors
from ..support.ownership import INT8_GRAPH

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
}


class SavedArchitecture(Architecture):
    def __init__(self, settings: dict[str, Any]) -> None:
        require_whole(settings)
        vars(self).update({name: settings[name] for name in OPTIONS if name in settings})
        self.id2label = {int(index): name for index, name in settings["id2label"].items()}
        self.num_labels, self.problem_type = len(self.id2label), settings.get("problem_type")
        self.check()


class PlainClassifier(Heads):
    def __init__(self, config: Architecture, framing: Framing) -> None:
        super().__init__()
        self.config, self.image_processor = config, framing
        self.vit = Trunk()
        self.vit.config = config
        self.vit.build(_ACTIVATIONS[config.hidden_act])
        self.build_heads()


def read_plain(source: str | Path) -> tuple[Architecture, Framing] | None:
    folder = Path(expanded(source))
    has_files = all((folder / name).is_file() for name in ("config.json", PROCESSOR_FILE, "model.safetensors"))
    if not has_files or (folder / ADAPTER_CONFIG).exists():
        return None
    settings, processor = read_json(folder / "config.json"), read_json(folder / PROCESSOR_FILE)
    if (settings.get("model_type"), processor.get("image_processor_type")) != ("vitkit", "VitkitImageProcessor"):
        return None
    try:
        config, framing = SavedArchitecture(settings), Framing.of(processor)
        is_ordinary = config.hidden_act in _ACTIVATIONS and framing.num_channels == config.num_channels
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return (config, framing) if is_ordinary else None


def open_plain(source: str | Path) -> PlainClassifier | None:
    described = read_plain(source)
    if described is None:
        return None
    with torch.device("meta"):
        model = PlainClassifier(*described)
    state = read_tensors(Path(expanded(source), "model.safetensors"))
    if _kinds(state) != _kinds(model.state_dict()):
        return None
    model.load_state_dict(state, assign=True)
    model.vit.resize(model.image_processor.output_size)
    return model.requires_grad_(False).eval()


def _kinds(state: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}


def optimized_precision(source: str | Path) -> str:
    """What `vitkit optimize` chose, if it made this model."""
    if find_file(source, ADAPTER_CONFIG):  # An int8 graph knows nothing of an adapter.
        return "fp32"
    return str(read_config(source).get(PRECISION_KEY, "fp32"))


def int8_graph(source: str | Path) -> Path:
    graph = find_file(source, INT8_GRAPH) if optimized_precision(source) == "int8" else None  # Else of older weights.
    if graph is None:
        raise OSError(f"{source} has no int8 graph of its own; run `vitkit optimize`, or use fp32")
    return graph
