"""Of a checkpoint with two towers, only the one for images is downloaded."""

import pytest
import torch
import transformers as hf
from helpers import TINY, perturb, save_towers
from huggingface_hub import constants, scan_cache_dir

from vitkit import ViTModel
from vitkit.formats import downloading
from vitkit.formats.downloading import download_weights

REPO, X = "some/towers", torch.randn(2, 3, 16, 16)
TEXT = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    """Puts a new model on the Hub, and returns its pooled vectors."""

    def put(family="siglip", tag=None, **saving):
        config = hf.AutoConfig.for_model(family, text_config=TEXT | {"vocab_size": 8000}, vision_config=TINY)
        (model := perturb(hf.AutoModel.from_config(config))).save_pretrained(tmp_path / family, **saving)
        hub.put(REPO, tmp_path / family, tag)
        return model.vision_model(X).pooler_output

    monkeypatch.setattr(downloading, "_PIECE_BYTES", 50_000)
    with hub.in_this_process():
        yield put


def assert_opens_as(expected, **options):
    torch.testing.assert_close(ViTModel.from_pretrained(REPO, **options)(X).pooler_output, expected, atol=1e-4, rtol=0)


def share_sent(hub):
    return hub.sent["model.safetensors"] / len(hub.repos[REPO]["model.safetensors"])


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_tower_is_downloaded_once_and_opens_offline(hub, publish, monkeypatch, family):
    expected = publish(family)
    assert_opens_as(expected)
    assert 0 < (first := share_sent(hub)) < 0.15
    assert download_weights(REPO)
    assert_opens_as(expected)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_opens_as(expected)
    assert share_sent(hub) == first and not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_each_revision_has_its_own_tower(publish):
    old = publish(tag="old")
    assert_opens_as(old)
    assert_opens_as(publish())
    assert_opens_as(old, revision="old")


def test_a_new_readme_does_not_fetch_the_tower_again(hub, publish):
    assert_opens_as(expected := publish())
    first, commit = share_sent(hub), hub.sha(REPO)
    hub.repos[REPO]["README.md"] = b"A better card"
    assert_opens_as(expected)
    assert hub.sha(REPO) != commit and share_sent(hub) == pytest.approx(first, abs=1e-3)


def test_a_download_goes_on_from_where_it_broke_off(hub, publish, monkeypatch):
    expected, read, pieces = publish(), downloading._RemoteFile.read, []

    def breaking(remote, start, stop):
        if stop - start > 10_000:
            pieces.append(start)
            if len(pieces) == 3:
                raise KeyboardInterrupt
        return read(remote, start, stop)

    monkeypatch.setattr(downloading, "_PIECE_BYTES", 20_000)
    monkeypatch.setattr(downloading._RemoteFile, "read", breaking)
    with pytest.raises(KeyboardInterrupt):
        download_weights(REPO)
    assert_opens_as(expected)
    assert len(pieces) > 3 and pieces[3] == pieces[2] and len(set(pieces)) == len(pieces) - 1


def test_the_whole_file_serves_if_it_is_there(hub, publish):
    expected = publish()
    assert download_weights(REPO, with_text_tower=True)
    assert_opens_as(expected)
    assert share_sent(hub) == 1


@pytest.mark.parametrize("flags", [(), ("--time-limit", 0.02), ("--classes", "blue,green,red")])
def test_train_downloads_the_text_tower_only_for_class_names(cli, hub, photos, tmp_path, flags):
    hub.put(REPO, save_towers(tmp_path / "towers", "siglip"))
    with hub.in_this_process():
        cli("train", photos, "--model", REPO, "--output", tmp_path / "model", *flags)
    assert share_sent(hub) == 1 if "--classes" in flags else 0 < share_sent(hub) < 0.9


def test_a_server_without_ranges_sends_the_whole_file(hub, publish):
    hub.serves_ranges = False
    assert_opens_as(publish())


def test_shards_are_downloaded_whole(publish):
    assert_opens_as(publish(max_shard_size="500KB"))


def test_a_download_that_breaks_off_leaves_nothing(hub, publish, tmp_path):
    expected, files = publish(), hub.repos[REPO]
    files["model.safetensors"], whole = files["model.safetensors"][:-10], files["model.safetensors"]
    with pytest.raises(OSError, match="truncated"):
        download_weights(REPO)
    assert not list(tmp_path.glob("hf-home/**/*tower.safetensors"))
    files["model.safetensors"] = whole
    hub.faults["GET .*safetensors"] = 503, "down for repairs", ""
    with pytest.raises(OSError, match="the Hub answered 503"):
        download_weights(REPO)
    hub.faults.clear()
    assert_opens_as(expected)
