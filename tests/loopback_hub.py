"""Enough of the Hugging Face Hub, on 127.0.0.1, for the real client to push and download."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import yaml

_ORIGIN = "some/origin"  # The public model that the card of the `base` fixture names.
_LARGE = ".safetensors", ".bin"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.commits, self.private = {}, {}, [], set()
        self.versions, self.tags = {}, {}  # commit -> files; (repository, name) -> commit
        self.gated, self.protected, self.downloads = set(), set(), []
        self.refuse_commits, self.serves_ranges = False, True
        self.sent = Counter()  # file name -> bytes
        self.faults = {}  # a pattern of "METHOD path body" -> status, message and error code; no status hangs up
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "writer", "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        self.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def in_this_process(self):
        """The client has read the environment already, so its constants change too."""
        from huggingface_hub import constants, file_download
        from huggingface_hub.hf_api import api
        from huggingface_hub.utils import _http
        from transformers.utils.hub import hf_api

        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": f"{self.env['HF_HOME']}/hub",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        clients = api, hf_api()  # Before the change, since they outlive it.
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.env.items():
                patch.setenv(name, value)
            for name, value in settings.items():
                patch.setattr(constants, name, value)
            for client in clients:
                patch.setattr(client, "endpoint", self.url)
            for module in _http, file_download:  # They wait before they try again.
                patch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))
            yield self

    def sha(self, repo):
        sha = hashlib.sha1(repr((repo, sorted(self.repos[repo].items()))).encode()).hexdigest()
        self.versions.setdefault(sha, dict(self.repos[repo]))
        return sha

    def put(self, repo, folder, tag=None):
        """Make a folder's files the repository's, without the client."""
        files = (file for file in folder.rglob("*") if file.is_file())
        self.repos[repo] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        if tag:
            self.tags[repo, tag] = self.sha(repo)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content=b"", status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent[self.path.rpartition("/")[2]] += len(content)
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def failed(self, body=b""):
        for pattern, (status, message, code) in self.server.faults.items():
            if re.search(pattern, f"{self.command} {self.path} {body.decode()}"):
                if status:
                    self.reply({"error": message}, status, X_Error_Message=message, X_Error_Code=code)
                return True
        return False

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply()

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.body()
        if self.failed(body):
            return None
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != "Bearer writer" or ("/commit/" in path and hub.refuse_commits):
            return self.reply({"error": "no write access"}, 403)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
            repo = f"spaces/{repo}" if asked.get("type") == "space" else repo
            if repo not in hub.repos and (asked.get("private") or asked.get("visibility") == "private"):
                hub.private.add(repo)
            hub.repos.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in path:
            asked, files = json.loads(body), hub.repos[re.fullmatch(r"/api/(?:models/)?(.+)/preupload/.+", path)[1]]
            ignored = (asked.get("gitIgnore") or files.get(".gitignore", b"").decode()).splitlines()
            names = [file["path"] for file in asked["files"]]
            modes = {name: "lfs" if name.endswith(_LARGE) else "regular" for name in names}
            return self.reply(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": f"/{n}" in ignored} for n, m in modes.items()]}
            )
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.reply(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in objects]}
            )
        repo = re.fullmatch(r"/api/(?:models/)?(.+)/commit/.+", path)[1]
        for line in map(json.loads, body.splitlines()):
            if line["key"] in ("file", "lfsFile"):
                value = line["value"]
                hub.repos[repo][value["path"]] = (
                    hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
            elif line["key"] == "deletedFile":
                del hub.repos[repo][line["value"]["path"]]
        hub.commits.append((repo, set(hub.repos[repo])))
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{hub.sha(repo)}", "commitOid": hub.sha(repo)})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if self.failed():
            return None
        if path == f"/api/models/{_ORIGIN}":
            return self.reply({"id": _ORIGIN, "private": False, "gated": False})
        match = re.fullmatch(
            r"(/api(?:/models|/datasets)?|/datasets)?/((?:spaces/)?[^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path
        )
        if not match or match[2] not in hub.repos:
            return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        _, repo, action, revision, name = match.groups()
        sha = revision if revision in hub.versions else hub.tags.get((repo, revision)) or hub.sha(repo)
        if revision not in (None, "main", sha) and (repo, revision) not in hub.tags:
            return self.reply({"error": "no such revision"}, 404, X_Error_Code="RevisionNotFound")
        files = hub.versions[sha]
        if action == "tree":
            return self.reply([_entry(n, content) for n, content in files.items() if n.startswith(name)])
        if action != "resolve":
            header = re.match(rb"---\n(.*?)\n---", files.get("README.md", b""), re.S)
            info = {"id": repo, "sha": sha, "tags": [], "siblings": [{"rfilename": name} for name in files]}
            info |= {"private": repo in hub.private, "gated": repo in hub.gated and "manual"}
            if "expand=visibility" in self.path:
                info["visibility"] = (
                    "protected" if repo in hub.protected else "private" if info["private"] else "public"
                )
            return self.reply(info | ({"cardData": yaml.safe_load(header[1])} if header else {}))
        hub.downloads.append(name)
        if name not in files:
            return self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if hub.serves_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(files[name][int(span[1]) : int(span[2]) + 1], 206)
        return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=sha)

    do_HEAD = do_GET


def _entry(name, content):
    blob = hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
    if name.endswith(_LARGE):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry
