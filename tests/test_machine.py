import hashlib
import os
import platform
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny_model

import vitkit
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.support import digests, machine
from vitkit.support.global_state import global_state_kept


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_counts(monkeypatch, tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores() == expected


V1 = {"memory/memory.usage_in_bytes": 700, "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"memory.max": 1000, "memory.current": 700, "memory.stat": "active_file 50\ninactive_file 150"}, 500),
        ("0::/", {"memory.max": "max", "memory.current": 700}, 9000),
        (
            "0::/a/b",
            {"a/memory.max": 900, "a/memory.current": 800, "a/b/memory.max": 500, "a/b/memory.current": 0},
            100,
        ),
        ("4:memory:/docker/id\n0::/", V1 | {"memory/memory.limit_in_bytes": 1000}, 500),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 1000, "memory/job/memory.usage_in_bytes": 1}, 999),
        ("4:memory:/", V1 | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 9000),
        (None, {}, 9000),
    ],
)
def test_a_containers_memory_limit_counts(monkeypatch, tmp_path, own, files, expected):
    for name, content in (files | {"own": own} if own else files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    assert machine.available_memory() == expected


def test_apple_silicons_random_state_is_kept(monkeypatch):
    generator = {"state": "theirs"}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: generator["state"])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: generator.update(state=state))
    with global_state_kept():
        generator["state"] = "ours"
    assert generator["state"] == "theirs"


def test_too_old_a_driver_does_not_stop_the_cpu(monkeypatch, photos, base, tmp_path):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    def current_accelerator(check_available=False):
        return None if check_available else torch.device("cuda")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", too_old)
    state = torch.get_rng_state()
    assert vitkit.train(photos, tmp_path, model=base, device="cpu").accuracy == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("capability", "chosen"), [((6, 1), "cpu"), ((7, 5), "cuda"), ((12, 0), "cuda")])
def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(monkeypatch, caplog, capability, chosen):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "This card")
    assert machine.pick_device().type == chosen and ("too old" in caplog.text) == (chosen == "cpu")


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_FEWEST_BYTES", 1)
    (file := tmp_path / "weights").write_bytes(b"old")
    first, status = digests.digest(file), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert digests.digest(file) == first == hashlib.sha256(b"old").hexdigest()
    time.sleep(0.02)
    file.write_bytes(b"new")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.digest(file) == hashlib.sha256(b"new").hexdigest()
    monkeypatch.setattr(digests, "read_note", lambda subject: first[:-1])
    assert digests.digest(file) == hashlib.sha256(b"new").hexdigest()


def test_without_a_compiler_it_goes_on_uncompiled(monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda _: None)
    engine = TorchEngine(tiny_model(), "cpu", compile=True)
    assert engine(torch.zeros(2, 3, 16, 16, dtype=torch.uint8)).logits.shape == (2, 3)
    assert "C++ compiler" in caplog.text


def test_a_full_memory_halves_the_batch(caplog):
    engine, pixels = TorchEngine(tiny_model(), "cpu"), torch.randint(256, (8, 3, 16, 16))
    expected, read = engine(pixels), engine.model.outputs

    def cramped(values):
        if len(values) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return read(values)

    engine.model.outputs = cramped
    torch.testing.assert_close(engine(pixels), expected)
    assert "smaller batch of 2" in caplog.text


def test_cores_with_images_of_their_own_give_the_same_logits():
    model, pixels = tiny_model(0.02, hidden_size=192), torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8)
    expected, threads = model(model.image_processor.standardize(pixels)).logits, torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(torch.from_numpy(TorchEngine(model, "cpu")(pixels).logits), expected)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_run_refuses_an_old_python_and_leaves_nothing_broken(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "run", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "old").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "old").chmod(0o755)
    env = {"PATH": "/usr/bin:/bin", "PYTHON": str(tmp_path / "old")}
    done = subprocess.run([tmp_path / "run", "demo"], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "Python 3.11 or newer" in done.stderr and not (tmp_path / ".venv").exists()


@pytest.mark.skipif(platform.system() != "Linux" or Path("/dev/nvidiactl").exists(), reason="only there is it a choice")
@pytest.mark.parametrize(("setting", "asks_for_cpu_torch"), [("global.index-url='mine'", False), ("timeout='9'", True)])
def test_run_keeps_to_the_users_package_index(tmp_path, setting, asks_for_cpu_torch):
    shutil.copy(Path(__file__).parents[1] / "run", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    slow_pip = f'if [ "$1" = config ]; then echo "{setting}"; sleep 0.2; echo more; else echo "$@" >> installs; fi'
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name, body in {"python": "true", "vitkit": "true", "pip": slow_pip}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    subprocess.run([tmp_path / "run", "demo"], env={"PATH": "/usr/bin:/bin"}, cwd=tmp_path, check=True)
    assert ("whl/cpu" in (tmp_path / "installs").read_text()) == asks_for_cpu_torch
