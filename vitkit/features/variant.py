"""One way to run a backbone, and what it costs."""

import math
from dataclasses import dataclass, field, replace

from ..architecture import Architecture
from ..network import Network
from ..support.costs import BlockCosts
from ..vit import pair, patch_grid
from ..weights import Checkpoint


@dataclass(frozen=True)
class Variant:
    backbone: str  # a folder or a Hub id
    image_size: tuple[int, int]
    depth: int  # how many of its blocks run
    views: tuple[str, ...]  # of each training image
    config: Architecture = field(compare=False, repr=False)  # the backbone's own

    @classmethod
    def usual(cls, backbone: str) -> "Variant":
        """As it comes. This reads no weights."""
        checkpoint = Checkpoint.find(backbone)
        config, processor = checkpoint.config(), checkpoint.processor()
        size = processor.output_size if processor else pair(config.image_size)
        return cls(backbone, size, config.num_hidden_layers, ("whole",), config)

    @classmethod
    def of(cls, source: str, model: Network) -> "Variant":
        """Of a model that is open."""
        config = model.config
        return cls(source, model.image_processor.output_size, config.num_hidden_layers, ("whole",), config)

    def scaled(self, factor: float) -> "Variant":
        """Each side, in whole patches."""
        sides = zip(self.image_size, pair(self.config.patch_size), strict=True)
        height, width = (max(1, round(factor * side / patch)) * patch for side, patch in sides)
        return replace(self, image_size=(height, width))

    @property
    def can_cut_short(self) -> bool:
        """Whether a block's summary holds all that pooling reads. With no class token, that is the mean patch."""
        config = self.config
        reads_cls = config.pooling in ("cls", "cls_mean") and config.num_head_tokens == 1
        return (reads_cls or not config.use_cls_token) and not config.norm_after_pooling

    @property
    def cost(self) -> int:
        """The multiply-adds of the blocks, for one view of one image."""
        config = self.config
        tokens = config.num_prefix_tokens + math.prod(patch_grid(self.image_size, config.patch_size))
        return self.depth * BlockCosts(config.hidden_size, config.intermediate_size).multiply_adds(tokens)
