"""The same job on Ray. Every cluster here is started by vitkit's own settings, on loopback."""

import ipaddress
import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import free_port

import vitkit
from vitkit.jobs import cluster, parts, ray_session
from vitkit.jobs.resuming import model_identity

# Starts a cluster of one core, and runs the command against its address in another process.
JOINING = """
import os, sys
import ray.data
from vitkit.cli import main
from vitkit.jobs import ray_session
from_starter, to_joiner = os.pipe()
if not (joiner := os.fork()):
    os.close(to_joiner)
    sys.exit(main([*sys.argv[1:], "--cluster", os.read(from_starter, 100).decode()]))
ray_session.cores = lambda: 1
with ray_session.ray_session("local"):
    os.write(to_joiner, ray.get_runtime_context().gcs_address.encode())
    assert os.waitpid(joiner, 0)[1] == 0
"""


def rows(output):
    return pq.read_table(output).sort_by("id").to_pydict()


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_local_cluster_keeps_to_loopback_and_outlives_a_worker(cli, headed, photos, tmp_path, monkeypatch):
    """The job is begun in one process, continued on Ray, and finished in one process again."""
    images = [file.read_bytes() for file in sorted(photos.rglob("*.png"))] * 8 + [b"no picture"]
    pq.write_table(pa.table({"id": range(len(images)), "image": images}), data := tmp_path / "all.parquet")
    monkeypatch.setattr(parts, "_FEWEST_ROWS", 20)
    vitkit.predict(headed, data, output=(out := tmp_path / "out"), batch_size=20)
    expected, (first, *later) = rows(out), parts.part_files(out)
    for part in later:
        part.unlink()

    command = [sys.executable, "-m", "vitkit", "predict", headed, data, "--output", out, "--resume", "--json"]
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there.
    monkeypatch.setenv("TQDM_DISABLE", "1")
    job = psutil.Popen([*command, "--cluster", "local"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    hosts, programs, killed, deadline = set(), set(), None, time.monotonic() + 200
    while job.poll() is None and time.monotonic() < deadline:
        has_answers = len(parts.part_files(out)) > 1
        with suppress(psutil.NoSuchProcess):
            processes = {each.pid: each for each in (job, *job.children(recursive=True))}
            sockets = (each for each in psutil.net_connections() if each.pid in processes)
            hosts |= {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
            for process in processes.values():
                programs.add(program := " ".join(process.cmdline()))
                if has_answers and not killed and program.startswith("ray::MapWorker"):
                    (killed := process).kill()
        time.sleep(0.2)
    with suppress(psutil.NoSuchProcess):
        job.kill()
    said, logged = job.communicate()
    assert killed and json.loads(said)["kept"] == 20, logged
    assert hosts and all(map(is_loopback, hosts))
    assert any("raylet" in each for each in programs) and not any("dashboard/dashboard.py" in each for each in programs)
    assert "ray" not in logged.lower().replace(str(tmp_path).lower(), "") and len(logged.splitlines()) == 4, logged
    found = rows(out)
    assert found["score"] == pytest.approx(expected["score"], abs=1e-5)
    assert all(found[name] == expected[name] for name in ("id", "label", "status", "error", "source", "row"))
    first.unlink()
    assert vitkit.predict(headed, data, output=out, resume=True).metrics["kept"] == len(images) - 21  # and the error
    assert rows(out)["id"] == expected["id"]


def test_embedding_on_a_cluster_that_is_running(forked, headed, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    command = "embed", headed, "red", "--output", tmp_path / "there"
    forked("-c", JOINING, *command, cwd=photos)
    here = rows(vitkit.embed(headed, photos / "red", output=tmp_path / "here").output)
    assert rows(tmp_path / "there")["embedding"] == [pytest.approx(each, abs=1e-5) for each in here["embedding"]]


def test_a_cluster_out_of_reach_is_named_at_once(cli, headed, photos, tmp_path, monkeypatch):
    def refusal(address):
        return cli("predict", headed, photos, "--output", tmp_path / "out", "--cluster", address, fails=True)

    assert "no Ray cluster answers at 127.0.0.1" in refusal(f"127.0.0.1:{free_port()}")
    assert "HOST:PORT" in refusal("ray://127.0.0.1:10001")
    monkeypatch.setattr(ray_session.importlib.util, "find_spec", lambda name: None)
    assert "vitkit[ray]" in refusal("local") and not (tmp_path / "out").exists()


def test_a_machine_says_what_it_lacks(headed, trained, tmp_path):
    version, identity = vitkit.__version__, model_identity(str(headed))
    assert cluster.what_is_missing(version, str(headed), identity, [str(tmp_path)]) is None
    assert "install vitkit 0.0" in cluster.what_is_missing("0.0", str(headed), identity, [])
    assert "cannot see /no/1.png" in cluster.what_is_missing(version, str(headed), identity, ["/no/1.png"])
    assert "another model" in cluster.what_is_missing(version, str(trained), identity, [])


def test_a_worker_for_each_gpu_or_else_for_each_core():
    nodes = [{"CPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 24, "GPU": 4}]
    assert cluster.pool_for(nodes, None) == (6, 6, 1)
    assert cluster.pool_for(nodes, "cpu") == (44, 1, 0)
    with pytest.raises(ValueError, match="no GPU"):
        cluster.pool_for(nodes[:1], "cuda")
