"""Answer the images of many requests with one engine, which computes while the next images are decoded."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ..inference.classifier import Classifier
from ..inference.engines import EngineOutputs
from ..inference.engines.choice import warm_up
from ..support.machine import computing_cores, cores

T = TypeVar("T")
_Place = tuple[asyncio.Future[EngineOutputs], int]  # a batch that has started, and an image's row in it
_Waiting = tuple[np.ndarray, asyncio.Future[_Place]]
_LINGER_SECONDS = 0.02  # how long an idle engine waits for images that are being decoded


class Batcher:
    """Only the event loop's thread touches the queue."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        is_cpu = classifier.engine.device == "cpu"
        # On a CPU each core takes its own images. A core that ends its part of one batch goes on with a second.
        self._cores, self._most_running = (computing_cores(), 2) if is_cpu else (1, 1)
        self._decoders = ThreadPoolExecutor(min(cores(), 16))
        self._runners = ThreadPoolExecutor(self._most_running)
        self._waiting: deque[_Waiting] = deque()
        self._running = self._decoding = 0
        shape = classifier.channels, *classifier.processor.output_size
        warm_up(classifier.engine, np.zeros((self._cores, *shape), np.uint8))

    async def outputs(self, image: bytes) -> EngineOutputs:
        """As a batch of one. An unreadable image raises ImageError, and one whose request is cancelled is not run."""
        loop = asyncio.get_running_loop()
        self._decoding += 1
        try:
            pixels = await self.on_decoder(self._classifier.processor.pixels, image)
        finally:
            self._decoding -= 1
        started: asyncio.Future[_Place] = loop.create_future()
        self._waiting.append((pixels, started))
        self._start_batches(may_linger=self._decoding > 0)
        loop.call_later(_LINGER_SECONDS, self._start_batches)
        batch, row = await started
        outputs = await asyncio.shield(batch)  # Other requests share it.
        return outputs.map(lambda each: each[row : row + 1])

    async def on_decoder(self, work: Callable[..., T], *arguments: Any) -> T:
        """Few threads decode, so that only a few images are in memory at their full size."""
        return await asyncio.wrap_future(self._decoders.submit(work, *arguments))

    async def on_device(self, work: Callable[..., T], *arguments: Any) -> T:
        """An accelerator is used from one thread only."""
        return await asyncio.wrap_future(self._runners.submit(work, *arguments))

    def close(self) -> None:
        for pool in self._decoders, self._runners:
            pool.shutdown(cancel_futures=True)

    def _start_batches(self, may_linger: bool = False) -> None:
        self._waiting = deque(each for each in self._waiting if not each[1].cancelled())
        while self._waiting and self._running < self._most_running:
            size = min(len(self._waiting), self._classifier.engine.batch_size)
            if size >= self._cores:
                size -= size % self._cores
            elif self._running or may_linger:  # Fewer images than cores would share all of them.
                return
            self._start([self._waiting.popleft() for _ in range(size)])

    def _start(self, waiting: list[_Waiting]) -> None:
        images = [image for image, _ in waiting]
        batch = asyncio.wrap_future(self._runners.submit(lambda: self._classifier.engine(np.stack(images))))
        batch.add_done_callback(self._go_on)
        self._running += 1
        for row, (_, started) in enumerate(waiting):
            started.set_result((batch, row))

    def _go_on(self, _: object) -> None:
        self._running -= 1
        self._start_batches()
