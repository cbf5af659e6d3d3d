"""Answers a second from `vitkit serve`, and the wait for each, with one client and with eight.

python scripts/serve_speed.py MODEL FOLDER
"""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
from common import hardware

from vitkit.data.files import walk_images

REQUESTS = 48


def wait_for(client, file):
    start = time.perf_counter()
    (path,) = client.post("/gradio_api/upload", files={"files": (Path(file).name, Path(file).read_bytes())}).json()
    reply = client.post(
        "/gradio_api/api/predict", json={"data": [[{"path": path, "meta": {"_type": "gradio.FileData"}}]]}
    )
    assert reply.json()["data"][0][0]["predictions"]
    return time.perf_counter() - start


def main(model, folder):
    files = list(walk_images(folder, {}))[:REQUESTS]
    print(hardware())
    with subprocess.Popen([sys.executable, "-m", "vitkit", "serve", model, "--json"], stdout=subprocess.PIPE) as server:
        try:
            client = httpx.Client(base_url=json.loads(server.stdout.readline())["url"], timeout=60, trust_env=False)
            wait_for(client, files[0])
            for clients in 1, 8:
                start = time.perf_counter()
                waits = list(ThreadPoolExecutor(clients).map(partial(wait_for, client), files))
                rate = len(files) / (time.perf_counter() - start)
                wait = f"median wait {statistics.median(waits):.2f} s, longest {max(waits):.2f} s"
                print(f"{clients} clients: {rate:.1f} a second; {wait}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
