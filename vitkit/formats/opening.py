"""The one way to open a model. None of a repository's own code is run.

transformers takes longer to import than everything else, so a whole, ordinary folder of vitkit's opens without it.
Its settings are read without torch too.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ..architecture import OPTIONS, PRECISION_KEY, Architecture, ids_by_label, require_whole
from ..preprocessor import PROCESSOR_FILE, PROCESSOR_TYPE, Preprocessor
from ..repository import ADAPTER_CONFIG, State, expanded, find_file, read_config, read_json, read_tensors
from ..support.outputs import write_json
from ..support.ownership import INT8_GRAPH

if TYPE_CHECKING:
    from ..modeling import ViTForImageClassification
    from ..network import Network

HeadRule = Literal["required", "optional", "unused"]
_PLAIN_ACTIVATIONS = "gelu", "gelu_pytorch_tanh", "silu"  # The network takes any other from transformers.


@overload
def open_model(source: str | Path, *, head: HeadRule = ...) -> "Network": ...


@overload
def open_model(
    source: str | Path,
    *,
    as_transformers: Literal[True],
    head: HeadRule = ...,
    allow_pickle: bool = ...,
    **changes: Any,
) -> "ViTForImageClassification": ...


def open_model(
    source: str | Path,
    *,
    as_transformers: bool = False,
    head: HeadRule = "required",
    allow_pickle: bool = False,
    **changes: Any,
) -> "Network":
    """A folder or Hub id of any format that we read: frozen, in fp32, at its processor's size, any adapter merged.

    A checkpoint that does not state its preprocessing is refused. So is one with no head, since a new head answers at
    random, unless the head is "optional" (see `was_given_new_head`) or "unused" (only `pooled` then means anything).
    `as_transformers` is for a model that is to be trained or saved, and `changes` are options of its config.
    """
    model = None if as_transformers else _open_plain(source)
    if model is None:
        model = _open_any(source, head, allow_pickle, changes)
    if head == "unused":
        model.drop_summary_head()
    model.vit.resize(model.image_processor.output_size)
    return model.requires_grad_(False).eval()


def _open_any(source: str | Path, head: HeadRule, allow_pickle: bool, changes: dict[str, Any]) -> "Network":
    import torch

    from .registration import ViTForImageClassification

    if head == "unused":  # Under other labels, not even an adapter's head has to fit.
        changes = changes | {"id2label": {0: "unused"}}
    options = {"dtype": torch.float32, "use_safetensors": not allow_pickle, "merge_adapter": True, "centre_crop": True}
    model, _ = ViTForImageClassification.from_pretrained(source, output_loading_info=True, **options, **changes)
    if head == "required" and model.was_given_new_head:
        raise ValueError(f"{source} has no classification head; give it one with `vitkit train DATA --model {source}`")
    # A size that is asked for may be the config's and not the processor's: DINOv2 has positions for 518 px.
    model.image_processor = model.image_processor.fitted(changes.get("image_size"))
    return model


def _open_plain(source: str | Path) -> "Network | None":
    """None leaves the folder, and the naming of its faults, to transformers' class."""
    import torch

    from ..head import migrate_heads
    from ..network import Network

    described = read_plain(source)
    if described is None:
        return None
    architecture, processor = described
    with torch.device("meta"):
        model = Network(architecture)
    state = read_tensors(Path(expanded(source), "model.safetensors"))
    migrate_heads(state)
    if _shapes(state) != _shapes(model.state_dict()):
        return None
    model.load_state_dict({name: tensor.float() for name, tensor in state.items()}, assign=True)
    model.image_processor = processor
    return model


def _shapes(state: State) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in state.items()}


def read_architecture(source: str | Path) -> Architecture:
    """That of any model that `open_model` takes, without reading the weights."""
    if described := read_plain(source):
        return described[0]
    from ..weights import Checkpoint
    from . import registration  # noqa: F401  (hands over the converters)

    return Checkpoint.find(expanded(source)).changed_config({})[0]


def read_processor(source: str | Path) -> Preprocessor:
    if described := read_plain(source):
        return described[1]
    from .registration import VitkitImageProcessor

    return VitkitImageProcessor.from_pretrained(source)


def read_plain(source: str | Path) -> tuple[Architecture, Preprocessor] | None:
    """What a folder holds, if it opens without transformers."""
    folder = Path(expanded(source))
    has_files = all((folder / name).is_file() for name in ("config.json", PROCESSOR_FILE, "model.safetensors"))
    if not has_files or (folder / ADAPTER_CONFIG).exists():
        return None
    settings, preprocessing = read_json(folder / "config.json"), read_json(folder / PROCESSOR_FILE)
    if (settings.get("model_type"), preprocessing.get("image_processor_type")) != ("vitkit", PROCESSOR_TYPE):
        return None
    try:
        architecture, processor = SavedArchitecture(settings), Preprocessor.of(preprocessing)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    is_ordinary = architecture.hidden_act in _PLAIN_ACTIVATIONS and processor.num_channels == architecture.num_channels
    return (architecture, processor) if is_ordinary else None


class SavedArchitecture(Architecture):
    """From config.json, without transformers."""

    def __init__(self, settings: dict[str, Any]) -> None:
        require_whole(settings)
        vars(self).update({name: settings[name] for name in OPTIONS if name in settings})
        self.id2label = {int(index): name for index, name in settings["id2label"].items()}
        self.num_labels, self.problem_type = len(self.id2label), settings.get("problem_type")
        self._settings = settings
        self.check()

    def to_dict(self) -> dict[str, Any]:
        """As config.json would now have it."""
        settings = self._settings | {name: getattr(self, name) for name in (*OPTIONS, "id2label")}
        return settings | {"label2id": ids_by_label(self.id2label), "format_version": self.least_format_version}


def has_text_tower(source: str) -> bool:
    return read_config(source).get("model_type") in ("siglip", "clip")


def optimized_precision(source: str | Path) -> str:
    """What `vitkit optimize` chose, if it made this model."""
    if find_file(source, ADAPTER_CONFIG):  # An int8 graph knows nothing of an adapter.
        return "fp32"
    return str(read_config(source).get(PRECISION_KEY, "fp32"))


def note_precision(folder: Path, precision: str) -> None:
    """For `optimized_precision` to read. Saving a model leaves it out."""
    write_json(folder / "config.json", read_json(folder / "config.json") | {PRECISION_KEY: precision})


def int8_graph(source: str | Path) -> Path:
    graph = find_file(source, INT8_GRAPH) if optimized_precision(source) == "int8" else None  # Else of older weights.
    if graph is None:
        raise OSError(f"{source} has no int8 graph of its own; run `vitkit optimize`, or use fp32")
    return graph
