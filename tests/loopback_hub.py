"""Enough of the Hugging Face Hub, on 127.0.0.1, for the real client to push and download."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.commits, self.private = {}, {}, [], set()
        self.versions, self.tags = {}, {}  # commit -> files; (repository, name) -> commit
        self.refuse_commits = False
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "writer", "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        self.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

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
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply()

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.body()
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
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".bin")) else "regular" for name in names}
            return self.reply(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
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
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": sha}
                    for n, c in files.items()
                    if n.startswith(name)
                ]
            )
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(
                {"id": repo, "sha": sha, "tags": [], "private": repo in hub.private, "siblings": siblings}
            )
        if name not in files:
            return self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(files[name][int(span[1]) : int(span[2]) + 1], 206)
        return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=sha)

    do_HEAD = do_GET
