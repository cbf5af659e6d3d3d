"""Many clients at once, and clients that are slow, greedy or gone."""

import gc
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from helpers import AWKWARD_NAMES, free_port

from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.serving import admission, batching
from vitkit.serving.server import serving

CLIENT = httpx.Client(timeout=30, trust_env=False)


@pytest.fixture
def image(desk):
    return (desk / "files/turned.jpg").read_bytes()


@pytest.fixture
def engine(url, monkeypatch):
    """It computes only once `may_go` is set, and notes the size of each batch."""
    engine, run = SimpleNamespace(may_go=threading.Event(), sizes=[]), TorchEngine.__call__

    def held(self, pixels):
        engine.sizes.append(len(pixels))
        assert engine.may_go.wait(30)
        return run(self, pixels)

    monkeypatch.setattr(TorchEngine, "__call__", held)
    yield engine
    engine.may_go.set()


def post(url, body, **options):
    return CLIENT.post(f"{url}predict", content=body, **options)


def until_waiting(url, count):
    deadline = time.monotonic() + 20
    while CLIENT.get(f"{url}health").json()["waiting"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    time.sleep(0.2)  # They are decoded.


def begun(url, length, sent=b""):
    """A connection that has sent the start of a request."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=20)
    connection.sendall(b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (length, sent))
    return connection


def test_requests_share_batches_and_each_gets_its_own_answer(desk, url, engine):
    names = AWKWARD_NAMES * 4
    bodies = [(desk / "photos" / name / f"{i}.png").read_bytes() for i, name in enumerate(names)]
    with ThreadPoolExecutor(13) as clients:
        replies = clients.map(lambda body: post(url, body), [*bodies[:6], b"bad", *bodies[6:]])
        until_waiting(url, 12)
        engine.may_go.set()
        replies = list(replies)
    assert replies.pop(6).status_code == 400
    assert tuple(reply.json()[0]["label"] for reply in replies) == names
    assert sum(engine.sizes) == 12 and len(engine.sizes) <= 4


def test_batches_fill_every_core(desk, image, engine, monkeypatch):
    monkeypatch.setattr(batching, "computing_cores", lambda: 4)
    engine.may_go.set()
    with serving(desk / "<b>model", "127.0.0.1", free_port()) as url, ThreadPoolExecutor(11) as clients:
        engine.may_go.clear()
        engine.sizes.clear()
        replies = [clients.submit(post, url, image)]
        until_waiting(url, 1)
        replies += [clients.submit(post, url, image) for _ in range(10)]
        until_waiting(url, 11)
        engine.may_go.set()
        assert all(reply.result().is_success for reply in replies)
    assert engine.sizes == [1, 4, 4, 2]


def test_a_full_queue_gets_429_and_those_who_leave_free_it(url, image, engine):
    connections = [begun(url, len(image), image) for _ in range(admission.MOST_WAITING)]
    until_waiting(url, admission.MOST_WAITING)
    reply = post(url, image)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1") and "waiting" in reply.json()["error"]
    begun_before = sum(engine.sizes)
    for connection in connections:
        connection.close()
    until_waiting(url, 0)
    engine.may_go.set()
    assert post(url, image).is_success
    assert sum(engine.sizes) == begun_before + 1 < admission.MOST_WAITING


def test_waiting_bodies_have_bounded_room(url, image, engine, monkeypatch):
    monkeypatch.setattr(admission, "_MOST_HELD_BYTES", 3 * len(image) - 1)
    with ThreadPoolExecutor(2) as clients:
        replies = [clients.submit(post, url, image) for _ in range(2)]
        until_waiting(url, 2)
        assert post(url, image).status_code == post(url, iter([image])).status_code == 429
        engine.may_go.set()
        assert all(reply.result().is_success for reply in replies)
    assert all(post(url, image).is_success for _ in range(4))


def test_a_large_body_gets_413(url, image):
    with begun(url, admission.MOST_BYTES + 1) as connection:  # It has sent none of it.
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    full = image.ljust(admission.MOST_BYTES, b"\0")
    assert post(url, full).is_success
    for reply in post(url, iter([full, b"\0"])), post(url, full + b"\0", headers={"Content-Type": "application/json"}):
        assert reply.status_code == 413 and "50 MB" in reply.json()["error"]


def test_slow_clients_hold_up_no_other(url, image, monkeypatch, caplog):
    slow = [begun(url, admission.MOST_BYTES, image) for _ in range(admission.MOST_WAITING + 1)]
    assert post(url, image).is_success
    for connection in slow:
        connection.close()
    monkeypatch.setattr(admission, "_MOST_SILENT_SECONDS", 0.1)
    with begun(url, 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    assert not caplog.records


@pytest.mark.parametrize("is_readable", [True, False])
def test_no_body_is_kept(url, image, is_readable):
    """Not even until the next collection, which counts objects and not their bytes."""
    body = (image if is_readable else b"notes").ljust(2**20, b"\0")
    post(url, body)
    gc.disable()
    tracemalloc.start()
    try:
        assert all(post(url, body).is_success == is_readable for _ in range(20))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 5 * 2**20
