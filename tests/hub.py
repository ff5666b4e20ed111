"""A stand-in for the Hugging Face Hub. Tests get one from the fixture `hub`."""

import hashlib
import re
from importlib import import_module
from pathlib import Path
from urllib.parse import parse_qs

import huggingface_hub

from tests.helpers import snapshot

httpx = import_module("httpx" if huggingface_hub.__version__.startswith("1.") else "httpx2")  # The client's own.


class Hub:
    """A stand-in that answers the real client in place of the network, from the local folders given to `add`."""

    def __init__(self):
        self.folders, self.requests, self.fetched, self.listed, self.down = {}, [], [], [], False
        self.refuse = lambda request: None  # A test may make it return a status, or the headers of a 429.

    def add(self, name, folder, revision="main"):
        commit = hashlib.sha1(repr((folder, sorted(snapshot(folder).items()))).encode()).hexdigest()
        self.folders[name, revision] = self.folders[name, commit] = folder, commit
        return commit

    def answer(self, request):
        self.requests.append(request)
        if self.down:
            raise httpx.ConnectError("no route to the Hub")
        if (refusal := self.refuse(request)) is not None:
            return httpx.Response(refusal) if isinstance(refusal, int) else httpx.Response(429, headers=refusal)
        owner, name, *rest = re.sub(r"^(/api)?(/models|/datasets)?", "", request.url.path).strip("/").split("/")
        action, revision, *path = rest or ["revision", "main"]
        if not (found := self.folders.get((f"{owner}/{name}", revision))):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        folder, commit = found
        files = snapshot(folder)
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return httpx.Response(200, json={"id": f"{owner}/{name}", "sha": commit, "siblings": siblings})
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
        folders = sorted({str(parent) for file in files for parent in Path(file).parents[:-1]})
        entries += [{"type": "directory", "path": folder, "oid": commit} for folder in folders]
        if action == "tree" and (not path or "/".join(path) in folders):
            depth = None if request.url.params.get("recursive", "").lower() == "true" else 1
            below = [entry for entry in entries if Path(*path) in Path(entry["path"]).parents[:depth]]
            self.listed += [entry["path"] for entry in below]
            return httpx.Response(200, json=below)
        if action == "paths-info":
            wanted = parse_qs(request.read().decode())["paths"]
            return httpx.Response(200, json=[entry for entry in entries if entry["path"] in wanted])
        if (file := "/".join(path)) not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        start, end = map(int, request.headers.get("range", f"bytes=0-{len(files[file])}")[6:].split("-"))
        self.fetched += [file] * (request.method == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": tags[file]}
        return httpx.Response(200, headers=headers, content=files[file][start : end + 1])
