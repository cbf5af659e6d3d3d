"""The training images' tokens as they enter the blocks that are tuned, in a temporary file."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
import torch
from tqdm.auto import tqdm

from ...architecture import Architecture
from ...features.encoder import Encoder
from ...heads.features import LogitsAndPooled, join_each
from ...inference.engines import EngineOutputs
from ...modeling import ViTForImageClassification
from ...network import Outputs, each_patch
from ...support.machine import batched, fast_half_precision, map_ahead
from .. import mirroring
from ..loop.augment import DRAWS, augment
from ..recipe import Recipe
from .base import Job

_MOST_CROPS, _ANSWERED_AT_ONCE = 8, 4


def first_tuned_block(config: Architecture) -> int:
    """The head reads the patches that enter it, and none before."""
    return min(config.blocks_for_patches[0], config.num_hidden_layers - 1)


def crop_count(recipe: Recipe) -> int:
    """Of each image, counting the whole of it."""
    return min(recipe.epochs, _MOST_CROPS)


class StoredTokens:
    def __init__(self, job: Job, on_step: Callable[[], None]) -> None:
        config, self._job, self._train = job.model.config, job, job.data.splits["train"]
        self.start, flip = first_tuned_block(config), job.recipe.flip
        self.are_mirrored = mirroring.is_harmless_to(job.data, job.encoder()) if flip == "auto" else bool(flip)
        summaries = "summaries", np.float32, (self.start, *config.summary_shape[1:])
        tokens = "tokens", np.float16, (config.num_prefix_tokens + config.patch_count, config.hidden_size)
        record, shape = np.dtype([summaries, tokens]), (crop_count(job.recipe), len(self._train))
        needed, folder = math.prod(shape) * record.itemsize, tempfile.gettempdir()
        if needed > shutil.disk_usage(folder).free:
            raise OSError(f"tuning needs {needed / 2**30:.1f} GiB in {folder}; free some, or set TMPDIR to another")
        with tempfile.TemporaryFile() as file:  # The mapping outlives it, and then frees its space.
            self._records = np.memmap(file, record, "w+", shape=shape)

        encoder = Encoder(job.model.eval(), job.device, tokens_before=self.start)
        rows = chain(encoder.run(self._train, "whole"), *(self._cropped(encoder, crop) for crop in range(1, shape[0])))
        for index, row in enumerate(tqdm(rows, "encoding", math.prod(shape), unit="img", mininterval=1)):
            self._records[divmod(index, shape[1])] = row.summaries[: self.start], row.tokens
            on_step()

    def _cropped(self, encoder: Encoder, crop: int) -> Iterator[EngineOutputs]:
        recipe, processor = self._job.recipe.changed(flip=self.are_mirrored), self._job.model.image_processor
        height, width = size = processor.output_size
        larger = processor.fitted((round(height / recipe.crop**0.5), round(width / recipe.crop**0.5)))
        rng = np.random.default_rng([self._job.settings.seed, 1, crop])
        for images in batched(map_ahead(larger.pixels, self._train), encoder.engine.batch_size):
            aspects, draws = np.full(len(images), width / height), rng.random((len(images), DRAWS))
            pixels = augment(torch.from_numpy(np.stack(images)), aspects, draws, size, recipe)
            yield from encoder.engine(pixels.round().clamp(0, 255).byte().numpy()).rows()

    def outputs(self, model: ViTForImageClassification, rows: np.ndarray, crops: np.ndarray | int = 0) -> Outputs:
        """For these images. Crop 0 is the whole one, and the numbers wrap around."""
        config, device, records = model.config, self._job.device, self._records[crops % len(self._records), rows]
        earlier, tokens = (
            torch.from_numpy(records[name].astype(np.float32)).to(device) for name in ("summaries", "tokens")
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=fast_half_precision(device)):
            encoding = model.vit.encode(tokens, start=self.start, with_summaries=True, with_patches=True)
            pooled = model.vit.pool(encoding)
        assert encoding.summaries is not None
        assert encoding.patches is not None
        patches = encoding.patches.float()
        if self.start in config.blocks_for_patches:
            entering = each_patch(tokens, None, prefix=config.num_prefix_tokens, count=config.patch_count)
            patches = torch.cat([entering[:, None], patches], dim=1)
        return model.answer(pooled.float(), torch.cat([earlier, encoding.summaries.float()], dim=1), patches)

    @torch.no_grad()
    def answers(self, model: ViTForImageClassification, rows: np.ndarray) -> LogitsAndPooled:
        batches = (self.outputs(model, np.array(part)) for part in batched(rows, _ANSWERED_AT_ONCE))
        arrays = ((each.logits.cpu().numpy(), each.pooled.cpu().numpy()) for each in batches)
        return LogitsAndPooled(*join_each(arrays, len(rows)))
