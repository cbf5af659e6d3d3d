"""Only a 404 means that the Hub lacks a file."""

import pytest
from helpers import tiny_model
from huggingface_hub import constants, snapshot_download

from vitkit import ViTForImageClassification, VitkitImageProcessor

load = ViTForImageClassification.from_pretrained


@pytest.fixture(autouse=True)
def on_the_hub(hub, tmp_path):
    model = tiny_model()
    model.image_processor = VitkitImageProcessor(16, image_mean=[0.3] * 3)
    model.save_pretrained(tmp_path / "model")
    hub.put("me/base", tmp_path / "model")
    with hub.in_this_process():
        yield


@pytest.mark.parametrize("file", ["preprocessor_config.json", "adapter_config.json"])
@pytest.mark.parametrize(("status", "says"), [(429, "429.*slow down"), (503, "503.*slow down"), (None, "connection")])
def test_an_outage_is_no_missing_file(cli, hub, photos, tmp_path, file, status, says):
    hub.faults[file] = status, "slow down", ""
    with pytest.raises(OSError, match=says):
        load("me/base")
    cli("train", photos, "--model", "me/base", "--output", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub.faults["adapter_config.json"] = 404, "", ""
    assert load("me/base").image_processor.image_mean == [0.3] * 3


def test_a_download_that_breaks_off_is_one_line(cli, hub, photos):
    hub.faults["GET .*safetensors"] = None, "", ""
    assert "connection" in cli("predict", "me/base", photos, fails=True)


def test_a_gated_model_gives_the_hubs_reason(cli, hub, photos):
    hub.faults["resolve"] = 403, "Your request is awaiting review", "GatedRepo"
    assert "me/base is gated (Your request is awaiting review)" in cli("predict", "me/base", photos, fails=True)


def test_a_model_that_was_used_before_works_through_an_outage(hub):
    load("me/base")
    hub.faults["."] = 503, "down", ""
    assert load("me/base").image_processor.image_mean == [0.3] * 3


def test_a_downloaded_model_works_offline(hub):
    snapshot_download("me/base")  # The cache then holds no note of the files that are absent.
    hub.repos.clear()
    assert load("me/base", local_files_only=True).image_processor.image_mean == [0.3] * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load("me/base").image_processor.image_mean == [0.3] * 3
