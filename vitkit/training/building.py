"""The model that a run starts from."""

import json
import logging
import statistics
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..architecture import FITTED_OPTIONS
from ..data.examining import DecodedPixels
from ..data.splits import LabelledData, Split
from ..formats.arrays import Arrays, NetworkArrays, head_shapes, trunk_digest, trunk_of
from ..formats.opening import SavedArchitecture, open_model, read_architecture, read_processor
from ..image_reading import read_image
from ..preprocessor import P, Preprocessor
from ..repository import ADAPTER_CONFIG, find_file
from ..support.global_state import trainer_state_kept
from ..support.presets import PRESETS
from ..support.text import first_few
from .frozen import FrozenModel, Origin, subject_for
from .methods import get_method
from .settings import Options, Settings

if TYPE_CHECKING:
    from ..modeling import ViTForImageClassification

logger = logging.getLogger("vitkit")


def build_model(
    settings: Settings, data: LabelledData, allow_pickle: bool, found_depth: int | None = None
) -> "ViTForImageClassification":
    """`found_depth` is how many bits the data's 16-bit images use."""
    source, options = str(settings.model), _labels(data) | _options(settings)
    if source in PRESETS:
        model = _from_preset(source, options)
    else:
        _say_what_is_dropped(source, read_architecture(source).labels, data.classes)
        model = _pretrained(source, options, allow_pickle)
    model.image_processor = _preprocessing(model.image_processor, settings, data, found_depth)
    return model


def build_frozen(
    settings: Settings, data: LabelledData, allow_pickle: bool, found_depth: int | None = None
) -> FrozenModel:
    """The same as arrays, with a head of zeros until one is fitted."""
    origin = Origin.noted(_subject(settings, allow_pickle))
    origin, trunk = (origin and origin.with_trunk()) or _opened(settings, data, allow_pickle)
    _say_what_is_dropped(str(settings.model), origin.labels, data.classes)
    processor = _preprocessing(Preprocessor.of(origin.preprocessing), settings, data, found_depth)
    config = SavedArchitecture(origin.config | _labels(data))
    head = {name: np.zeros(shape, np.float32) for name, shape in head_shapes(config).items()}
    return FrozenModel(config, processor, trunk | head, origin=origin)


def _opened(settings: Settings, data: LabelledData, allow_pickle: bool) -> tuple[Origin, Arrays]:
    source = str(settings.model)
    has_adapter = find_file(source, ADAPTER_CONFIG)  # Its base may lie anywhere, and change unseen.
    subject = None if has_adapter else _subject(settings, allow_pickle)
    with trainer_state_kept():
        model = _pretrained(source, _labels(data) | _options(settings), allow_pickle)
    model.config.architectures = [type(model).__name__]
    config, labels = json.loads(model.config.to_json_string()), read_architecture(source).labels
    trunk = trunk_of(NetworkArrays.of(model).tensors)
    return Origin(subject, config, model.image_processor.settings(), labels, trunk_digest(trunk)), trunk


def _subject(settings: Settings, allow_pickle: bool) -> Any:
    return subject_for(str(settings.model), _options(settings.changed(method="head")) | {"allow_pickle": allow_pickle})


def _labels(data: LabelledData) -> dict[str, Any]:
    return {"id2label": dict(enumerate(data.classes)), "problem_type": data.task.problem_type.value}


def _options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if settings.image_size:
        options["image_size"] = settings.image_size
    if settings.bicubic_positions and settings.model not in PRESETS:
        options["bicubic_positions"] = True
    if settings.channels:
        options["num_channels"] = settings.channels
    return options | get_method(settings.method).model_options(settings)


def _preprocessing(processor: P, settings: Settings, data: LabelledData, found_depth: int | None) -> P:
    drops_crop = processor.do_center_crop and not (settings.centre_crop and _is_worth_cropping(data, processor))
    if settings.pad or drops_crop:
        processor = processor.whole(pads=bool(settings.pad))
    return processor.changed(bit_depth=settings.bit_depth or _bit_depth(found_depth, processor.bit_depth))


def room_for_pixels(settings: Settings, options: Options) -> DecodedPixels | None:
    """In the preprocessing that the model will get, unless the images call for another."""
    if options.time_limit:  # A search plans by the time that its first images take, which must include their decoding.
        return None
    has_own_size = settings.image_size or settings.normal
    if settings.method not in ("auto", "head") or has_own_size or settings.model in PRESETS or options.cluster:
        return None
    with suppress(OSError, ValueError):  # Building the model says what is wrong with it.
        origin = Origin.noted(_subject(settings, options.allow_pickle))
        processor = Preprocessor.of(origin.preprocessing) if origin else read_processor(str(settings.model))
        return DecodedPixels(
            processor.whole(bool(settings.pad)) if settings.pad or processor.do_center_crop else processor
        )
    return None


def _bit_depth(found: int | None, known: int) -> int:
    """A model that has learnt from 12-bit images keeps that depth for darker ones."""
    if found is None:
        return known
    return found if known == 16 else max(found, known)


def _is_worth_cropping(data: LabelledData, processor: Preprocessor) -> bool:
    if processor.pads:  # A trained model's own preprocessing, which cuts nothing off
        return True
    if "train" in data.splits and _typical_side(data.splits["train"]) < min(processor.output_size) / 2:
        logger.info("the images are thumbnails, so they are resized whole, without a centre crop")
        return False
    return True


def _from_preset(name: str, options: dict[str, Any]) -> "ViTForImageClassification":
    from ..formats.registration import ViTConfig, ViTForImageClassification, VitkitImageProcessor

    model = ViTForImageClassification(ViTConfig(**PRESETS[name] | options))
    if min(model.image_processor.output_size) >= 128:  # DeiT's evaluation: the middle 87.5%
        processor = VitkitImageProcessor({"shortest_edge": 256}, crop_size=224)
        model.image_processor = processor.fitted(model.config.image_size, model.config.num_channels)
    return model


def _pretrained(source: str, options: dict[str, Any], allow_pickle: bool) -> "ViTForImageClassification":
    if not read_architecture(source).use_cls_token:  # With no token to copy, its one head learns from the teacher too.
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
