"""A model hub on loopback, for the hub's real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub

from engine.loader import hub

_COMMIT, _LOST_COMMIT = "c" * 40, "d" * 40


class Hub(ThreadingHTTPServer):
    """Has one repository, `maker/model`, with `files`. A stale mirror names a commit that it lacks.

    A gated one lists its files, but gives none.
    """

    def __init__(self, files, stale=False, gated=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}"
        self.commit, self.stale, self.gated, self.history = _COMMIT, stale, gated, {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        """Moves the branch to a new commit, in which these files are replaced."""
        self.history[self.commit] = self.files
        self.commit, self.files = _hash(self.commit.encode()), self.files | files
        hub.listing.cache_clear()

    @contextmanager
    def in_use(self, monkeypatch, cache):
        """Points the hub's client here, with `cache` as its folder."""
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for key, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        yield self
        self.shutdown()
        self.server_close()
        hub.listing.cache_clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0].replace("%2F", "/")
        commit = asked[0] if (asked := re.search("[0-9a-f]{40}", path)) else server.commit
        files = server.files if commit == server.commit else server.history.get(commit)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if files is None:
            self._send(404, b"")
        elif re.match("/api/models/maker/model/(tree|paths-info)", path):
            self._send(200, json.dumps([_listed(*each) for each in files.items()]).encode())
        elif path.startswith("/api/models/maker/model"):
            named = _LOST_COMMIT if server.stale else commit
            self._send(200, json.dumps({"id": "maker/model", "sha": named}).encode())
        elif server.gated:
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif content := files.get(re.sub(r"^/maker/model/resolve/\w+/", "", path)):
            asked = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            part = content[int(asked[1]) : int(asked[2]) + 1] if asked else content
            self._send(206 if asked else 200, part, {"ETag": _etag(path, content), "X-Repo-Commit": commit})
        else:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _etag(path, content):
    """Weights are in large file storage, which names them by their SHA-256."""
    return hashlib.sha256(content).hexdigest() if path.endswith((".safetensors", ".gguf")) else _hash(content)


def _listed(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _hash(content)}
    large = {"oid": _etag(path, content), "size": len(content), "pointerSize": 134}
    return entry if large["oid"] == entry["oid"] else entry | {"lfs": large}
