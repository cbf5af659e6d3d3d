"""Let transformers' Auto classes open vitkit models with the installed code, not the repository's."""

from transformers import AutoConfig, AutoImageProcessor

from .configuration import ViTConfig
from .image_processing import VitkitImageProcessor
from .modeling import ViTBackbone, ViTForImageClassification, ViTModel

__all__ = ["ViTBackbone", "ViTConfig", "ViTForImageClassification", "ViTModel", "VitkitImageProcessor"]

AutoConfig.register(ViTConfig.model_type, ViTConfig, exist_ok=True)
AutoImageProcessor.register(ViTConfig, image_processor_classes={"pil": VitkitImageProcessor}, exist_ok=True)
