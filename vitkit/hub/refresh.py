"""Give a saved model this release's code. Its weights and its answers stay as they are."""

from pathlib import Path

from ..configuration import ViTConfig, loading_entries
from ..image_processing import VitkitImageProcessor
from ..preprocessor import PROCESSOR_AUTO_MAP, PROCESSOR_FILE
from ..repository import SHIPPED, read_config, read_json, ship_code
from ..support.outputs import OutputFolder, output_folder, write_json
from ..support.ownership import CHECKPOINT, owned_in_folder


def refresh(folder: Path) -> list[Path]:
    """Refresh a model and the checkpoints in its folder, and return them all."""
    require_folder(folder)
    if not is_vitkit_model(folder):
        raise ValueError(f"{folder} was not saved by vitkit, so it has no code to refresh; give a vitkit model")
    checkpoints = [each for each in sorted(folder.iterdir()) if CHECKPOINT.fullmatch(each.name)]
    models = [folder, *(each for each in checkpoints if (each / "config.json").exists() and is_vitkit_model(each))]
    for model in models:
        OutputFolder(model).refuse_clashes(SHIPPED)
    for model in models:
        with output_folder(model, overwrite=True) as output, output.replacing(keep=owned_in_folder(model)) as draft:
            write_fresh_files(model, draft)
    return models


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the one that holds the model's config.json")


def is_vitkit_model(folder: Path) -> bool:
    return read_config(folder).get("model_type") == ViTConfig.model_type


def write_fresh_files(model: Path, draft: Path) -> None:
    """The code, and the model's two config files with entries that lead to it."""
    config = read_config(model)
    ViTConfig.from_dict(config)  # Refuses a broken config, and a format that is newer than this code.
    ship_code(draft)
    write_json(draft / "config.json", config | loading_entries(config.get("architectures")))
    processor = read_json(model / PROCESSOR_FILE) if (model / PROCESSOR_FILE).exists() else {}
    if processor.get("image_processor_type") == VitkitImageProcessor.__name__:
        write_json(draft / PROCESSOR_FILE, processor | {"auto_map": PROCESSOR_AUTO_MAP})
