"""Encode a training run's images on a cluster, as a job whose rows go to the feature store."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from ..data.inputs import Input
from ..data.splits import Split
from ..features.encoder import Encoder, as_bytes
from ..formats.arrays import NetworkArrays
from ..formats.network_graph import Wanted
from ..heads.out_of_distribution import Drift
from ..image_reading import ImageError
from ..inference.drivers import Driver, Outcome
from ..inference.engines import Engine, EngineOutputs, openvino
from ..inference.engines.choice import engine_for
from ..inference.streaming import stream_batches
from ..preprocessor import Preprocessor
from .cluster import Cluster, joined_cluster
from .listing import Listing
from .ray_session import require_reachable


@contextmanager
def encoding_on(address: str, device: str | None) -> Iterator["ClusterEncoding"]:
    require_reachable(address)
    with joined_cluster(address, device) as cluster:
        yield ClusterEncoding(cluster)


@dataclass(frozen=True)
class ClusterEncoding:
    cluster: Cluster

    def can_run(self, precision: str) -> bool:
        return self.cluster.device == "cpu" and self.cluster.all_say(openvino.can_run, precision)

    def rows(self, encoder: Encoder, images: Split, view: str, record: np.dtype) -> Iterator[EngineOutputs]:
        driver = FeatureDriver("", {}, encoder.network, encoder.precision, encoder.processor(view), view, record)
        named = (fspath(image) if isinstance(image, PathLike) else image for image in images)
        with tempfile.TemporaryDirectory() as scratch:
            listing = Listing(Path(scratch, "inputs"), Path(scratch, "images"))
            listing.write((Input(index, "", image) for index, image in enumerate(named)), iter)
            with closing(self.cluster.chunks(driver, listing, [(0, listing.count)], in_order=True)) as chunks:
                answered = (row for chunk in chunks for row in chunk.table.to_pylist())
                for index in range(listing.count):
                    row: dict[str, Any] = next(answered, {"id": None})
                    if row["id"] != index or row["error"]:
                        fault = row["error"] if row["id"] == index else "out of reach; check its drive"
                        raise ImageError(f"{images.describe(index)}: {fault}")
                    (features,) = np.frombuffer(row["features"], record)
                    yield EngineOutputs(**{name: features[name] for name in record.names or ()})


@dataclass(frozen=True)
class FeatureDriver(Driver):
    backbone: NetworkArrays
    precision: str
    processor: Preprocessor
    view: str
    record: np.dtype

    @property
    def keys(self) -> list[str]:
        return ["features"]

    def settings(self) -> dict[str, Any]:
        return {"the command": "train", "--precision": self.precision}

    def _read_model(self) -> None:
        """It was given one."""

    @cached_property
    def _engine(self) -> Engine:
        return engine_for(self.backbone, self.speed["device"], self.precision, wanted=Wanted(features_only=True))

    def _outcomes(self, images: Iterable[Any], drift: Drift | None) -> Iterator[list[Outcome]]:
        for batch in stream_batches(self._engine, self.processor, images, mirrored=self.view == "mirrored"):
            yield batch.results(lambda outputs: [{"features": as_bytes(row, self.record)} for row in outputs.rows()])
