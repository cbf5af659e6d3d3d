"""Let transformers' Auto classes open vitkit models with the installed code, not the repository's."""

from transformers import IMAGE_PROCESSOR_MAPPING, AutoConfig

from .. import repository
from ..configuration import ViTConfig
from ..image_processing import VitkitImageProcessor
from ..modeling import ViTBackbone, ViTForImageClassification, ViTModel
from . import importing

__all__ = ["ViTBackbone", "ViTConfig", "ViTForImageClassification", "ViTModel", "VitkitImageProcessor"]

repository.converters = importing
AutoConfig.register(ViTConfig.model_type, ViTConfig, exist_ok=True)
# Not AutoImageProcessor.register: it would merge ours with the entry of transformers' own ViTConfig, which then wins.
IMAGE_PROCESSOR_MAPPING.register(ViTConfig, dict.fromkeys(("pil", "torchvision"), VitkitImageProcessor), exist_ok=True)
