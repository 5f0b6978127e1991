"""A Hub on loopback, answering the requests that the installed huggingface_hub makes.

Like the real one, it redirects large files to another host at an address that expires, and small ones to itself.
"""

import hashlib
import json
import re
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

LARGE = (".safetensors", ".gguf")


def digest_of(name, data):
    if name.endswith(LARGE):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class FakeHub:
    """`faults[name]` lists what goes wrong with the next requests that reach that file's end, one entry each:
    ("drop", n) closes the connection after n bytes, ("stall", n) hangs there, ("flip", i) damages byte i, and
    ("status", code) refuses.
    """

    def __init__(self):
        self.commits = {}  # (repo, commit) -> {name: bytes}
        self.mains = {}
        self.gated = set()
        self.faults = defaultdict(list)
        self.serves_ranges = True
        self.largest_response = float("inf")
        self.sent = Counter()  # (repo, name) -> bytes
        self.tokens = {"hub": set(), "cdn": set()}
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.tickets, self.ticket_numbers = {}, count()
        self.lock = threading.Lock()
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.cdn_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)
        for server in self.servers:
            server.hub = self
            server.handle_error = lambda *_: None  # Clients hang up on purpose.
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, repo, folder: Path, *, commit=None, without=(), extra=None):
        """Make the folder's files the repository's `main`, and return the commit. `without` holds name prefixes."""
        files = {p.name: p.read_bytes() for p in folder.iterdir() if p.is_file() and not p.name.startswith(without)}
        commit = commit or hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repo, commit] = files | (extra or {})
        self.mains[repo] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.tokens["hub" if self.server is hub.servers[0] else "cdn"].add(self.headers["Authorization"])
        if path.startswith("/signed/"):
            ticket = hub.tickets.get(path) if self.command == "HEAD" else hub.tickets.pop(path, None)
            return self.send_file(*ticket) if ticket else self.reply(403)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()", path)
        if not (match := listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return self.reply(404)
        repo, revision, name = match.groups()
        if repo not in hub.mains:
            return self.reply(401, {"X-Error-Message": "Invalid username or password."})
        commit = hub.mains[repo] if revision in (None, "main") else revision
        if (repo, commit) not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        return self.send_listing(repo, commit) if listing else self.redirect(repo, commit, name)

    do_HEAD = do_GET

    def send_listing(self, repo, commit):
        siblings = []
        for name, data in self.server.hub.commits[repo, commit].items():
            entry = {"rfilename": name, "size": len(data), "blobId": digest_of(name, data)}
            if name.endswith(LARGE):
                entry |= {"blobId": "0" * 40, "lfs": {"sha256": entry["blobId"], "size": len(data), "pointerSize": 134}}
            siblings.append(entry)
        self.reply(200, body=json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())

    def redirect(self, repo, commit, name):
        hub = self.server.hub
        if repo in hub.gated:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if (data := hub.commits[repo, commit].get(name)) is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        ticket = f"/signed/{next(hub.ticket_numbers)}"
        hub.tickets[ticket] = repo, commit, name
        if not name.endswith(LARGE):
            return self.reply(307, {"Location": ticket})
        headers = {"Location": hub.cdn_url + ticket, "X-Repo-Commit": commit, "X-Linked-Size": len(data)}
        if self.command == "HEAD":
            headers["X-Linked-Etag"] = f'"{digest_of(name, data)}"'
        return self.reply(302, headers)

    def send_file(self, repo, commit, name):
        hub = self.server.hub
        data, status, headers = hub.commits[repo, commit][name], 200, {"X-Repo-Commit": commit}
        if self.command == "HEAD":
            return self.reply(200, headers | {"ETag": f'"{digest_of(name, data)}"'}, data)
        first, stop = 0, len(data)
        if hub.serves_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            first, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            if first >= stop:
                return self.reply(416)
            status, headers["Content-Range"] = 206, f"bytes {first}-{stop - 1}/{len(data)}"
        if stop - first > hub.largest_response:
            return self.reply(400)
        is_probe = (self.headers["Range"] or "").startswith("bytes=0-")
        kind, value = hub.faults[name].pop(0) if hub.faults[name] and stop == len(data) and not is_probe else ("", 0)
        if kind == "status":
            return self.reply(value, {"Retry-After": 0})
        body = bytearray(data[first:stop])
        if kind == "flip":
            body[value - first] ^= 1
        length = value if kind in ("drop", "stall") else len(body)
        with hub.lock:
            hub.sent[repo, name] += length
        self.reply(status, headers | {"Content-Length": len(body)}, body[:length])
        if kind == "stall":
            hub.stalled.set()
            hub.closing.wait()
        self.close_connection = length < len(body)
        return None

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
