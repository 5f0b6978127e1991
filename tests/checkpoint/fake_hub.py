"""A Hub on loopback, answering the requests that the installed huggingface_hub makes.

Like the real one, it redirects large files to another host at an address that expires, and small ones to itself.
After `become_mirror` it answers as a real caching mirror was seen to.
"""

import hashlib
import json
import re
import socket
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

LARGE = (".safetensors", ".gguf")
SIGN_IN_PAGE = "<html><body>Bienvenue à l'hôtel</body></html>".encode("latin-1")
HTML = {"Content-Type": "text/html; charset=iso-8859-1"}


@lru_cache(32)
def digest_of(name, data):
    if name.endswith(LARGE):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class FakeHub:
    """`faults[name]` lists what goes wrong with the next requests that reach that file's end, one entry each:
    ("drop", n) closes the connection after n bytes, ("stall", n) hangs there, ("flip", i) damages byte i,
    ("status", code) refuses, and ("page", code) answers with a web page.

    `outage` is what every request meets meanwhile: "silence", a sign-in page with that status, or a redirect to that
    address. `omits` names what the answers leave out: keys of the "info." and the "tree.", the "tree" itself, and
    headers of a "head.".
    """

    def __init__(self):
        self.commits = {}  # (repo, commit) -> {name: bytes}
        self.mains = {}
        self.gated = set()
        self.faults = defaultdict(list)
        self.outage = None
        self.is_mirror = False
        self.omits = set()
        self.page_entries = 1000
        self.requests = []  # (method, path)
        self.signed_requests_fail = 0  # the next ones, because their addresses have expired
        self.serves_ranges = True
        self.largest_response = float("inf")
        self.sent = Counter()  # (repo, name) -> bytes
        self.tokens = {"hub": set(), "cdn": set()}
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.tickets, self.ticket_numbers = {}, count()
        self.lock = threading.Lock()
        self.connections, self.ports = set(), [0, 0]
        self.listen()
        self.url, self.cdn_url = (f"http://127.0.0.1:{port}" for port in self.ports)

    def listen(self):
        self.servers = [ThreadingHTTPServer(("127.0.0.1", port), Handler) for port in self.ports]
        self.ports = [server.server_port for server in self.servers]
        for server in self.servers:
            server.hub = self
            server.handle_error = lambda *_: None  # Clients hang up on purpose.
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

    def refuse_connections(self):
        """Until `listen`."""
        for server in self.servers:
            server.shutdown()
            server.server_close()
        self.cut_connections()

    def cut_connections(self):
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.closing.set()
        self.refuse_connections()

    def become_mirror(self):
        """It has only `main`, names files without sizes or hashes in the info, gives the tree as one page without
        folders, serves files itself, and has no error codes: 403 for another repository, and an empty 404.
        """
        self.is_mirror = True
        self.omits |= {"info.size", "info.blobId", "info.lfs"}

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

    def setup(self):
        super().setup()
        self.server.hub.connections.add(self.connection)

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        hub.tokens["hub" if self.server.server_port == hub.ports[0] else "cdn"].add(self.headers["Authorization"])
        if path == "/sign-in":
            return self.reply(200, HTML, SIGN_IN_PAGE)
        if outage := hub.outage:
            return self.send_outage(outage)
        if path.startswith("/signed/"):
            return self.send_signed(path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?()", path)
        if not (match := api or re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)):
            return self.reply(404)
        repo, kind, revision, name = match.groups()
        if repo not in hub.mains and hub.is_mirror:
            return self.reply(403, body=b"This mirror carries only some models")
        if repo not in hub.mains:
            return self.reply(401, {"X-Error-Message": "Invalid username or password."})
        commit = hub.mains[repo] if revision in (None, "main") else revision
        if hub.is_mirror and (commit != hub.mains[repo] or (name and name not in hub.commits[repo, commit])):
            return self.reply(404)
        if (repo, commit) not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if api:
            return self.send_tree(repo, commit) if kind == "tree" else self.send_info(repo, commit)
        return self.send_file(repo, commit, name) if hub.is_mirror else self.redirect(repo, commit, name)

    do_HEAD = do_GET

    def send_outage(self, outage):
        if outage == "silence":
            self.server.hub.closing.wait()
        elif isinstance(outage, int):
            self.reply(outage, HTML, SIGN_IN_PAGE)
        else:
            self.reply(302, {"Location": outage})

    def send_signed(self, path):
        hub = self.server.hub
        ticket = hub.tickets.get(path) if self.command == "HEAD" else hub.tickets.pop(path, None)
        with hub.lock:
            has_expired, hub.signed_requests_fail = hub.signed_requests_fail > 0, max(hub.signed_requests_fail - 1, 0)
        if ticket and not has_expired:
            return self.send_file(*ticket)
        return self.reply(403, {"Content-Type": "text/xml"}, b"<Error><Code>AccessDenied</Code></Error>")

    def kept(self, where, fields):
        return {key: value for key, value in fields.items() if f"{where}.{key}" not in self.server.hub.omits}

    def describe(self, where, name, data):
        """The blob id of a large file is its LFS pointer's."""
        blob_key, lfs_key = ("blobId", "sha256") if where == "info" else ("oid", "oid")
        fields = {"size": len(data), blob_key: digest_of(name, data)}
        if name.endswith(LARGE):
            lfs = {lfs_key: fields[blob_key], "size": len(data), "pointerSize": 134}
            fields |= {blob_key: "0" * 40, "lfs": self.kept(f"{where}.lfs", lfs)}
        return self.kept(where, fields)

    def send_info(self, repo, commit):
        has_blobs = "blobs" in parse_qs(urlsplit(self.path).query)
        siblings = [
            {"rfilename": name} | (self.describe("info", name, data) if has_blobs else {})
            for name, data in self.server.hub.commits[repo, commit].items()
        ]
        self.send_json(self.kept("info", {"id": repo, "sha": commit, "siblings": siblings}))

    def send_tree(self, repo, commit):
        hub, query = self.server.hub, parse_qs(urlsplit(self.path).query)
        if "tree" in hub.omits:
            return self.reply(404)
        files = hub.commits[repo, commit]
        entries = [{"type": "file", "path": name} | self.describe("tree", name, data) for name, data in files.items()]
        if hub.is_mirror:
            return self.send_json(entries)
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "1" * 40, "size": 0} for name in folders] + entries
        entries = [entry for entry in entries if query.get("recursive") == ["true"] or "/" not in entry["path"]]
        first = int(query.get("cursor", [0])[0])
        stop = first + hub.page_entries
        # On another host, as when a mirror passes the Hub's own link on.
        link = f'<{hub.cdn_url}{urlsplit(self.path).path}?recursive=true&cursor={stop}>; rel="next"'
        return self.send_json(entries[first:stop], {"Link": link} if stop < len(entries) else {})

    def send_json(self, value, headers=None):
        self.reply(200, {"Content-Type": "application/json"} | (headers or {}), json.dumps(value).encode())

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
        return self.reply(302, self.kept("head", headers))

    def send_file(self, repo, commit, name):
        hub = self.server.hub
        data, status, headers = hub.commits[repo, commit][name], 200, {"Content-Type": "application/octet-stream"}
        if self.command == "HEAD" or not hub.is_mirror:
            headers |= self.kept("head", {"X-Repo-Commit": commit, "ETag": f'"{digest_of(name, data)}"'})
        if self.command == "HEAD":
            return self.reply(200, headers | {"Accept-Ranges": "bytes"}, data)
        first, stop = 0, len(data)
        if hub.serves_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            first, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            if first >= stop:
                return self.reply(416, {"Content-Range": f"bytes */{len(data)}"})
            status, headers["Content-Range"] = 206, f"bytes {first}-{stop - 1}/{len(data)}"
        if stop - first > hub.largest_response:
            return self.reply(400)
        is_probe = (self.headers["Range"] or "").startswith("bytes=0-")
        kind, value = hub.faults[name].pop(0) if hub.faults[name] and stop == len(data) and not is_probe else ("", 0)
        if kind == "status":
            return self.reply(value, {"Retry-After": 0})
        if kind == "page":
            return self.reply(value, HTML, SIGN_IN_PAGE)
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
