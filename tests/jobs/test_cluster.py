"""The same job on Ray. Every cluster here is started by vitkit's own settings, on loopback."""

import ipaddress
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same_weights, free_port, python, weights

import vitkit
from vitkit.jobs import cluster, parts, ray_session
from vitkit.jobs.listing import file_stamp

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
# The same with a second machine, which is killed once the first answers have come.
TWO_MACHINES = """
import os, sys, time
import ray.data
from ray._private.node import Node
from ray._private.parameter import RayParams
from vitkit.cli import main
from vitkit.jobs import parts, ray_session
(from_starter, to_joiner), (from_joiner, to_starter) = os.pipe(), os.pipe()
if not (joiner := os.fork()):
    os.close(to_joiner)
    os.chdir("desk")
    add = parts.PartWriter.add
    parts.PartWriter.add = lambda *arguments: (os.write(to_starter, b"."), add(*arguments), time.sleep(0.05))
    sys.exit(main([*sys.argv[1:], "--cluster", os.read(from_starter, 100).decode()]))
os.close(to_starter)
ray_session.cores = lambda: 1
for name in "RAY_health_check_initial_delay_ms", "RAY_health_check_period_ms":
    os.environ[name] = "500"
with ray_session.ray_session("local"):
    address = ray.get_runtime_context().gcs_address
    settings = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 2**27}
    settings |= {"include_log_monitor": False, "dashboard_agent_listen_port": 0}
    second = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **settings), head=False)
    os.write(to_joiner, address.encode())
    assert all(os.read(from_joiner, 1) for _ in range(10))
    second.kill_all_processes(check_alive=False, allow_graceful=False)
    print("killed a machine")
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


def test_a_machine_says_what_it_lacks(photos):
    version, stamps = vitkit.__version__, {str(file := photos / "red/0.png"): file_stamp(file)}
    assert cluster._answer(version, cluster.sees_files, [stamps]) is True
    assert cluster._answer(version, cluster.sees_files, [{"/no/1.png": "1 1"}]) is False
    assert "install vitkit 0.0" in cluster._answer("0.0", cluster.sees_files, [stamps])


def test_two_machines_with_only_a_bucket_in_common_and_one_dies(bucket, headed, photos, tmp_path):
    images = [file.read_bytes() for file in sorted(photos.rglob("*.png"))] * 6
    for name, group in ("short", 10), ("long", 1000):
        pq.write_table(pa.table({"image": images}), file := tmp_path / f"{name}.parquet", row_group_size=group)
        bucket.put(f"in/{file.name}", file.read_bytes())
    bucket.put_folder("in", photos)
    shutil.copytree(headed, tmp_path / "desk/model")  # The workers have another working folder.
    command = "predict", "model", f"{bucket.url}/in", "--output", f"{bucket.url}/out"
    done = python("-c", TWO_MACHINES, *command, cwd=tmp_path, env={"HOME": str(tmp_path), "RAY_AUTH_MODE": "token"})
    assert "killed a machine" in done.stdout and "starting 2 workers" in done.stderr
    found = pq.read_table(f"{bucket.name}/out", filesystem=bucket.system).to_pylist()
    colours = sorted(file.parent.name for file in photos.rglob("*.png"))
    assert len(found) == len({row["id"] for row in found}) == 13 * 42 and ".complete" in bucket.names("out")
    assert all(
        row["label"] == (colours[row["row"] % 42] if row["source"] else row["id"].split("/")[-2]) for row in found
    )


def test_training_on_a_cluster_gives_the_model_of_one_process(forked, base, headed, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    done = forked("-c", JOINING, "train", photos, "--model", base, "--output", tmp_path / "there")
    assert "starting 1 workers" in done.stderr and vitkit.cache().images == 42
    assert_same_weights(weights(tmp_path / "there"), weights(headed), 1e-3)


def test_a_gpu_that_never_comes_is_asked_for_and_then_named(forked, headed, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S", "4")
    program = JOINING.replace("[1] == 0", "[1] == 256")
    said = forked("-c", program, "predict", headed, photos, "--output", tmp_path / "out", "--device", "cuda").stderr
    assert "waiting for the cluster to add a machine with a GPU" in said and "Traceback" not in said
    assert "vitkit: error: the cluster gave no answer" in said
