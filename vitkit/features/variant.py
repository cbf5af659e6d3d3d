"""One way to run a backbone: what it costs, and how well a head does on it. Both searches choose among these."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..architecture import Architecture
from ..data.splits import Split
from ..inference.engines import EngineOutputs
from ..inference.engines.layers import light_copy
from ..support.costs import BlockCosts
from ..vit import pair, patch_grid
from ..weights import Checkpoint
from .probing import Probe, ProbeData, fit_heads
from .reader import FeatureReader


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

    def probe(self, reader: FeatureReader, data: ProbeData) -> Probe:
        """`reader` has the whole backbone at this image size, and serves any depth. A copy of it gets the heads."""
        return fit_heads(_FirstBlocks(reader, self.depth), replace(data, views=self.views))


class _FirstBlocks(FeatureReader):
    """The features of a model's first blocks, from those of the whole one. Its model has heads of its own."""

    def __init__(self, whole: FeatureReader, depth: int) -> None:
        model = light_copy(whole.model)
        model.drop_summary_head()
        if model.config.pooling == "attention" and depth < model.config.num_hidden_layers:
            del model.vit.pooler  # It was trained on the last block's tokens.
            model.config.pooling = "mean"
        del model.vit.encoder.blocks[depth:]
        model.config.num_hidden_layers = depth
        super().__init__(model, whole.device)
        self._whole = whole

    def features(self, split: Split, view: str = "whole", title: str = "encoding") -> Iterator[EngineOutputs]:
        config, norm = self.model.config, self.model.vit.norm
        for whole in self._whole.features(split, view, title):
            if len(whole.summaries) == config.num_hidden_layers:
                yield whole
                continue
            summaries = whole.summaries[: config.num_hidden_layers]
            # The last one starts with the class token and the mean patch, normalised but not yet scaled.
            leading = summaries[-1, : config.pooled_size // config.hidden_size]
            yield EngineOutputs(pooled=(leading * norm.weight + norm.bias).flatten(), summaries=summaries)
