"""A stand-in for the Hugging Face hub on the loopback interface, for the real client to talk to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_of_the_mock"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    """Serves `revisions`, {name: {file: bytes}}, as someone/open, someone/private and someone/gated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.requests, self.main = {}, [], "main"  # the revision that main stands for
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        match = re.fullmatch(r"(?:/api/models)?/someone/(\w+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        model, kind, revision, name = match.groups() if match else [None] * 4
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if model not in ("open", "gated", "private") or (model == "private" and not has_token):
            return self._send(401, X_Error_Code="RepoNotFound")
        if model == "gated" and kind == "resolve" and not has_token:
            return self._send(401, X_Error_Code="GatedRepo")
        revision = self.server.main if revision in (None, "main") else revision
        known = [each for each in self.server.revisions if revision in (each, commit_of(each))]
        if not known:
            return self._send(404, X_Error_Code="RevisionNotFound")
        files, commit = self.server.revisions[known[0]], commit_of(known[0])
        digests = {each: hashlib.sha256(data).hexdigest() for each, data in files.items()}
        if kind == "tree":
            tree = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": digests[each]}
                for each in files
            ]
            return self._send(200, json.dumps(tree).encode())
        if kind != "resolve":
            return self._send(200, json.dumps({"id": f"someone/{model}", "sha": commit}).encode())
        if name not in files:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self._send(200, files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET
