"""A frozen backbone's features of images. Only those that the store lacks are decoded."""

import logging
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..data.examining import DecodedPixels
from ..data.splits import Split
from ..formats.arrays import NetworkArrays, arrays_of
from ..formats.network_graph import Wanted
from ..heads.features import Features
from ..inference.engines import Engine, EngineOutputs, openvino
from ..inference.engines.choice import engine_for, warm_up
from ..inference.engines.int8 import to_int8
from ..inference.streaming import rows_for
from ..preprocessor import Preprocessor
from ..support.machine import batched, has_amx
from ..support.store import RECORDS_A_SHARD, Store, trim_store
from .made_up import made_up_pixels
from .views import ZOOMS

if TYPE_CHECKING:
    import torch

    from ..network import Network

Model = TypeVar("Model", bound="Network | NetworkArrays")
_FEWEST_TIMED = 16
_FEWEST_SENT = 16  # Fewer are encoded here before a worker has started.
_FEWEST_FOR_INT8 = 400  # Making it and trying it take as long as it saves on about 300 images.
_INT8_TRIED_ON, _MOST_INT8_ERROR = 16, 0.35  # of the features' spread. Heads lose nothing at 0.27.
_MOST_PATCH_BYTES = 600 * 2**20  # about a thousand images of the default backbone
_VERSION = 1  # Raise it when the reader, the summaries or int8 change, so that no older vector is found.
_SHAPING_OPTIONS = "num_attention_heads", "hidden_act", "layer_norm_eps", "pooling", "norm_after_pooling", "rotary_base"
logger = logging.getLogger("vitkit")


class Elsewhere(Protocol):
    """Other machines that can encode."""

    def can_run(self, precision: str) -> bool: ...

    def rows(self, encoder: "Encoder", images: Split, view: str, record: np.dtype) -> Iterator[EngineOutputs]:
        """In order, with the fields of the record."""


class Encoder(Generic[Model]):
    def __init__(
        self,
        backbone: Model,
        device: "str | torch.device",
        precision: str | None = None,
        tokens_before: int | None = None,
        decoded: DecodedPixels | None = None,
        elsewhere: Elsewhere | None = None,
    ) -> None:
        """With `tokens_before`, `run` also gives the tokens that enter that block."""
        self.backbone, self.device, self._decoded = backbone, str(device), decoded
        self._wanted = Wanted(features_only=True, tokens_before=tokens_before)
        config, self._elsewhere = backbone.config, elsewhere
        summaries = "summaries", np.float32, config.summary_shape
        self.record = np.dtype([("pooled", np.float32, (config.pooled_width,)), summaries])
        self._patches_record = np.dtype([("patches", np.float16, config.patches_shape)])
        # The head that is fitted to these features answers as well from exact ones.
        self.precision = precision or ("bf16" if self._can_run("bf16") else "fp32")
        self.encoded, self.encoding_seconds = 0, 0.0

    def suited_to(self, images: Split) -> "Encoder[Model]":
        """For fitting a classifier's head: one in int8, if the images repay making it and it disturbs them little."""
        if len(images) < _FEWEST_FOR_INT8 or self.precision == "int8" or has_amx() or not self._can_run("int8"):
            return self
        rounding = Encoder(self.backbone, self.device, "int8", decoded=self._decoded, elsewhere=self._elsewhere)
        # Nearly the same few in a later run, whatever has been renamed or added.
        few = images.select(np.unique(np.asarray(images.digests), return_index=True)[1][:_INT8_TRIED_ON])
        exact = self.encode(few).scaled()
        error = np.sqrt(np.square(exact.scaling.narrowed(rounding.encode(few)) - exact.vectors).sum(1).mean())
        logger.debug(f"int8 moves the features by {error:.2f} of their spread")
        return rounding if error <= _MOST_INT8_ERROR else self

    def _can_run(self, precision: str) -> bool:
        is_fast_here = openvino.suits(self.backbone, self.device, precision, self._wanted)
        return is_fast_here and (self._elsewhere is None or self._elsewhere.can_run(precision))

    def encode(self, images: Split, view: str = "whole", with_patches: bool = False) -> Features:
        return Features.joined(self.batches(images, view, with_patches=with_patches), len(images))

    def batches(
        self, images: Split, view: str = "whole", title: str = "encoding", with_patches: bool = False
    ) -> Iterator[Features]:
        """The same in order, a few images at a time."""
        stores, config = {self.record: self._store(view)}, self.backbone.config
        if with_patches:  # Those of many images would push all else out of the cache.
            is_kept = bool(config.patch_blocks) or self.can_hold_patches(len(images))
            stores[self._patches_record] = self._store(view, config.blocks_for_patches, is_kept)
        digests = np.asarray(images.digests).tolist()
        missing = {index for index, digest in enumerate(digests) if any(digest not in each for each in stores.values())}
        if self._elsewhere and len(missing) >= _FEWEST_SENT:
            fields = np.dtype([field for record in stores for field in record.descr])
            rows = self._elsewhere.rows(self, images.select(missing), view, fields)
        else:
            rows = self.run(images.select(missing), view)
        encoded = iter(tqdm(rows, title, len(missing), unit="img", delay=1))
        for indices in batched(range(len(images)), RECORDS_A_SHARD):
            wanted = [digests[index] for index in indices]
            stored = {record: store.read(wanted) for record, store in stores.items()}
            absent = [i for i in indices if i in missing or any(digests[i] not in each for each in stored.values())]
            damaged = self.run(images.select(set(absent) - missing), view)  # or just removed by another run
            new: dict[np.dtype, dict[int, bytes]] = {record: {} for record in stores}
            for index in absent:
                row = next(encoded if index in missing else damaged)
                for record in (record for record in stores if digests[index] not in stored[record]):
                    new[record][digests[index]] = as_bytes(row, record)
            arrays: dict[str, np.ndarray] = {}
            for record, store in stores.items():
                store.write(new[record])
                found = stored[record] | new[record]
                records = np.frombuffer(bytearray().join(found[digest] for digest in wanted), record)
                arrays |= {name: records[name] for name in record.names or ()}
            yield Features(**arrays)
        if missing:
            next(encoded, None)  # This closes the progress bar.
            trim_store()

    def can_hold_patches(self, images: int) -> bool:
        return images * self._patches_record.itemsize <= _MOST_PATCH_BYTES

    def missing(self, images: Split, view: str = "whole") -> list[int]:
        store = self._store(view)
        return [index for index, digest in enumerate(np.asarray(images.digests).tolist()) if digest not in store]

    def run(self, images: Split, view: str) -> Iterator[EngineOutputs]:
        """Past the store."""
        start, processor = time.monotonic(), self.processor(view)
        if self._decoded and self._decoded.by_digest and self._decoded.processor.settings() == processor.settings():
            images = Split.of(
                map(self._decoded.by_digest.pop, np.asarray(images.digests).tolist(), images), images.labels
            )
        for row in rows_for(images, self.engine, processor, mirrored=view == "mirrored"):
            self.encoded += 1
            self.encoding_seconds += time.monotonic() - start
            yield row
            start = time.monotonic()

    def seconds_per_image(self, images: Split) -> float:
        """On this machine, with decoding."""
        few, processor = images.peek(max(_FEWEST_TIMED, self.engine.batch_size)), self.backbone.image_processor
        warm_up(self.engine, np.zeros((2, processor.num_channels, *processor.output_size), np.uint8))
        start = time.monotonic()
        list(self.run(few, "whole"))
        return (time.monotonic() - start) / len(few)

    def processor(self, view: str) -> Preprocessor:
        processor = self.backbone.image_processor
        if view not in ZOOMS:
            return processor
        larger = {name: round(side / ZOOMS[view]) for name, side in processor.size.items()}
        return processor.changed(size=larger, crop_size=processor.output_size, do_center_crop=True)

    @cached_property
    def network(self) -> NetworkArrays:
        """What an engine is made from."""
        arrays = arrays_of(self.backbone)
        return to_int8(arrays, made_up_pixels(arrays.image_processor)) if self.precision == "int8" else arrays

    @cached_property
    def engine(self) -> Engine:
        model = self.network if self.precision == "int8" else self.backbone
        return engine_for(model, self.device, self.precision, wanted=self._wanted)

    def _store(self, view: str, patch_blocks: Sequence[int] = (), is_kept: bool = True) -> Store:
        """Of the summaries, or of these blocks' patches."""
        config = self.backbone.config
        shaping = [getattr(config, name) for name in (*_SHAPING_OPTIONS, "token_merging", "num_register_tokens")]
        preprocessing = self.processor(view).settings()
        identity = [_VERSION, self._weights_digest, [*shaping, *patch_blocks], preprocessing, view, self.precision]
        return Store(
            "patches" if patch_blocks else "features",
            identity,
            warns=not patch_blocks or bool(config.patch_blocks),
            writes=is_kept,
        )

    @cached_property
    def _weights_digest(self) -> str:
        return arrays_of(self.backbone).trunk_digest()


def as_bytes(row: EngineOutputs, record: np.dtype) -> bytes:
    return np.array(tuple(getattr(row, name) for name in record.names or ()), record).tobytes()
