"""Answers a second from `vitkit serve` and from `predict`, in turns; or the server's memory over many requests.

python scripts/serve_speed.py MODEL FOLDER [--memory]
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import httpx
import psutil
from common import hardware

from vitkit import Classifier
from vitkit.data.files import walk_images
from vitkit.support.machine import keep_freed_memory, keep_threads_to_cores

IMAGES, ROUNDS, CLIENTS = 96, 5, 8
MEMORY_STEPS, REQUESTS_PER_STEP = 10, 1000


@contextmanager
def server_for(model):
    """Yield a client, and the server's process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vitkit", "serve", model, "--port", str(port), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            yield httpx.Client(base_url=url, timeout=60, trust_env=False), psutil.Process(server.pid)
        finally:
            server.terminate()


def wait_for(client, file):
    start = time.perf_counter()
    client.post("predict", content=Path(file).read_bytes()).raise_for_status()
    return time.perf_counter() - start


def served(client, files, clients):
    """Each request's wait."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(partial(wait_for, client), files))


def rate_of(work):
    start = time.perf_counter()
    results = work()
    return len(results) / (time.perf_counter() - start), results


def speed(client, model, files):
    keep_freed_memory()  # as the command does
    keep_threads_to_cores()
    files = list(islice(cycle(files), IMAGES))
    classifier = Classifier(model)
    predict = partial(classifier.predict, abstain=classifier.training_set is not None)
    predict(files[:32])
    served(client, files[:16], CLIENTS)

    theirs, ours, waits = [], [], []
    for _ in range(ROUNDS):
        theirs.append(rate_of(lambda: predict(files))[0])
        rate, more_waits = rate_of(lambda: served(client, files, CLIENTS))
        ours.append(rate)
        waits += more_waits
    shares = [rate / other for rate, other in zip(ours, theirs, strict=True)]
    print(f"predict: {statistics.median(theirs):.1f} a second")
    print(f"{CLIENTS} clients: {statistics.median(ours):.1f} a second; {described(waits)}")
    print(f"share of predict's rate: {statistics.median(shares):.0%}, from {min(shares):.0%} to {max(shares):.0%}")
    rate, waits = rate_of(lambda: served(client, files[: IMAGES // 2], 1))
    print(f"1 client: {rate:.1f} a second; {described(waits)}")


def described(waits):
    return f"median wait {statistics.median(waits):.2f} s, longest {max(waits):.2f} s"


def memory(client, server, files):
    for step in range(1, MEMORY_STEPS + 1):
        served(client, islice(cycle(files), REQUESTS_PER_STEP), CLIENTS)
        print(f"{step * REQUESTS_PER_STEP:,} requests: {server.memory_info().rss / 1e6:.1f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    files = list(walk_images(args.folder, {}))
    print(hardware())
    with server_for(args.model) as (client, server):
        if args.memory:
            memory(client, server, files)
        else:
            speed(client, args.model, files)


if __name__ == "__main__":
    main()
