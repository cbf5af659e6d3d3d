"""Which requests get in: those from the right place, of a bearable size, while there is room."""

import asyncio
import ipaddress
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

T = TypeVar("T")
MOST_MEGABYTES, MOST_WAITING = 50, 100
MOST_BYTES = MOST_MEGABYTES * 2**20
TOO_LARGE = f"the file is larger than the limit of {MOST_MEGABYTES} MB; shrink it, or use `vitkit predict`"
_MOST_JSON_BYTES = MOST_BYTES * 7 // 5  # Base64 adds a third, and may come in lines.
_MOST_HELD_BYTES = 8 * MOST_BYTES
_MOST_SILENT_SECONDS = 20


def require_own_site(request: Request, is_local: bool) -> None:
    """A browser lets any web site send requests to its computer, also under a name that the site points there."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if is_local and not _is_own_computer(host):
        raise HTTPException(
            403, "this server answers only as localhost or 127.0.0.1; use that, or start it with --host"
        )
    # Behind a proxy the two headers differ, and only the browser can tell that the page is ours.
    is_own_page = origin is None or origin.partition("://")[2] == host
    if not (is_own_page or request.headers.get("sec-fetch-site") == "same-origin"):
        raise HTTPException(403, "this server answers no other web site; use its own page, or call it from a program")


def _is_own_computer(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Admission:
    """A request takes room for the bytes that have come, and a place once all have. So a slow one holds up no other."""

    def __init__(self) -> None:
        self.waiting = self._held_bytes = 0

    async def answer(self, request: Request, work: Callable[[bytes], Awaitable[T]]) -> T:
        """The result of `work` on the request's body."""
        chunks: list[bytes] = []
        size = 0
        try:
            async for chunk in self._chunks(request):
                chunks.append(chunk)
                size += len(chunk)
                self._held_bytes += len(chunk)
            self._require_room()
            body = b"".join(chunks)
            chunks.clear()
            return await self._while_connected(request, work(body))
        finally:
            chunks.clear()  # A traceback would keep them.
            self._held_bytes -= size

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        room = _MOST_JSON_BYTES if "json" in request.headers.get("content-type", "") else MOST_BYTES
        stated = int(request.headers.get("content-length", 0))
        if stated > room:
            raise HTTPException(413, TOO_LARGE)
        self._require_room(stated)
        stream = request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), _MOST_SILENT_SECONDS):
                room -= len(chunk)
                if room < 0:
                    raise HTTPException(413, TOO_LARGE)
                self._require_room(len(chunk))
                yield chunk
        except TimeoutError:
            message = f"nothing came for {_MOST_SILENT_SECONDS} seconds; send the image again"
            raise HTTPException(408, message, {"Connection": "close"}) from None

    def _require_room(self, more_bytes: int = 0) -> None:
        if self.waiting >= MOST_WAITING or self._held_bytes + more_bytes > _MOST_HELD_BYTES:
            raise HTTPException(429, "too many images are waiting; try again in a moment", {"Retry-After": "1"})

    async def _while_connected(self, request: Request, work: Awaitable[T]) -> T:
        self.waiting += 1
        # After the body, the only message left is that the client has gone.
        result, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([result, gone], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            self.waiting -= 1
            result.cancel()
            gone.cancel()
            del result  # Its exception's traceback holds this frame, and the body would wait for the collector.
