import io
import os
import tarfile
import zipfile

import pytest
from helpers import counts, make_photos

from vitkit.data.archives import unpacked


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zip_of(path, classes, encoding):
    """As Windows and macOS write it: the names' bytes, and no word on their encoding."""

    class Unstated(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), 0

    with zipfile.ZipFile(path, "w") as archive:
        for name in classes:
            archive.writestr(Unstated(f"{name}/1.png"), b"x")
    return path


def names_in(archive, encoding=None):
    return {entry.name for entry in unpacked(archive, encoding).iterdir()}


@pytest.mark.parametrize("classes", ["café,tea", "猫,犬", "кот,да", "żółw"])
def test_utf8_names_need_no_flag(tmp_path, classes):
    assert names_in(zip_of(tmp_path / "a.zip", classes.split(","), "utf-8")) == set(classes.split(","))


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        *[("cp437", each) for each in ("café,tea", "Äpfel,Größe", "45°")],
        *[("cp850", each) for each in ("maçã,pão", "Água")],
        *[("cp932", each) for each in ("猫,犬", "馬,羊", "良品,不良品", "ねこ", "表")],
        *[("gbk", each) for each in ("猫,狗", "苹果")],
        *[("cp866", each) for each in ("кошка,собака", "да", "photo да")],
        *[("cp852", each) for each in ("kočka", "biały", "jabłko,koń")],
        ("cp857", "balık"),  # noqa: RUF001
        ("cp949", "고양이"),
        ("cp1252", "Käse,café"),
    ],
)
def test_other_names_wait_for_their_encoding(tmp_path, encoding, classes):
    archive = zip_of(tmp_path / "a.zip", classes.split(","), encoding)
    with pytest.raises(ValueError, match=r"a\.zip has names that are not in utf-8; pass --encoding"):
        unpacked(archive)
    assert names_in(archive, encoding) == set(classes.split(","))


def test_the_flag_wins_over_names_that_happen_to_be_utf8(tmp_path):
    assert names_in(zip_of(tmp_path / "a.zip", ["猫", "牛"], "gbk"), "gbk") == {"猫", "牛"}


def test_the_encoding_of_a_table_does_not_touch_names_that_state_their_own(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("café/1.png", b"x")
        archive.writestr("tea/1.png", b"x")
    assert unpacked(tmp_path / "a.zip", "utf-16") == unpacked(tmp_path / "a.zip")
    assert names_in(tmp_path / "a.zip", "cp1252") == {"café", "tea"}


def test_a_corrected_encoding_is_used_and_an_unknown_one_refused(tmp_path):
    archive = zip_of(tmp_path / "a.zip", ["кот"], "cp866")
    assert names_in(archive, "cp850") != names_in(archive, "cp866") == {"кот"}
    with pytest.raises(ValueError, match="there is no encoding 'russian'"):
        unpacked(archive, "russian")


def test_a_tar_with_names_that_are_not_utf8_waits_for_their_encoding(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as archive:
        archive.addfile(tarfile.TarInfo("café/1.png"), io.BytesIO())
    with pytest.raises(ValueError, match="pass --encoding"):
        unpacked(tmp_path / "a.tar")
    assert names_in(tmp_path / "a.tar", "latin-1") == {"café"}


def test_a_tar_may_hold_the_binary_attributes_of_macos(tmp_path):
    entry = tarfile.TarInfo("café/1.png")
    entry.pax_headers = {"SCHILY.xattr.com.apple.provenance": b"\1\2\xff".decode(errors="surrogateescape")}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(entry, io.BytesIO())
    assert names_in(tmp_path / "a.tar") == {"café"}


DAMAGES = {
    "a bad header": lambda data, at: data[:at] + b"?" + data[at + 1 :],
    "a header of zeros": lambda data, at: data[:at] + bytes(1024) + data[at + 1024 :],
    "cut between members": lambda data, at: data[:at],
    "cut in a header": lambda data, at: data[: at + 100],
    "cut in a member": lambda data, at: data[: at + 600],
    "two in one": lambda data, at: data + data,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_tar_is_refused(tmp_path, damage):
    with tarfile.open(path := tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(make_photos(tmp_path / "photos", 3), "photos")
    assert counts(path) == {"train": {"blue": 3, "green": 3, "red": 3}}
    with tarfile.open(path) as archive:
        at = archive.getmember("photos/red/0.png").offset
    path.write_bytes(DAMAGES[damage](path.read_bytes(), at))
    with pytest.raises(ValueError, match=r"cannot unpack .*a\.tar"):
        counts(path)


def test_an_archive_replaced_at_the_same_size_and_time_is_read_anew(tmp_path, cache):
    archive = zip_of(tmp_path / "project.tm", ["cat"], "ascii")
    before = archive.stat()
    assert names_in(archive) == {"cat"}
    os.utime(zip_of(archive, ["dog"], "ascii"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert archive.stat().st_size == before.st_size
    assert names_in(archive) == {"dog"} and not list(cache.rglob("cat"))
