import shutil

import numpy as np
import pytest

from vitkit.features.cache import FeatureCache

KEY, DIGEST = "ab" * 12, "cd" * 8
THEIRS = (
    "archives/2019.zip",
    f"archives/{DIGEST}/1234-1700000000000000000/cat.png",
    f"archives/{DIGEST}.lock",
    "archives/vitkit-notes/draft/a.txt",
    f"archives/vitkit-{DIGEST}/{DIGEST}-utf-8/cat.png",
    "features/plan.txt",
    "features/resnet/train.npy",
    f"features/{KEY}/{DIGEST}",
    f"features/{KEY}/{DIGEST}{DIGEST}",
    f"features/{KEY}/{DIGEST}.npy",
)


def files_in(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(folder := tmp_path / "shared"))
    for name in THEIRS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"mine" * 100)
    return folder


@pytest.fixture
def train(cli, photos, base, tmp_path):
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    return lambda: cli("train", archive, "--model", base, "--output", tmp_path / "model", "--overwrite")


def test_only_our_entries_are_counted_evicted_and_cleared(cli, shared, train, monkeypatch):
    theirs = files_in(shared)
    empty = cli("cache")
    assert empty["images"] == empty["bytes"] == empty["archive_bytes"] == 0
    FeatureCache(KEY).put(1, np.ones(5000))
    assert cli("cache")["images"] == 1
    monkeypatch.setenv("VITKIT_CACHE_GIB", str(20_000 / 2**30))
    train()
    assert not FeatureCache(KEY).holds(1) and theirs.items() < files_in(shared).items()
    used = cli("cache")
    assert 15_000 < used["bytes"] <= 20_000 and used["archive_bytes"] > 0
    cli("cache", "--clear")
    assert files_in(shared) == theirs


def test_a_size_of_0_leaves_the_cache_alone(shared, train, monkeypatch):
    train()
    before = files_in(shared)
    monkeypatch.setenv("VITKIT_CACHE_GIB", "0")
    assert train()["accuracy"] == 1
    assert files_in(shared) == before  # Reading a vector would have renewed its time.
