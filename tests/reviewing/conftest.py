from pathlib import Path

import pytest
from helpers import AWKWARD_NAMES, COLOURS, make_photos, picture

from vitkit.data.sources import load_data


@pytest.fixture
def hurried(tmp_path):
    """Two photos are in the wrong folder."""
    photos = make_photos(tmp_path / "photos/train", 20, AWKWARD_NAMES)
    first, second, third = (photos / name for name in AWKWARD_NAMES)
    (first / "0.png").rename(second / "<img src=x onerror=alert(1)> 照片.png")
    (second / "1.png").rename(third / "wrong.png")
    make_photos(tmp_path / "photos/test", 1, AWKWARD_NAMES)
    return photos.parent


@pytest.fixture
def new_photos(tmp_path):
    """Ten of each colour, which their names give away."""
    folder = tmp_path / "new"
    folder.mkdir()
    for number, (name, colour) in enumerate(COLOURS.items()):
        for i in range(10):
            picture(colour, 7000 + 100 * number + i).save(folder / f"{name}-{i}.png")
    return folder


@pytest.fixture
def tab(page):
    """A page that can have another tab beside it. Its scripts must not fail, nor show an alert or reach out."""
    context, faults = page.context.browser.new_context(), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("dialog", lambda dialog: (faults.append(dialog.type), dialog.accept()))
    context.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))
    context.set_default_timeout(10_000)
    yield context.new_page()
    assert faults == []


@pytest.fixture
def save(tab):
    def save(manifest):
        """Each file's labels, as `train` reads them."""
        with tab.expect_download() as download:
            tab.click("#save")
        download.value.save_as(manifest)
        splits = load_data(manifest).splits.values()
        rows = (row for split in splits for row in zip(split, split.labels, strict=True))
        return {Path(file).absolute().relative_to(manifest.parent).as_posix(): list(labels) for file, labels in rows}

    return save
