"""Answer the images of many requests with one engine, which computes while the next images are decoded."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..inference.classifier import Classifier
from ..inference.engines import EngineOutputs
from ..inference.engines.choice import warm_up
from ..inference.engines.workers import worker_count
from ..support.machine import cores

T = TypeVar("T")
_Waiting = tuple[Tensor, asyncio.Future[EngineOutputs]]
_LINGER_SECONDS = 0.02  # how long an idle engine waits for images that are being decoded


class Batcher:
    """Only the event loop's thread touches the queue."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        is_cpu = classifier.engine.device.type == "cpu"
        # On a CPU each core takes its own images. A core that ends its part of one batch goes on with a second.
        self._cores, self._most_running = (worker_count(), 2) if is_cpu else (1, 1)
        self._decoders = ThreadPoolExecutor(min(cores(), 16))
        self._runners = ThreadPoolExecutor(self._most_running)
        self._waiting: deque[_Waiting] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._decoding = 0
        shape = classifier.channels, *classifier.framing.output_size
        warm_up(classifier.engine, torch.zeros(self._cores, *shape, dtype=torch.uint8))

    async def outputs(self, image: bytes) -> EngineOutputs:
        """As a batch of one. An unreadable image raises ImageError, and one whose request is cancelled is not run."""
        loop = asyncio.get_running_loop()
        self._decoding += 1
        try:
            pixels = await self.on_decoder(self._classifier.framing.pixels, image)
        finally:
            self._decoding -= 1
        future: asyncio.Future[EngineOutputs] = loop.create_future()
        self._waiting.append((torch.from_numpy(pixels), future))
        self._start_batches(may_linger=self._decoding > 0)
        loop.call_later(_LINGER_SECONDS, self._start_batches)
        return await future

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
        while self._waiting and len(self._running) < self._most_running:
            size = min(len(self._waiting), self._classifier.engine.batch_size)
            if size >= self._cores:
                size -= size % self._cores
            elif self._running or may_linger:  # Fewer images than cores would share all of them.
                return
            self._start([self._waiting.popleft() for _ in range(size)])

    def _start(self, batch: list[_Waiting]) -> None:
        task = asyncio.create_task(self._run(batch))
        self._running.add(task)
        task.add_done_callback(self._go_on)

    def _go_on(self, finished: asyncio.Task[None]) -> None:
        self._running.remove(finished)
        self._start_batches()

    async def _run(self, batch: list[_Waiting]) -> None:
        images, futures = zip(*batch, strict=True)
        try:
            outputs = await self.on_device(lambda: self._classifier.engine(torch.stack(images)))
        except Exception as error:
            for future in futures:
                if not future.cancelled():
                    future.set_exception(error)
        else:
            for future, row in zip(futures, outputs.rows(), strict=True):
                if not future.cancelled():
                    future.set_result(row.map(lambda each: each[None]))
