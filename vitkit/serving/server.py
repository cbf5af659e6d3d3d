"""Listen on a port, and answer from a thread."""

import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..pages.trying import describe_model
from ..repository import expanded

_GRACE_SECONDS = 5  # for requests that are under way when it stops


@contextmanager
def serving(source: str | Path, host: str, port: int, device: str | None = None) -> Iterator[str]:
    """Yield the page's URL, once it answers."""
    try:
        import fastapi  # noqa: F401
        import uvicorn
    except ImportError:
        raise ImportError("serve needs the extra vitkit[serve]; run `pip install fastapi uvicorn`") from None
    from .answering import Answerer
    from .app import build_app

    with _listening(host, port) as listener, closing(Answerer(source, device)) as answerer:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        app = build_app(answerer, describe_model(source, _name(source)), is_local)
        config = uvicorn.Config(
            app,
            headers=[("Model-Fingerprint", answerer.fingerprint)],  # An open page may outlive this server.
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server, url = uvicorn.Server(config), _url(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise OSError("the server ended as it started; the lines above say why")
                time.sleep(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def wait_for_interrupt() -> None:
    """Until Ctrl+C or `kill`."""
    theirs = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)  # Windows cannot interrupt an endless wait.
    signal.signal(signal.SIGTERM, theirs)


def _name(source: str | Path) -> str:
    folder = Path(expanded(source))
    return folder.resolve().name if folder.is_dir() else str(source)


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}; choose another --port, or check --host") from error
    # asyncio leaves this off for such a socket, and each reply's body would then wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"
