import shutil

import pytest

from vitkit.support.store import Store, shards_in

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
    Store("features", KEY).write({1: bytes(19_000)})
    assert cli("cache")["images"] == 1
    monkeypatch.setenv("VITKIT_CACHE_GIB", str(20_000 / 2**30))
    train()
    assert 1 not in Store("features", KEY) and theirs.items() < files_in(shared).items()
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


def test_records_share_a_file_and_a_cut_one_is_passed_over(shared):
    Store("features", KEY).write(records := {digest: bytes([digest]) * 100 for digest in range(50)})
    (shard,) = shards_in(shared)
    assert Store("features", KEY).read(range(60)) == records and not Store("features", "other").read(range(60))
    shard.write_bytes(shard.read_bytes()[:3000])
    assert not Store("features", KEY).read(range(60))


def test_a_run_that_does_not_fit_says_so_and_keeps_its_first_records(shared, monkeypatch, caplog):
    monkeypatch.setenv("VITKIT_CACHE_GIB", str(25_000 / 2**30))
    for _ in range(2):
        store = Store("features", KEY)
        for digest in range(5):
            store.write({} if store.read([digest]) else {digest: bytes(10_000)})
    assert Store("features", KEY).read(range(5)).keys() == {0, 1} and caplog.text.count("VITKIT_CACHE_GIB") == 2
