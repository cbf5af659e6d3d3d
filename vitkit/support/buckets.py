"""Files on object storage, through pyarrow's file systems, which take their settings from the environment."""

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

_URL = re.compile(r"((?:s3|gs)://[^/]+)/?(.*)", re.DOTALL)
_BUFFER = 2**20


def is_in_bucket(name: Any) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None


def path_of(name: str | Path) -> "AnyPath":
    return BucketPath(str(name).rstrip("/")) if is_in_bucket(name) else Path(name)


@cache
def _opened(bucket: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(bucket)


@dataclass(frozen=True, order=True)
class BucketPath:
    """As much of a `Path` as a job needs. `read_image` takes one for a file that is open."""

    url: str
    _listed: Any = field(default=None, compare=False, repr=False)  # what the listing of its folder said of it

    def __post_init__(self) -> None:
        if "@" in self.url.split("/")[2]:  # They would end up in every row and message.
            raise ValueError("a bucket's address may hold no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")

    def __str__(self) -> str:
        return self.url

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketPath, (self.url,)

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}")

    @property
    def filename(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.rpartition("/")[0])

    def absolute(self) -> "BucketPath":
        return self

    @contextmanager
    def _reached(self) -> Iterator[tuple[Any, str]]:
        """The file system, and the path in it."""
        bucket, key = _URL.findall(self.url)[0]
        try:
            system, root = _opened(bucket)
            yield system, f"{root}/{key}".rstrip("/")
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", self.url) from None
        except OSError as error:
            cure = "check the bucket's name, the keys, the region and AWS_ENDPOINT_URL"
            raise OSError(errno.EIO, f"cannot reach {self.url} ({error}); {cure}") from error

    def _info(self) -> Any:
        with self._reached() as (system, path):
            return self._listed or system.get_file_info(path)

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def stamp(self) -> str:
        """It changes with the content. A listing may give the time more finely than the object itself does."""
        info = self._info()
        return f"{info.size} {info.mtime_ns // 10**9}"

    def iterdir(self) -> Iterator["BucketPath"]:
        from pyarrow.fs import FileSelector

        with self._reached() as (system, path):
            found = system.get_file_info(FileSelector(path, allow_not_found=True))
        return (BucketPath(f"{self.url}/{info.base_name}", info) for info in found)

    def open_raw(self) -> Any:
        """It fetches just the bytes that are asked for."""
        with self._reached() as (system, path):
            return system.open_input_file(path)

    def open(self, mode: str) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(self.open_raw(), _BUFFER)

    def read_bytes(self) -> bytes:
        with self._reached() as (system, path), system.open_input_file(path) as file:
            return bytes(file.read())

    read = read_bytes

    def upload(self, file: Path) -> None:
        """The object appears whole, or not at all."""
        from pyarrow.fs import LocalFileSystem, copy_files

        with self._reached() as (system, path):
            copy_files(str(file.absolute()), path, LocalFileSystem(), system)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._reached() as (system, path):
            system.delete_file(path)

    def replace(self, target: Any) -> None:
        with self._reached() as (system, path), target._reached() as (_, new):
            system.move(path, new)

    def rename(self, target: Any) -> None:
        """Of a folder of files. It takes many steps, and the old folder goes last."""
        for file in self.iterdir():
            with file._reached() as (system, path), (target / file.name)._reached() as (_, new):
                system.copy_file(path, new)
        self.rmdir()

    def rmdir(self) -> None:
        """With whatever it holds."""
        with suppress(FileNotFoundError), self._reached() as (system, path):
            system.delete_dir(path)


AnyPath = Path | BucketPath
