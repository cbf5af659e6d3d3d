"""A Hub repository that we push to: who can see it, what it holds, and which of that is ours."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ..repository import is_lost_connection, is_our_code
from ..support.digests import digest
from ..support.ownership import CARD, RECEIPT, read_receipt

_CURES = {
    401: "your token was rejected; run `hf auth login` again",
    402: "that needs a paid plan; see your account's billing settings",
    403: "check that your token has permission to write there, and that your storage quota has room",
}


class Visibility(StrEnum):
    PRIVATE = "private"
    GATED = "gated"
    PROTECTED = "protected"  # a Space whose files are private, and whose app is public
    PUBLIC = "public"

    @classmethod
    def of(cls, info: Any) -> "Visibility":
        """From the Hub's description of a model or a Space."""
        if getattr(info, "visibility", None) == cls.PROTECTED:  # Only a Space has it, and is then `private` too.
            return cls.PROTECTED
        if info.private:
            return cls.PRIVATE
        return cls.GATED if info.gated else cls.PUBLIC


@dataclass(frozen=True)
class Remote:
    repo: str  # in full
    kind: str  # "model" or "space"
    visibility: Visibility
    head: str | None  # the commit that `files` were listed after
    files: dict[str, RepoFile]
    scratch: Path

    @classmethod
    def create(cls, repo: str, private: bool | None, scratch: Path, kind: str = "model") -> "Remote":
        """Or open, if it exists; it then keeps its visibility. This proves that we may write to it."""
        if get_token() is None:
            raise PermissionError(f"cannot push to {repo} without a Hub token; run `hf auth login` or set HF_TOKEN")
        api, sdk = HfApi(), "static" if kind == "space" else None
        with naming_push_faults(repo, kind):
            repo = api.create_repo(repo, private=private, exist_ok=True, repo_type=kind, space_sdk=sdk).repo_id
            api.preupload_lfs_files(repo, [CommitOperationAdd(CARD, b"\n")], repo_type=kind)  # Uploads nothing.
            wanted: Any = ["sha", "private", "visibility" if kind == "space" else "gated"]
            info = api.repo_info(repo, repo_type=kind, expand=wanted)
            entries = api.list_repo_tree(repo, recursive=True, repo_type=kind)
            files = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
        scratch.mkdir(exist_ok=True)
        return cls(repo, kind, Visibility.of(info), info.sha, files, scratch)

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{'spaces/' if self.kind == 'space' else ''}{self.repo}"

    @property
    def title(self) -> str:
        return _title(self.repo, self.kind)

    def read(self, name: str) -> bytes:
        return self._download(name).read_bytes()

    def is_our_code(self, name: str) -> bool:
        return not self.files[name].lfs and is_our_code(self._download(name))

    def written(self, new: dict[str, Path]) -> set[str]:
        """The files that are the same as `new` ones, or by its receipt still as a push left them."""
        ours = {name for name in self.files.keys() & new.keys() if self._holds(name, new[name])}
        if RECEIPT not in self.files:
            return ours
        receipt = read_receipt(self._download(RECEIPT))
        ours |= {name for name in (receipt.keys() & self.files.keys()) - ours if self._digest(name) == receipt[name]}
        return ours | {RECEIPT}

    def commit(self, files: dict[str, Path], deletions: set[str]) -> None:
        """The Hub refuses it if someone has changed the repository since we looked."""
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(files)),
            *(CommitOperationDelete(name) for name in sorted(deletions)),
        ]
        with naming_push_faults(self.repo, self.kind):
            HfApi().create_commit(
                self.repo, operations, repo_type=self.kind, parent_commit=self.head, commit_message="Upload model"
            )

    def _holds(self, name: str, file: Path) -> bool:
        """With no download."""
        entry = self.files[name]
        if entry.size != file.stat().st_size:
            return False
        if entry.lfs:
            return entry.lfs.sha256 == digest(file)
        blob = b"blob %d\0" % entry.size + file.read_bytes()  # as git hashes it
        return entry.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()

    def _digest(self, name: str) -> str:
        """The Hub states that of a large file."""
        large = self.files[name].lfs
        return large.sha256 if large else digest(self._download(name))

    def _download(self, name: str) -> Path:
        with naming_push_faults(self.repo, self.kind):
            return Path(HfApi().hf_hub_download(self.repo, name, repo_type=self.kind, cache_dir=self.scratch / "cache"))


def _title(repo: str, kind: str) -> str:
    return f"the Space {repo}" if kind == "space" else repo


@contextmanager
def naming_push_faults(repo: str, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise ValueError(f"{repo!r} is not a valid repository name; use the form your-name/model-name") from None
    except Exception as error:
        cause = _cause(error)
        if cause is None:
            raise
        raise OSError(f"cannot push to {_title(repo, kind)}: {cause}") from error


def _cause(error: BaseException | None) -> str | None:
    """The client wraps the faults of a download or of a large upload in errors of its own."""
    if error is None:
        return None
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        reason = f" ({error.server_message})" if error.server_message else ""
        return f"the Hub answered {status}{reason}; {_CURES.get(status, 'try `vitkit push` again later')}"
    if is_lost_connection(error):
        return f"could not reach {constants.ENDPOINT}; check the network"
    return _cause(error.__cause__)
