"""onnxruntime-web, which a site carries with it. It comes once from the npm registry, and must have a known hash."""

import base64
import gzip
import hashlib
import io
import logging
import os
import re
import tarfile
import tempfile
from functools import cache
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from ..formats.runtime import import_onnxruntime
from ..support.machine import cache_folder, cache_limit
from ..support.outputs import writing

SCRIPT, BINARY, NOTICES = FILES = "onnxruntime.js", "onnxruntime.bin", "onnxruntime-licence.txt"
_PACKAGE, _VERSION = "onnxruntime-web", "1.31.1"
_SHA512 = "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
_ARCHIVE = f"{_PACKAGE}-{_VERSION}.tgz"
_MOST_BYTES = 2**26
logger = logging.getLogger("vitkit")


@cache
def runtime_files() -> dict[str, bytes]:
    """The binary is gzipped to a quarter. Under the name .gz, some hosts would unpack it on the way, and others not."""
    with tarfile.open(fileobj=io.BytesIO(fetch_archive())) as archive:
        binary = _member(archive, "ort-wasm-simd-threaded.wasm")
        script = _member(archive, "ort.wasm.bundle.min.mjs")
    library = Path(str(import_onnxruntime().__file__)).parent  # The npm package leaves out the notices of the two.
    notices = b"\n".join((library / name).read_bytes() for name in ("LICENSE", "ThirdPartyNotices.txt"))
    # Pages from before the checksums know the files by length alone. At level 6, a cached one would take new files.
    return {SCRIPT: script, BINARY: gzip.compress(binary, 7, mtime=0), NOTICES: notices}


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    file = archive.extractfile(next(each for each in archive if each.name == f"package/dist/{name}"))
    assert file is not None
    return file.read()


def fetch_archive() -> bytes:
    kept = cache_folder() / _ARCHIVE
    if kept.is_file() and _is_genuine(content := kept.read_bytes()):
        return content
    registry = _registry()
    host = urlsplit(registry).hostname  # The rest may hold a password.
    cure = (
        f"check the network and npm's registry setting, or put the file of `npm pack {_PACKAGE}@{_VERSION}` at {kept}"
    )
    logger.info(f"Downloading {_PACKAGE} {_VERSION} (35 MB) from {host}")
    try:
        with urlopen(f"{registry.rstrip('/')}/{_PACKAGE}/-/{_ARCHIVE}", timeout=30) as reply:
            content = reply.read(_MOST_BYTES)
    except (OSError, HTTPException, ValueError) as error:
        reason = error if isinstance(error, OSError) else type(error).__name__
        raise OSError(f"a site needs {_PACKAGE}, which {host} did not send ({reason}); {cure}") from None
    if not _is_genuine(content):
        raise OSError(f"what {host} sent as {_ARCHIVE} has the wrong hash; {cure}")
    if cache_limit():
        _keep(content, kept)
    return content


def _is_genuine(content: bytes) -> bool:
    return hashlib.sha512(content).digest() == base64.b64decode(_SHA512)


def _keep(content: bytes, file: Path) -> None:
    """Another export may be doing the same."""
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, file.name)
            draft.write_bytes(content)
            draft.replace(file)


def _registry() -> str:
    """As npm finds it: in a variable, in the project's .npmrc, or in the user's."""
    variables = {name.lower(): value for name, value in os.environ.items()}
    if variables.get("npm_config_registry"):
        return variables["npm_config_registry"]
    for file in Path(".npmrc"), Path(variables.get("npm_config_userconfig") or Path.home() / ".npmrc"):
        text = file.read_text("utf-8", "replace") if file.is_file() else ""
        if settings := re.findall(r"""(?m)^\s*registry\s*=\s*["']?([^\s"']+)""", text):
            return os.path.expandvars(settings[-1])
    return "https://registry.npmjs.org"
