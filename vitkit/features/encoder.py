"""A frozen backbone's features of images. Only those that the store lacks are decoded."""

import hashlib
import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from tqdm.auto import tqdm

from ..data.examining import DecodedPixels
from ..data.splits import Split
from ..heads.features import Features
from ..image_processing import VitkitImageProcessor
from ..inference.engines import Engine, EngineOutputs, openvino
from ..inference.engines.choice import engine_for, warm_up
from ..inference.engines.layers import light_copy
from ..inference.streaming import rows_for
from ..modeling import ViTForImageClassification
from ..support.machine import batched
from ..support.store import RECORDS_A_SHARD, Store, trim_store
from .views import ZOOMS

_FEWEST_TIMED = 16
_VERSION = 1  # Raise it when the reader or the summaries change, so that no older vector is found.
_SHAPING_OPTIONS = "num_attention_heads", "hidden_act", "layer_norm_eps", "pooling", "norm_after_pooling", "rotary_base"


class Encoder:
    def __init__(
        self,
        backbone: ViTForImageClassification,
        device: torch.device,
        exact: bool = False,
        tokens_before: int | None = None,
        decoded: DecodedPixels | None = None,
    ) -> None:
        """`exact` is always fp32. With `tokens_before`, `run` also gives the tokens that enter that block."""
        self.backbone, self.device, self._tokens_before, self._decoded = backbone, device, tokens_before, decoded
        config = backbone.config
        summaries = "summaries", np.float16 if config.patch_blocks else np.float32, config.summary_shape
        self.record = np.dtype([("pooled", np.float32, (config.pooled_width,)), summaries])
        # The head that is fitted to these features answers as well from exact ones.
        self.precision = "bf16" if not exact and openvino.suits(backbone, device, "bf16") else "fp32"
        self.encoded, self.encoding_seconds = 0, 0.0

    def encode(self, images: Split, view: str = "whole", title: str = "encoding") -> Features:
        return Features.joined(self.batches(images, view, title), len(images))

    def batches(self, images: Split, view: str = "whole", title: str = "encoding") -> Iterator[Features]:
        """The same in order, a few images at a time."""
        store, digests = self._store(view), np.asarray(images.digests).tolist()
        missing = {index for index, digest in enumerate(digests) if digest not in store}
        encoded = iter(tqdm(self.run(images.select(missing), view), title, len(missing), unit="img", delay=1))
        for indices in batched(range(len(images)), RECORDS_A_SHARD):
            stored, new = store.read(digests[index] for index in indices), {}
            absent = [index for index in indices if digests[index] not in stored]
            damaged = self.run(images.select(set(absent) - missing), view)  # or just removed by another run
            for index in absent:
                row = next(encoded if index in missing else damaged)
                new[digests[index]] = np.array((row.pooled.numpy(), row.summaries.numpy()), self.record).tobytes()
            store.write(new)
            stored |= new
            records = np.frombuffer(bytearray().join(stored[digests[index]] for index in indices), self.record)
            yield Features(records["pooled"], records["summaries"])
        if missing:
            next(encoded, None)  # This closes the progress bar.
            trim_store()

    def missing(self, images: Split, view: str = "whole") -> list[int]:
        store = self._store(view)
        return [index for index, digest in enumerate(np.asarray(images.digests).tolist()) if digest not in store]

    def run(self, images: Split, view: str) -> Iterator[EngineOutputs]:
        """Past the store."""
        start, processor = time.monotonic(), self._processor(view)
        if self._decoded and self._decoded.by_digest and self._decoded.processor.settings() == processor.settings():
            images = Split.of(
                map(self._decoded.by_digest.pop, np.asarray(images.digests).tolist(), images), images.labels
            )
        for row in rows_for(images, self._engine, processor, mirrored=view == "mirrored"):
            self.encoded += 1
            self.encoding_seconds += time.monotonic() - start
            yield row
            start = time.monotonic()

    def seconds_per_image(self, images: Split) -> float:
        """On this machine, with decoding."""
        few, processor = images.peek(max(_FEWEST_TIMED, self._engine.batch_size)), self.backbone.image_processor
        warm_up(self._engine, torch.zeros(2, processor.num_channels, *processor.output_size, dtype=torch.uint8))
        start = time.monotonic()
        list(self.run(few, "whole"))
        return (time.monotonic() - start) / len(few)

    def _processor(self, view: str) -> VitkitImageProcessor:
        processor = self.backbone.image_processor
        if view not in ZOOMS:
            return processor
        larger = {name: round(side / ZOOMS[view]) for name, side in processor.size.items()}
        return processor.changed(size=larger, crop_size=processor.output_size, do_center_crop=True)

    @cached_property
    def _engine(self) -> Engine:
        model = light_copy(self.backbone)
        return engine_for(model, self.device, self.precision, features_only=True, tokens_before=self._tokens_before)

    def _store(self, view: str) -> Store:
        config = self.backbone.config
        shaping = [getattr(config, name) for name in (*_SHAPING_OPTIONS, "token_merging", "num_register_tokens")]
        shaping += config.patch_blocks or ()
        preprocessing = self._processor(view).settings()
        return Store("features", [_VERSION, self._weights_digest, shaping, preprocessing, view, self.precision])

    @cached_property
    def _weights_digest(self) -> str:
        """By content, since a name or a folder may come to hold other weights."""
        digest = hashlib.sha256()
        for name, tensor in self.backbone.vit.state_dict().items():
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().numpy().reshape(-1))
        return digest.hexdigest()
