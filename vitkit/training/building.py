"""The model that a run starts from."""

import logging
import statistics
from contextlib import suppress
from typing import Any

from ..architecture import FITTED_OPTIONS
from ..data.examining import DecodedPixels
from ..data.splits import LabelledData, Split
from ..formats.opening import open_model, read_architecture
from ..formats.registration import ViTConfig, ViTForImageClassification
from ..image_processing import VitkitImageProcessor
from ..image_reading import read_image
from ..support.presets import PRESETS
from ..support.text import first_few
from ..weights import Checkpoint
from .methods import get_method
from .settings import Settings

logger = logging.getLogger("vitkit")


def build_model(
    settings: Settings, data: LabelledData, allow_pickle: bool, found_depth: int | None = None
) -> ViTForImageClassification:
    """`found_depth` is how many bits the data's 16-bit images use."""
    options: dict[str, Any] = {"id2label": dict(enumerate(data.classes)), "problem_type": data.task.problem_type.value}
    if settings.image_size:
        options["image_size"] = settings.image_size
    if settings.bicubic_positions and settings.model not in PRESETS:
        options["bicubic_positions"] = True
    if settings.channels:
        options["num_channels"] = settings.channels
    options |= get_method(settings.method).model_options(settings)
    if settings.model in PRESETS:
        model = _from_preset(str(settings.model), options)
    else:
        model = _pretrained(str(settings.model), options, allow_pickle)

    processor = model.image_processor
    drops_crop = processor.do_center_crop and not (settings.centre_crop and _is_worth_cropping(data, processor))
    if settings.pad or drops_crop:
        model.image_processor = processor.whole(pads=bool(settings.pad))
    bit_depth = settings.bit_depth or _bit_depth(found_depth, processor.bit_depth)
    model.image_processor = model.image_processor.changed(bit_depth=bit_depth)
    return model


def room_for_pixels(settings: Settings, model: str, searches: bool) -> DecodedPixels | None:
    """In the preprocessing that `build_model` will choose, unless the images call for another."""
    if searches:  # A search plans by the time that its first images take, which must include their decoding.
        return None
    has_own_size = settings.image_size or settings.normal
    if settings.method not in ("auto", "head") or has_own_size or model in PRESETS or settings.data is None:
        return None
    with suppress(OSError, ValueError):  # `build_model` says what is wrong with it.
        if processor := Checkpoint.find(model).processor():
            return DecodedPixels(
                processor.whole(bool(settings.pad)) if settings.pad or processor.do_center_crop else processor
            )
    return None


def _bit_depth(found: int | None, known: int) -> int:
    """A model that has learnt from 12-bit images keeps that depth for darker ones."""
    if found is None:
        return known
    return found if known == 16 else max(found, known)


def _is_worth_cropping(data: LabelledData, processor: VitkitImageProcessor) -> bool:
    if processor.pads:  # A trained model's own preprocessing, which cuts nothing off
        return True
    if "train" in data.splits and _typical_side(data.splits["train"]) < min(processor.output_size) / 2:
        logger.info("the images are thumbnails, so they are resized whole, without a centre crop")
        return False
    return True


def _from_preset(name: str, options: dict[str, Any]) -> ViTForImageClassification:
    model = ViTForImageClassification(ViTConfig(**PRESETS[name] | options))
    if min(model.image_processor.output_size) >= 128:  # DeiT's evaluation: the middle 87.5%
        processor = VitkitImageProcessor({"shortest_edge": 256}, crop_size=224)
        model.image_processor = processor.fitted(model.config.image_size, model.config.num_channels)
    return model


def _pretrained(source: str, options: dict[str, Any], allow_pickle: bool) -> ViTForImageClassification:
    saved = read_architecture(source)
    _say_what_is_dropped(source, saved.labels, list(options["id2label"].values()))
    if not saved.use_cls_token:  # With no token to copy, its one head learns from the teacher too.
        options.pop("use_distillation_token", None)
    options |= {"token_merging": 0, "summary_head": False} | dict.fromkeys(FITTED_OPTIONS)
    model = open_model(source, as_transformers=True, head="optional", allow_pickle=allow_pickle, **options)
    return model.requires_grad_(True)


def _say_what_is_dropped(source: str, known: list[str], wanted: list[str]) -> None:
    """A few names in common with a backbone's own classes are chance."""
    kept = set(known) & set(wanted)
    dropped = [name for name in known if name not in kept]
    if dropped and 2 * len(kept) >= min(len(known), len(wanted)):
        logger.warning(
            f"the new model will not know {len(dropped)} of the {len(known)} classes of {source} "
            f"({first_few(dropped)}), since the data has no images of them; to keep them, add some"
        )


def _typical_side(split: Split) -> float:
    return statistics.median(min(read_image(image, min_side=512).size) for image in split.peek(16))
