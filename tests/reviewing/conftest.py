import pytest
from helpers import AWKWARD_NAMES, COLOURS, make_photos, picture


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
