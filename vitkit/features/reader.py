"""What a frozen backbone makes of each image: its pooled vector, then every block's summary."""

import hashlib
import json
import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from tqdm.auto import tqdm

from ..data.splits import Split
from ..image_processing import VitkitImageProcessor
from ..inference.engines import Engine, EngineOutputs, openvino
from ..inference.engines.choice import engine_for, warm_up
from ..inference.engines.layers import light_copy
from ..inference.streaming import rows_for
from ..modeling import ViTForImageClassification
from . import cache

_ZOOMS = {"zoomed": 0.8, "close": 0.6}  # the share of each side that is seen
VIEWS = "whole", "mirrored", *_ZOOMS
_FEWEST_TIMED = 16
_VERSION = 1  # Raise it when the reader or the summaries change, so that no older vector is found.
_SHAPING_OPTIONS = "num_attention_heads", "hidden_act", "layer_norm_eps", "pooling", "norm_after_pooling", "rotary_base"


class FeatureReader:
    def __init__(
        self,
        model: ViTForImageClassification,
        device: torch.device,
        tokens_before: int | None = None,
        exact: bool = False,
    ) -> None:
        """With `tokens_before`, `encode` also gives the tokens that enter that block. `exact` is always fp32."""
        self.model, self.device, self._tokens_before = model, device, tokens_before
        config = model.config
        summary_shape = config.num_hidden_layers, config.summary_count, config.hidden_size
        # Of one image, in the cache and for the solver
        self.layout = np.dtype(
            [("pooled", np.float32, (config.pooled_width,)), ("summaries", np.float32, summary_shape)]
        )
        # The head that is fitted to these features answers as well from exact ones.
        self.precision = "bf16" if not exact and openvino.suits(model, device, "bf16") else "fp32"
        self.encoded, self.encoding_seconds = 0, 0.0

    def features(self, split: Split, view: str = "whole", title: str = "encoding") -> Iterator[EngineOutputs]:
        """Each image's `pooled` and `summaries`, in order. Only images that the cache lacks are decoded."""
        assert split.digests is not None
        store, digests = self._cache(view), split.digests.tolist()
        missing = self.missing(split, view)
        encoded = self.encode(split.select(missing), view) if missing else iter(())
        progress = tqdm(desc=title, total=len(missing), unit="img", mininterval=1, delay=1)
        with progress:
            to_encode = set(missing)
            for index, digest in enumerate(digests):
                record = None if index in to_encode else store.get(digest, self.layout)
                if record is not None:
                    pooled, summaries = torch.from_numpy(record["pooled"]), torch.from_numpy(record["summaries"])
                    yield EngineOutputs(pooled=pooled, summaries=summaries)
                    continue
                # If it was not missing, it is damaged, or another run has just removed it.
                row = next(encoded if index in to_encode else self.encode(split.select([index]), view))
                store.put(digest, row.pooled.numpy(), row.summaries.numpy())
                progress.update(index in to_encode)
                yield row
        if missing:
            cache.trim()

    def missing(self, split: Split, view: str = "whole") -> list[int]:
        assert split.digests is not None
        store = self._cache(view)
        return [index for index, digest in enumerate(split.digests.tolist()) if not store.holds(digest)]

    def encode(self, split: Split, view: str) -> Iterator[EngineOutputs]:
        """Past the cache."""
        start = time.monotonic()
        for row in rows_for(split, self._engine, self._processor(view), mirrored=view == "mirrored"):
            self.encoded += 1
            self.encoding_seconds += time.monotonic() - start
            start = time.monotonic()
            yield row

    def seconds_per_image(self, split: Split) -> float:
        """On this machine, with decoding."""
        few, processor = split.peek(max(_FEWEST_TIMED, self._engine.batch_size)), self.model.image_processor
        warm_up(self._engine, torch.zeros(2, processor.num_channels, *processor.output_size, dtype=torch.uint8))
        start = time.monotonic()
        list(self.encode(few, "whole"))
        return (time.monotonic() - start) / len(few)

    def _processor(self, view: str) -> VitkitImageProcessor:
        processor = self.model.image_processor
        if view not in _ZOOMS:
            return processor
        larger = {name: round(side / _ZOOMS[view]) for name, side in processor.size.items()}
        return processor.changed(size=larger, crop_size=processor.output_size, do_center_crop=True)

    @cached_property
    def _engine(self) -> Engine:
        model = light_copy(self.model)
        return engine_for(model, self.device, self.precision, features_only=True, tokens_before=self._tokens_before)

    def _cache(self, view: str) -> cache.FeatureCache:
        config = self.model.config
        shaping = [getattr(config, name) for name in (*_SHAPING_OPTIONS, "token_merging", "num_register_tokens")]
        identity = [_VERSION, self._weights_digest, shaping, self._processor(view).settings(), view, self.precision]
        return cache.FeatureCache(hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24])

    @cached_property
    def _weights_digest(self) -> str:
        """By content, since a name or a folder may come to hold other weights."""
        digest = hashlib.sha256()
        for name, tensor in self.model.vit.state_dict().items():
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().numpy().reshape(-1))
        return digest.hexdigest()
