"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_madeUpForThisTest"
FIRST, SECOND = "1" * 40, "2" * 40
PATH = re.compile(r"(/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
PAGE = b"<html>Please log in.</html>"


class Hub(BaseHTTPRequestHandler):
    """A request whose `METHOD path` matches a key of the server's `faults` takes the next fault from that iterator."""

    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        hub.requests.append(path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        faults = (next(x, None) for pattern, x in hub.faults.items() if re.search(pattern, f"{self.command} {path}"))
        self.fault = next(faults, None)
        _, name, action, revision, file = PATH.fullmatch(path).groups()
        commit = hub.main if revision in (None, "main") else revision
        if self.fault == "html":
            self.reply(200, PAGE, {"Content-Type": "text/html"})
        elif isinstance(self.fault, int):
            self.reply(self.fault, b"", {"Retry-After": "7"})
        elif commit not in hub.commits:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif name not in hub.commits[commit]:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        else:
            files = {entry.name: entry.read_bytes() for entry in hub.commits[commit][name].iterdir()}
            self.serve(name, commit, action, file, files)

    do_HEAD = do_POST = do_GET

    def do_CONNECT(self):
        """As a proxy, it lets nothing through."""
        self.fault = None
        self.reply(403, b"")

    def serve(self, name, commit, action, file, files):
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files] if self.server.names_files else None
            self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        elif file and file not in files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif action in ("tree", "paths-info"):
            tree = [{"type": "file", "path": name, "size": len(x), "oid": digest(x)} for name, x in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif self.server.is_gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            start, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
            part = files[file][int(start) : int(last) + 1 if last else None]
            headers = {"X-Repo-Commit": commit, "ETag": digest(files[file])}
            self.reply(206 if "Range" in self.headers else 200, part, headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(repositories):
    """`repositories` has the folder of each id, at the first commit."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.main, server.requests, server.faults = {FIRST: repositories}, FIRST, [], {}
        server.is_gated, server.names_files = False, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
